"""Steps that were written for TensorFlow 2. The same source runs on 2.15 and on `TF2Model`.

As a script it prints what they compute: `tf2_steps.py tensorflow-2 2` uses two replicas.
"""

import json
import sys

import keras
import numpy as np
import tensorflow as tf

ROWS = np.random.default_rng(0).normal(size=(22, 4)).astype("float32")
CLASSES = (ROWS[:, 0] > 0).astype("int32") + (ROWS[:, 1] > 0.5)
WEIGHTS = np.abs(ROWS[:, 2]) + 0.5


@tf.custom_gradient
def steep_in_short_batches(x):
    """The last batch overflows, on the second replica alone. One near the limit would by chance."""
    slope = tf.where(tf.shape(x)[0] % 4 > 0, 1e9, 1.0)
    return tf.identity(x), lambda upstream: upstream * tf.cast(slope, x.dtype)


def network(inputs, *widths, **last):
    hidden = [keras.layers.Dense(width, "tanh") for width in widths[:-1]]
    if hidden and hidden[0].compute_dtype == "float16":
        hidden.append(keras.layers.Activation(steep_in_short_batches))
    head = keras.layers.Dense(widths[-1], dtype="float32", **last)
    return keras.Sequential([keras.Input((inputs,)), *hidden, head])


def adam(is_scaled, **settings):
    optimizer = keras.optimizers.Adam(0.02, **settings)
    scale = {"initial_scale": 2.0**10, "dynamic_growth_steps": 1}
    return keras.mixed_precision.LossScaleOptimizer(optimizer, **scale) if is_scaled else optimizer


def mean_over_replicas(losses):
    rows = tf.cast(tf.size(losses), "float32")
    return tf.reduce_sum(losses) / tf.distribute.get_replica_context().all_reduce("SUM", rows)


def classifier(base, is_scaled):
    class Classifier(base):
        def train_step(self, data):
            x, y, weights = data
            with tf.GradientTape() as tape:
                y_pred = self(x, training=True)
                loss = self.compiled_loss(y, y_pred, weights, regularization_losses=self.losses)
                if isinstance(self.optimizer, keras.mixed_precision.LossScaleOptimizer):
                    loss = self.optimizer.get_scaled_loss(loss)
            gradients = tape.gradient(loss, self.trainable_variables)
            if is_scaled:
                gradients = self.optimizer.get_unscaled_gradients(gradients)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
            self.compiled_metrics.update_state(y, y_pred, weights)
            return {each.name: each.result() for each in self.metrics}

    inputs, penalty = keras.Input((4,)), keras.regularizers.L2(0.01)
    model = Classifier(inputs, network(4, 5, 3, kernel_regularizer=penalty)(inputs))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(adam(is_scaled, clipnorm=0.2), loss, ["accuracy"], weighted_metrics=["accuracy"])
    data = ROWS, CLASSES, WEIGHTS
    return model, {"x": ROWS, "y": CLASSES, "sample_weight": WEIGHTS, "validation_data": data}


def gan(base, is_scaled):
    class GAN(base):
        def __init__(self):
            super().__init__()
            self.critic, self.generator = network(4, 5, 1), network(2, 5, 4)

        def compile(self, critic_optimizer, generator_optimizer):
            super().compile()
            self.critic_optimizer, self.generator_optimizer = critic_optimizer, generator_optimizer

        def train_step(self, real):
            noise = tf.sin(5 * real[:, :2])
            with tf.GradientTape() as tape:
                scores = self.critic(self.generator(noise)), -self.critic(real)
                critic_loss = mean_over_replicas(sum(map(tf.nn.softplus, scores)))
            self.critic_optimizer.minimize(critic_loss, self.critic.trainable_weights, tape=tape)

            def generator_loss():
                return mean_over_replicas(tf.nn.softplus(-self.critic(self.generator(noise))))

            self.generator_optimizer.minimize(generator_loss, self.generator.trainable_weights)
            return {"critic_loss": critic_loss, "generator_loss": generator_loss()}

    model = GAN()
    model.compile(adam(is_scaled), adam(is_scaled, beta_1=0.5))
    return model, {"x": ROWS}


