"""Training that is saved, loaded and resumed, against training that was never broken off."""

import re

import numpy as np
import pytest

from tests import support
from tests.support import NEW_HOSTS, assert_close, assert_same, library, make, needs_keras3, space
from tests.zoo import custom, exhibits, models, on_jax, specimens, ways
from tests.zoo.cases import KERAS, MAIN
from tests.zoo.exhibits import BACKEND
from tests.zoo.outcomes import assert_moved_alike, copies

ROUTES = [".keras", ".weights.h5"]
BATCHES = np.random.RandomState(0).normal(size=(4, 2, 8, 4)).astype("float32")
ADAM = {"learning_rate": 0.05, "epsilon": 1e-3}
COMPILE = {"loss": "mse", "run_eagerly": True}  # Tracing would take most of the time.
# Each route needs its steps compiled anew on JAX.
ROUTES_FOR_THE_ZOO = ROUTES[:1] if BACKEND == "jax" else ROUTES


def pattern_for(layer):
    return f"(^|/){re.escape(layer.name)}/"


def multipliers(host, one, other, **more):
    return make("Adam", host, **ADAM, lr_multipliers={one: 3.0, pattern_for(other): 0.2}, **more)


def groups(host, one, other, **more):
    chosen = [
        (make("Adam", host, **ADAM, **more), one),
        (make("SGD", host, learning_rate=0.1, momentum=0.8, **more), pattern_for(other)),
    ]
    return space(host).MultiOptimizer(
        chosen, default=make("Adagrad", host, learning_rate=0.1, **more)
    )


def compiled(host, architecture, optimizer_for, is_backwards, **more):
    keras = library(host)
    model, one, other = architecture(keras, is_backwards)
    if not model.built:
        model(support.tensor(BATCHES[0, 0]))
    model.compile(optimizer_for(host, one, other, **more), **COMPILE)
    return model


def resumed_from(host, model, path, rebuilt):
    """`rebuilt` makes the model anew, for a file that holds no architecture."""
    keras = library(host)
    if path.name.endswith(".keras"):
        model.save(str(path))
        return keras.models.load_model(str(path), custom_objects=custom.classes(keras))
    model.save_weights(str(path))
    fresh = rebuilt()
    fresh.load_weights(str(path))
    return fresh


def train(model, batches):
    for x, y in batches:
        model.train_on_batch(x, y)
    return model.get_weights()


def both_ends(host, architecture, optimizer_for, path, is_in_first_cycle):
    """The weights of the resumed and of the unbroken run."""
    library(host).utils.set_random_seed(0)
    more = {"gradient_accumulation_steps": 2} if is_in_first_cycle else {}
    done = 1 if is_in_first_cycle else 2
    model = compiled(host, architecture, optimizer_for, is_backwards=True, **more)
    start = model.get_weights()
    at_the_break = train(model, BATCHES[:done])
    if is_in_first_cycle:
        assert_same(at_the_break, start)
    resumed = resumed_from(
        host, model, path, lambda: compiled(host, architecture, optimizer_for, False, **more)
    )
    return train(resumed, BATCHES[done:]), train(model, BATCHES[done:])


