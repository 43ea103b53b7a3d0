"""A small GAN, on the public API alone."""

from typing import Any

import keras
from keras import ops

from kerasx._messages import check_int
from kerasx.models import _backend
from kerasx.models.step_model import StepModel


@keras.saving.register_keras_serializable("kerasx")
class Adversarial(StepModel):
    """A generative adversarial network, with an optimizer and a loss scale for each side.

    Each step trains the discriminator on real and generated rows, and then the generator, with the
    non-saturating loss (Goodfellow et al. 2014). Sample weights count for the real rows. Calling
    the model calls the generator.

    Examples:
        >>> generator, discriminator = keras.layers.Dense(4), keras.layers.Dense(1)
        >>> gan = kerasx.models.Adversarial(generator, discriminator, latent_dim=2)
        >>> gan.compile({"generator": "adam", "discriminator": "adam"})
        >>> sorted(gan.fit(x, verbose=0).history)
        ['discriminator_loss', 'generator_loss', 'loss']

    Args:
        generator: Maps normal noise of shape `(batch, latent_dim)` to rows like the data's.
        discriminator: Maps rows to one logit each. If it gives probabilities, compile with
            `loss="binary_crossentropy"`. Its optimizer is named `"discriminator"` or `"critic"`.
        latent_dim: The width of the noise.
        seed: Seeds the noise.
        **kwargs: Those of `keras.Model`, such as `name`.
    """

    def __init__(
        self,
        generator: keras.Layer,
        discriminator: keras.Layer,
        latent_dim: int,
        *,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        for name, part in (("generator", generator), ("discriminator", discriminator)):
            if not isinstance(part, keras.Layer):
                raise TypeError(f"`{name}` must be a Keras model. Received: {name}={part!r}")
        self.generator = generator
        self.discriminator = discriminator
        self.latent_dim = check_int("latent_dim", latent_dim)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, noise: Any, training: bool | None = None) -> Any:
        return self.generator(noise, training=training)

    def train_step(self, data: Any) -> Any:
        names = set(getattr(self.optimizer, "names", ()))
        if names not in ({"generator", "discriminator"}, {"generator", "critic"}):
            raise ValueError(
                '`optimizer` must be a dict with the keys "generator" and "discriminator". '
                f"Received: {sorted(names) or 'a single optimizer'}"
            )
        [critic] = names - {"generator"}
        real, _, weights = keras.utils.unpack_x_y_sample_weight(data)
        fake = ops.stop_gradient(self._generate(real, training=True))
        return {
            **self.minimize(
                lambda: self._discriminator_loss(real, fake, weights, True),
                self.discriminator,
                critic,
            ),
            **self.minimize(
                lambda: self._generator_loss(self._generate(real, True), True),
                self.generator,
                "generator",
            ),
        }

    def test_step(self, data: Any) -> Any:
        real, _, weights = keras.utils.unpack_x_y_sample_weight(data)
        # The noise is fixed, as evaluating must not move the generator that training draws from.
        noise = keras.random.normal((ops.shape(real)[0], self.latent_dim), seed=0)
        fake = self.generator(noise, training=False)
        return {
            **self.evaluate_loss(
                lambda: self._discriminator_loss(real, fake, weights, False), self.discriminator
            ),
            **self.evaluate_loss(lambda: self._generator_loss(fake, False), self.generator),
        }

    def get_config(self) -> dict[str, Any]:
        parts = {"generator": self.generator, "discriminator": self.discriminator}
        own = {"latent_dim": self.latent_dim, "seed": self.seed}
        return {**keras.Layer.get_config(self), **keras.saving.serialize_keras_object(parts), **own}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Adversarial":
        return cls(**keras.saving.deserialize_keras_object(config, custom_objects))

    def _generate(self, real: Any, training: bool) -> Any:
        # Replicas have the same seed, and each needs noise of its own.
        rows, replicas = ops.shape(real)[0], _backend.replicas()
        noise = keras.random.normal((replicas * rows, self.latent_dim), seed=self.seed_generator)
        if replicas > 1:
            noise = ops.reshape(noise, (replicas, rows, self.latent_dim))[_backend.replica()]
        return self.generator(noise, training=training)

    def _discriminator_loss(
        self, real: Any, fake: Any, weights: Any, training: bool
    ) -> dict[str, Any]:
        loss = self._judged(real, 1.0, training, weights) + self._judged(fake, 0.0, training)
        return {"discriminator_loss": loss}

    def _generator_loss(self, fake: Any, training: bool) -> dict[str, Any]:
        return {"generator_loss": self._judged(fake, 1.0, training)}

    def _judged(self, rows: Any, label: float, training: bool, weights: Any = None) -> Any:
        verdicts = self.discriminator(rows, training=training)
        loss = self.loss or keras.losses.BinaryCrossentropy(from_logits=True)
        return self.mean_loss(loss, ops.ones_like(verdicts) * label, verdicts, weights)
