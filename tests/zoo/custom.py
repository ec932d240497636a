"""Layers and models of the kinds that users write, for either Keras."""

import functools
import types


@functools.cache
def operations(keras):
    """The few array functions that the zoo needs, under Keras 3's names."""
    if hasattr(keras, "ops"):
        return keras.ops
    import tensorflow as tf

    return types.SimpleNamespace(
        matmul=tf.matmul, sin=tf.sin, sum=tf.reduce_sum, transpose=tf.transpose
    )


@functools.cache
def classes(keras):
    """The classes by name, as `custom_objects` takes them."""
    ops, layers = operations(keras), keras.layers

    class Shaped(layers.Layer):
        """Has one variable of each given shape. Every element gets a gradient of its own."""

        def __init__(self, shapes, **arguments):
            super().__init__(**arguments)
            self.shapes = shapes

        def build(self, _):
            self.parts = [
                self.add_weight(
                    name=f"part{index}", shape=tuple(shape), initializer="random_normal"
                )
                for index, shape in enumerate(self.shapes)
            ]

        def call(self, x):
            phase = ops.sum(x)
            waves = [ops.sum(ops.sin(40 * part + phase)) for part in self.parts]
            return x + sum(waves) / 400

        def get_config(self):
            return {**super().get_config(), "shapes": [list(shape) for shape in self.shapes]}

    class Block(layers.Layer):
        """Keras names its two sublayers, which have the same shapes."""

        def __init__(self, is_backwards=False, **arguments):
            super().__init__(**arguments)
            made = [layers.Dense(4, activation="tanh") for _ in range(2)]
            self.first, self.second = reversed(made) if is_backwards else made

        def build(self, shape):
            pass

        def call(self, x):
            return x + self.second(self.first(x))

    class Shared(layers.Layer):
        """Runs one layer twice, under two attributes."""

        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.first = self.second = layers.Dense(4, activation="tanh")

        def build(self, shape):
            pass

        def call(self, x):
            return self.second(self.first(x))

    class Tied(layers.Layer):
        """Uses one table to look ids up and to score them."""

        def __init__(self, **arguments):
            super().__init__(**arguments)
            self.table = layers.Embedding(12, 4)

        def build(self, shape):
            pass

        def call(self, ids):
            rows = self.table(ids)
            return ops.matmul(rows, ops.transpose(self.table.embeddings))

    class Subclassed(keras.Model):
        """Runs its blocks in the opposite order to that of its attributes."""

        def __init__(self, is_backwards=False, **arguments):
            super().__init__(**arguments)
            made = [Block(is_backwards) for _ in range(2)]
            self.late, self.early = reversed(made) if is_backwards else made

        def call(self, x):
            return self.late(self.early(x))

        def get_config(self):
            return {"name": self.name}

    return {cls.__name__: cls for cls in (Shaped, Block, Shared, Tied, Subclassed)}