def resume_cases():
    """Each architecture with each route.

    The choices of variables, and the times of saving, take turns.
    """
    architectures = [models.functional, models.blocks, models.subclassed, models.nested_and_shared]
    quick = (MAIN, models.blocks, ".keras")
    for host in NEW_HOSTS:
        for index, architecture in enumerate(architectures):
            for place, route in enumerate(ROUTES):
                optimizer_for = groups if (index + place) % 2 == 0 else multipliers
                is_in_first_cycle = (index // 2 + place) % 2 == 0
                takes_fewer = host != "keras3" or BACKEND == "jax"
                if takes_fewer and not is_in_first_cycle and architecture is not models.subclassed:
                    continue
                time = "first_cycle" if is_in_first_cycle else "later"
                yield pytest.param(
                    *(host, architecture, optimizer_for, route, is_in_first_cycle),
                    id="-".join([host, architecture.__name__, optimizer_for.__name__, route, time]),
                    marks=[] if (host, architecture, route) == quick else [pytest.mark.slow],
                )


@pytest.mark.parametrize(
    ("host", "architecture", "optimizer_for", "route", "is_in_first_cycle"), list(resume_cases())
)
def test_layers_made_in_any_order(
    host, architecture, optimizer_for, route, is_in_first_cycle, tmp_path
):
    assert_same(
        *both_ends(host, architecture, optimizer_for, tmp_path / f"model{route}", is_in_first_cycle)
    )


@needs_keras3
@pytest.mark.slow
@pytest.mark.parametrize(
    ("optimizer_for", "route", "is_in_first_cycle"),
    [(multipliers, ".keras", False), (groups, ".weights.h5", True)],
)
def test_lora_in_training(optimizer_for, route, is_in_first_cycle, tmp_path):
    assert_close(
        *both_ends(MAIN, models.lora, optimizer_for, tmp_path / f"model{route}", is_in_first_cycle)
    )


class InterruptionError(Exception):
    pass


@pytest.mark.slow
def test_backup_and_restore(tmp_path):
    # The backup is made three batches into a cycle of four.
    x, y = np.concatenate(BATCHES[:3], axis=1)

    def interrupt(epoch, _):
        if epoch == 1:
            raise InterruptionError

    def run(model, *callbacks):
        history = model.fit(
            x, y, batch_size=8, epochs=2, shuffle=False, verbose=0, callbacks=list(callbacks)
        )
        return history.epoch

    def new_model(is_backwards):
        return compiled(
            MAIN, models.blocks, multipliers, is_backwards, gradient_accumulation_steps=4
        )

    unbroken, broken, resumed = new_model(True), new_model(True), new_model(False)
    broken.set_weights(unbroken.get_weights())
    backups = KERAS.callbacks.BackupAndRestore
    with pytest.raises(InterruptionError):
        run(
            broken, backups(str(tmp_path)), KERAS.callbacks.LambdaCallback(on_epoch_begin=interrupt)
        )
    assert run(resumed, backups(str(tmp_path))) == [1]
    assert run(unbroken) == [0, 1]
    assert_same(resumed.get_weights(), unbroken.get_weights())


def side_by_side(names, is_backwards):
    """A model of new layers, one for each exhibit, each with an input of its own."""
    known = exhibits.layer_kinds(KERAS)
    layers = {name: known[name].make() for name in (names[::-1] if is_backwards else names)}
    inputs = [specimens.symbolic_input(KERAS, known[name]) for name in names]
    outputs = [
        layers[name](*known[name].arguments(x)) for name, x in zip(names, inputs, strict=True)
    ]
    model = KERAS.Model(inputs, outputs)
    chosen = {layers[names[0]]: 3.0, layers[names[-1]]: 0.2}
    model.compile(
        make("Adam", MAIN, **ADAM, lr_multipliers=chosen, gradient_accumulation_steps=2), "mse"
    )
    return model


def replay(model, steps):
    """Applies gradients that were computed for other layers of the same kinds."""
    variables = model.trainable_variables
    ways.cheaply(model.optimizer, variables, steps)
    return copies(variables)


def assert_resumes(names, path, done, share):
    sample = specimens.gathered(KERAS, names)
    steps = specimens.gradient_steps(sample, 4)
    with on_jax.cheap_initializers(seed=0):
        model = side_by_side(names, is_backwards=True)
        sample = sample._replace(
            variables=model.trainable_variables, start=copies(model.trainable_variables)
        )
        replay(model, steps[:done])
        resumed = resumed_from(MAIN, model, path, lambda: side_by_side(names, is_backwards=False))
    actual, expected = replay(resumed, steps[done:]), replay(model, steps[done:])
    if share is None:
        assert_same(actual, expected)
    else:
        assert_moved_alike(sample, actual, expected, share)
        assert_close(resumed.get_weights(), model.get_weights())


@pytest.mark.slow
@pytest.mark.parametrize(("part", "route"), list(enumerate(ROUTES_FOR_THE_ZOO)))
def test_a_share_of_the_zoo_in_the_first_cycle(route, part, tmp_path):
    """All biases are still zero, and all scales one.

    PyTorch, where it costs least, takes the whole zoo.
    """
    names = [*exhibits.stock(KERAS), *exhibits.composed(KERAS)]
    stride = {"torch": 2, "tensorflow": 6 if MAIN == "keras3" else 12, "jax": 16}[BACKEND]
    assert_resumes(names[part::stride], tmp_path / f"model{route}", done=1, share=None)


@needs_keras3
@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES_FOR_THE_ZOO)
def test_every_kind_of_lora(route, tmp_path):
    # Keras's config of attention does not say that its projections have LoRA.
    names = [
        name for name in exhibits.low_rank(KERAS) if route != ".keras" or name != "lora_attention"
    ]
    assert_resumes(names, tmp_path / f"model{route}", done=3, share=1e-4)


def test_a_new_head_does_not_inherit_from_an_old_one_whose_bias_was_zero_too():
    def with_head(name):
        layers = [
            KERAS.Input((4,)),
            KERAS.layers.Dense(3, name="body"),
            KERAS.layers.Dense(4, name=name),
        ]
        model = KERAS.Sequential(layers)
        model.compile(
            make("SGD", MAIN, learning_rate=0.1, gradient_accumulation_steps=2), **COMPILE
        )
        return model

    old, new = with_head("old_head"), with_head("new_head")
    train(old, BATCHES[:1])
    new.get_layer("body").set_weights(old.get_layer("body").get_weights())
    with pytest.warns(UserWarning, match="start fresh"):
        new.optimizer.set_weights(old.optimizer.get_weights())
    zeros = [np.zeros(variable.shape, "float32") for variable in new.trainable_variables]
    ways.eagerly(new.optimizer, new.trainable_variables, [zeros, zeros])
    # Only a sum from before the save can have moved a bias.
    assert support.as_numpy(new.get_layer("body").bias).all()
    assert not support.as_numpy(new.get_layer("new_head").bias).any()
