"""Programs that make images."""

import keras
import numpy as np
import scipy.linalg
from keras import layers
from sklearn.datasets import load_digits

from benchmarks.programs import data, program
from benchmarks.programs.program import Program, split, stack


def _flat_clothes(seed):
    x = data.small_clothes()[0].reshape(-1, 196)
    return split(x, x, seed, 3000, most=12_800)


def autoencoder(seed):
    """Through 16 numbers, with one epoch for each call."""
    hidden = [layers.Dense(width, "relu") for width in (128, 16, 128)]
    net = stack((196,), *hidden, layers.Dense(196, "sigmoid"))
    return Program(net, "mse", *_flat_clothes(seed), 128, 10, program.epoch_by_epoch)


class _Sampling(layers.Layer):
    def __init__(self):
        super().__init__()
        self.draws = keras.random.SeedGenerator()

    def call(self, moments):
        mean, log_variance = keras.ops.split(moments, 2, axis=1)
        divergence = (keras.ops.exp(log_variance) + mean**2 - 1 - log_variance) / 2
        self.add_loss(keras.ops.mean(keras.ops.sum(divergence, 1)))
        noise = keras.random.normal(keras.ops.shape(mean), seed=self.draws)
        return mean + keras.ops.exp(log_variance / 2) * noise


def vae(seed):
    """A variational autoencoder, whose loss is summed over the pixels."""

    def build_model():
        encoder = [layers.Dense(128, "relu"), layers.Dense(16), _Sampling()]
        decoder = [layers.Dense(128, "relu"), layers.Dense(196)]
        return keras.Sequential([keras.Input((196,)), *encoder, *decoder])

    def summed_error(images, predicted):
        return 10 * keras.ops.sum(keras.ops.square(images - predicted), 1)

    return Program(build_model, summed_error, *_flat_clothes(seed), 128, 10)


def denoiser(seed):
    """A U-Net, from a generator of unknown length."""
    clean = data.small_clothes()[0][:10_000]
    noisy = clean + np.random.RandomState(0).normal(0, 0.3, clean.shape).astype("float32")

    def build_model():
        given = keras.Input(clean.shape[1:])
        fine = layers.Conv2D(8, 3, padding="same", activation="relu")(given)
        coarse = layers.Conv2D(16, 3, 2, "same", activation="relu")(fine)
        coarse = layers.Conv2D(16, 3, padding="same", activation="relu")(coarse)
        joined = layers.Concatenate()([fine, layers.UpSampling2D()(coarse)])
        return keras.Model(given, layers.Conv2D(1, 3, padding="same")(joined))

    parts = split(noisy, clean, seed, 1000, most=6400)
    return Program(build_model, "mse", *parts, 16, 1, program.from_generator, first_rate=0.01)


class _Gan(keras.Model):
    """As in Keras's guide to `train_step` on TensorFlow, with an optimizer for each net."""

    NOISE = 16

    def __init__(self):
        super().__init__()
        self.generator = self._net(self.NOISE, 64, "sigmoid")
        self.discriminator = self._net(64, 1, None)
        self.built = True

    @staticmethod
    def _net(inputs, outputs, activation):
        hidden = [layers.Dense(128, "leaky_relu") for _ in range(2)]
        return keras.Sequential(
            [keras.Input((inputs,)), *hidden, layers.Dense(outputs, activation)]
        )

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer = d_optimizer
        self.g_optimizer = g_optimizer

    def train_step(self, real):
        import tensorflow as tf

        def judged_fakes():
            noise = tf.random.normal((tf.shape(real)[0], self.NOISE))
            return self.discriminator(self.generator(noise))

        def descend(net, optimizer, loss_of):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(loss_of())
            optimizer.apply(tape.gradient(loss, net.trainable_weights), net.trainable_weights)
            return loss

        def errors():
            return tf.nn.softplus(judged_fakes()) + tf.nn.softplus(-self.discriminator(real))

        d_loss = descend(self.discriminator, self.d_optimizer, errors)
        g_loss = descend(self.generator, self.g_optimizer, lambda: tf.nn.softplus(-judged_fakes()))
        return {"d_loss": d_loss, "g_loss": g_loss}


class _GanProgram(Program):
    def score(self, make_optimizer):
        """The Fréchet distance between the pixels of real and of generated digits."""
        model = self.build_model()
        model.compile(*(keras.optimizers.get(make_optimizer()) for _ in range(2)))
        model.fit(self.train[0], batch_size=self.batch_size, epochs=self.epochs, **self.usual)
        fake = np.array(model.generator(np.random.normal(size=(5000, model.NOISE))))
        real = self.test[0]
        real_spread, fake_spread = np.cov(real.T), np.cov(fake.T)
        shared = np.sqrt(np.abs(scipy.linalg.eigvals(real_spread @ fake_spread))).sum()
        offset = np.sum((real.mean(0) - fake.mean(0)) ** 2)
        return offset + np.trace(real_spread + fake_spread) - 2 * shared


def gan(seed):
    """A GAN on digits, with a train_step of its own."""
    x = (load_digits().data / 16).astype("float32")
    return _GanProgram(_Gan, None, *split(x, x, seed), 32, 60, first_rate=0.001)
