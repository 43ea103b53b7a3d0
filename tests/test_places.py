import keras

from kerasx._model import _places


def places(model):
    return _places.variable_places(_places.layer_places(model))


class Pair(keras.Model):
    def __init__(self, order):
        super().__init__()
        for name in order:
            setattr(self, name, keras.layers.Dense(2, use_bias=False))
            getattr(self, name).build((None, 2))
        self.heads = {"box": [keras.layers.Dropout(0.1, seed=0), self.left]}
        self.scale = self.add_weight(shape=())


def test_attributes_name_the_places_whatever_their_order():
    for order in (["left", "right"], ["right", "left"]):
        model = Pair(order)
        found = places(model)
        assert set(found) == {
            "scale",
            "heads[box][0]/seed_generator_state",
            "heads[box][1]/kernel",
            "right/kernel",
        }
        assert found["right/kernel"] is model.right.kernel


def test_graphs_go_by_class_and_rank_and_have_every_variable_once():
    inputs, shared = keras.Input((3, 4)), keras.layers.Dense(4)
    nested = keras.Sequential([keras.layers.LSTM(4, dropout=0.1), keras.layers.Dense(4)])
    attended = keras.layers.MultiHeadAttention(1, 2)(shared(shared(inputs)), inputs)
    model = keras.Model(inputs, keras.layers.Dense(1)(nested(attended)))
    found = places(model)
    assert sorted(map(id, found.values())) == sorted(map(id, model.variables))
    assert found["Dense/kernel"] is shared.kernel
    assert found["Dense#2/bias"] is model.layers[-1].bias
    assert {"Sequential/LSTM/cell/kernel", "MultiHeadAttention/query_dense/bias"} < set(found)
    assert set(places(keras.models.clone_model(model))) == set(found)