def vae(base, is_scaled):
    """It never scales, also where `compile` gives it a loss scale."""

    class VAE(base):
        def __init__(self):
            super().__init__()
            self.encoder, self.decoder = network(4, 5, 4), network(2, 5, 4)
            self.tracker = keras.metrics.Mean(name="total_loss")
            self.spread = tf.Variable(0.1)

        @property
        def metrics(self):
            return [self.tracker]

        def train_step(self, data):
            with tf.GradientTape() as tape:
                mean, log_variance = tf.split(self.encoder(data), 2, axis=1)
                code = mean + tf.exp(log_variance / 2) * tf.cos(7 * data[:, 2:])
                errors = tf.reduce_sum(tf.square(self.decoder(code) - data), 1)
                gaps = tf.reduce_sum(mean**2 + tf.exp(log_variance) - log_variance - 1, 1)
                losses = errors / tf.exp(self.spread) + self.spread + gaps / 2
                loss = mean_over_replicas(losses)
            gradients = tape.gradient(loss, self.trainable_weights)
            self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
            self.tracker.update_state(losses)
            return {"loss": self.tracker.result()}

    model = VAE()
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5))
    return model, {"x": ROWS}


def distiller(base, is_scaled):
    class Distiller(base):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = network(4, 6, 3), network(4, 3, 3)

        def train_step(self, data):
            x, y = data
            soft = tf.nn.softmax(self.teacher(x, training=False) / 2)
            with tf.GradientTape() as tape:
                logits = self.student(x, training=True)
                hard = keras.losses.sparse_categorical_crossentropy(y, logits, from_logits=True)
                gap = keras.losses.kl_divergence(soft, tf.nn.softmax(logits / 2))
                gap *= tf.where(tf.cast(self.optimizer.iterations, "int32") > 4, 2.0, 1.0)
                loss = mean_over_replicas(hard + gap)
            self.optimizer.minimize(loss, self.student.trainable_variables, tape=tape)
            self.compiled_metrics.update_state(y, logits)
            return {"student_loss": loss} | {each.name: each.result() for each in self.metrics}

    def halve(*_):
        model.optimizer.lr = float(model.optimizer.lr.numpy()) / 2

    model = Distiller()
    model.compile(adam(is_scaled), metrics=[keras.metrics.SparseCategoricalAccuracy()])
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=halve)]
    return model, {"x": ROWS, "y": CLASSES, "callbacks": callbacks}


def detector(base, is_scaled):
    class Detector(base):
        def __init__(self):
            super().__init__()
            self.body, self.heads = network(4, 5, 5), [network(5, 2), network(5, 1)]

        def call(self, x):
            return [head(self.body(x)) for head in self.heads]

        def train_step(self, data):
            x, y = data
            with tf.GradientTape() as tape:
                y_pred = self(x, training=True)
                loss = self.compiled_loss(y, y_pred)
            self.optimizer.minimize(loss, self.trainable_variables, tape=tape)
            return self.compute_metrics(x, y, y_pred, None)

    model, labels = Detector(), (ROWS[:, 1:3] * 2, (CLASSES > 0).astype("float32"))
    losses = ["huber", keras.losses.BinaryCrossentropy(from_logits=True)]
    model.compile(adam(is_scaled), losses, ["mae"], loss_weights=[1, 0.5])
    return model, {"x": ROWS, "y": labels, "validation_data": (ROWS, labels)}


STEPS = {each.__name__: each for each in (classifier, gan, vae, distiller, detector)}


def weights_of(model):
    return [each for layer in model.layers for each in layer.weights]


def made(name, base, policy="float32"):
    keras.mixed_precision.set_global_policy(policy)
    try:
        model, arguments = STEPS[name](base, policy == "mixed_float16")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    rng = np.random.default_rng(1)
    for each in weights_of(model):
        each.assign(rng.normal(scale=0.5, size=each.shape).astype("float32"))
    return model, {"batch_size": 8, "epochs": 4, "shuffle": False, "verbose": 0, **arguments}


def results(name, base, policy):
    with tf.distribute.get_strategy().scope():
        model, arguments = made(name, base, policy)
    history = model.fit(**arguments).history
    optimizer = getattr(model, "critic_optimizer", model.optimizer)
    return {
        "history": {log: np.float64(values).tolist() for log, values in history.items()},
        "weights": np.hstack([each.numpy().ravel() for each in weights_of(model)]).tolist(),
        "steps": int(optimizer.iterations.numpy()),
        "scale": float(optimizer.loss_scale) if policy == "mixed_float16" else 1,
    }


if __name__ == "__main__":
    library, replicas, *policies = sys.argv[1:]
    [cpu] = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    if replicas == "2":
        tf.distribute.experimental_set_strategy(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]))
    base = keras.Model if library == "tensorflow-2" else __import__("kerasx").models.TF2Model
    print(json.dumps({f"{n} {p}": results(n, base, p) for n in STEPS for p in policies}))
