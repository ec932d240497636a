"""Small models whose automatic names say nothing of the order in which their layers run.

Each function makes one model, in either of two orders, and gives it with two of its layers that
have the same shapes.
"""

from tests.zoo import custom


def _in_order(made, is_backwards):
    return made[::-1] if is_backwards else made


def _chained(keras, layers):
    x = output = keras.Input((4,))
    for layer in layers:
        output = layer(output)
    return keras.Model(x, output)


def functional(keras, is_backwards):
    layers = _in_order([keras.layers.Dense(4, activation="tanh") for _ in range(3)], is_backwards)
    return _chained(keras, layers), layers[0], layers[1]


def blocks(keras, is_backwards):
    block = custom.classes(keras)["Block"]
    early, late = _in_order([block(is_backwards) for _ in range(2)], is_backwards)
    return _chained(keras, [early, late]), early.first, late.first


def subclassed(keras, is_backwards):
    model = custom.classes(keras)["Subclassed"](is_backwards)
    return model, model.early.first, model.late.first


def nested_and_shared(keras, is_backwards):
    first, second, shared = _in_order(
        [keras.layers.Dense(4, activation="tanh") for _ in range(3)], is_backwards
    )
    inner = _chained(keras, [first, second])
    return _chained(keras, [shared, inner, shared]), first, shared


def lora(keras, is_backwards):
    made = [keras.layers.Dense(4, activation="tanh", lora_rank=2) for _ in range(2)]
    layers = _in_order(made, is_backwards)
    return _chained(keras, layers), layers[0], layers[1]
