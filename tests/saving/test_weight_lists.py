"""Programs compute with the lists of `get_weights`."""

import json

import numpy as np
import pytest

from tests.saving.test_loading import net, train
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    assert_close,
    assert_same,
    make,
    space,
    state,
    step,
    values,
    variable,
)

MAIN = HOSTS[0]
SHAPE = (16, 64)
CHANGES = {
    "zeros": lambda first, _: np.zeros_like(first),
    "mean": lambda first, second: np.mean([first, second], 0),
    "weighted": lambda first, second: 0.3 * first + 0.7 * second,
    "halved sum": lambda first, second: (first + second) / 2,
    "halved": lambda first, _: first * 0.5 if np.ndim(first) else first,
    "mean in its type": lambda first, second: np.mean([first, second], 0).astype(first.dtype),
    "halved floats": lambda first, _: (
        first * 0.5 if np.ndim(first) and first.dtype.kind == "f" else first
    ),
    "json": lambda first, _: json.loads(json.dumps(first.tolist())),
}


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize("change", CHANGES)
def test_a_computed_list_loads_into_its_places(host, change):
    first, second, target = (net(host, space(host).LAMB(0.125)) for _ in range(3))
    second.set_weights([2 * weight for weight in second.get_weights()])
    for model in (first, second):
        train(model, 3)
    arrays = list(
        map(CHANGES[change], first.optimizer.get_weights(), second.optimizer.get_weights())
    )
    target.optimizer.set_weights(arrays)
    target.optimizer.get_slot(target.weights[0], "m")
    loaded = state(target.optimizer)
    assert loaded[0] == (change != "zeros") * 3 and values([target.optimizer.learning_rate]) == [
        0.125
    ]
    assert_close(
        [value for value in loaded if value.ndim],
        [value for value in arrays[:-2] if np.ndim(value)],
    )


@pytest.mark.parametrize("change", ["zeros", "json"])
def test_a_list_from_before_the_first_step(change):
    optimizer = make("Adam", MAIN)
    optimizer.set_weights([CHANGES[change](array, None) for array in optimizer.get_weights()])
    weight = variable(MAIN, [1.0])
    step(optimizer, [[1.0]], [weight])
    assert values([weight])[0] == pytest.approx(0.999)


@pytest.mark.parametrize("form", ["bfloat16", "int8"])
def test_packed_slots_survive_copying_and_zeroing_and_refuse_arithmetic(form):
    def stepped(seed):
        optimizer, weight = (
            make("Adam", MAIN, state_dtype=form),
            variable(MAIN, np.ones(SHAPE, "float32")),
        )
        step(
            optimizer, [np.random.RandomState(seed).normal(size=SHAPE).astype("float32")], [weight]
        )
        return optimizer, weight

    (optimizer, weight), (other, _) = stepped(0), stepped(1)
    arrays, before = optimizer.get_weights(), state(optimizer)
    for change in ("mean", "halved", "mean in its type", "halved floats"):
        with pytest.raises(RuntimeError, match="cannot be averaged"):
            optimizer.set_weights(list(map(CHANGES[change], arrays, other.get_weights())))
    optimizer.set_weights(
        [np.zeros_like(array) if array.shape == SHAPE else array for array in arrays]
    )
    assert not values([optimizer.get_slot(weight, "m")])[0].any()
    for change in ("mean", "json"):
        optimizer.set_weights(list(map(CHANGES["zeros"], arrays, arrays)))
        assert not values([optimizer.get_slot(weight, "v")])[0].any()
        optimizer.set_weights(list(map(CHANGES[change], arrays, arrays)))
        assert_same(state(optimizer), before)
