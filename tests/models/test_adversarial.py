import keras
import numpy as np
import pytest

from kerasx.data import Batches
from kerasx.models import Adversarial
from tests.support import At, Crash, X, bits, outcome, train


def gan(seed=0, rate=0.02, **arguments):
    keras.utils.set_random_seed(seed)
    generator = keras.Sequential([keras.layers.Dense(4)])
    discriminator = keras.Sequential([keras.layers.Dense(8, "relu"), keras.layers.Dense(1)])
    model = Adversarial(generator, discriminator, latent_dim=3)
    optimizers = {
        "generator": keras.optimizers.Adam(rate, beta_1=0.5),
        "discriminator": keras.optimizers.RMSprop(rate, use_ema=True, ema_momentum=0.5),
    }
    model.compile(optimizers, **arguments)
    return model


@pytest.mark.slow
def test_it_learns_under_mixed_precision_with_a_scale_for_each_side(mixed_float16):
    model = gan(diagnostics=True)
    history = model.fit(X / 4 + 2, batch_size=8, epochs=40, verbose=0).history
    samples = model.predict(np.random.default_rng(0).normal(size=(256, 3)), verbose=0)
    assert np.abs(samples.astype("float32").mean(axis=0) - 2).mean() < 1, "they began at 0"
    scales = [model.optimizer[name].dynamic_scale.numpy() for name in model.optimizer.names]
    assert scales == [history[f"{name}_loss_scale"][-1] for name in ("discriminator", "generator")]
    total = np.add(history["generator_loss"], history["discriminator_loss"])
    np.testing.assert_allclose(history["loss"], total, rtol=1e-5)


@pytest.mark.slow
def test_it_resumes_and_loads_with_both_optimizers(mixed_float16):
    def fit(filepath, seed, *crash):
        model = gan(seed)
        halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        arguments = {"before": [halve], "saving": {"save_freq": 1}, "validation_data": (X[:8],)}
        train(model, filepath, data=Batches(X, batch_size=8, seed=0), after=crash, **arguments)
        return model

    whole = fit("whole", 0)
    assert whole.history.history["learning_rate_generator"][-1] == pytest.approx(0.02 / 8)
    with pytest.raises(Crash):
        fit("run", 0, At(batch=7))
    assert outcome(fit("run", 1)) == outcome(whole)

    whole.save("gan.keras")
    loaded = keras.models.load_model("gan.keras")
    seeds = (whole.seed_generator.state, loaded.seed_generator.state)
    seeds[1].assign(seeds[0])  # Keras's files don't hold seed generators.
    assert bits(loaded) == bits(whole)


def test_it_needs_two_named_optimizers():
    model = gan()
    model.compile("adam")
    with pytest.raises(ValueError, match='keys "generator" and "discriminator"'):
        model.fit(X, verbose=0)
