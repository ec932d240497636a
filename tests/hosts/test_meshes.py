"""State and work that are divided among JAX's devices, beside the same run on one device."""

import contextlib
import dataclasses
import math
import warnings

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support, test_manual
from tests.support import assert_close, keras, make
from tests.zoo import cases

pytestmark = pytest.mark.mesh
if keras.backend.backend() == "jax":
    import jax
    import jax.extend

# No count of devices divides the first, and three divides none of them.
SHAPES = [(37, 31), (64, 16), (16, 80), (5,), ()]
RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(96, 37)).astype("float32")
Y = X[:, :1] * X[:, 1:2]


def on(devices):
    """1 is no distribution, and a pair is the batch's and the model's axis of a ModelParallel."""
    assert jax.device_count() == 8, "Set XLA_FLAGS=--xla_force_host_platform_device_count=8."
    if devices == 1:
        return contextlib.nullcontext()
    listed = keras.distribution.list_devices()[: np.prod(devices)]
    if isinstance(devices, int):
        return keras.distribution.DataParallel(devices=listed).scope()
    mesh = keras.distribution.DeviceMesh(devices, ["batch", "model"], listed)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts[".*1/kernel"], layouts[".*2/kernel"] = ("model", None), (None, "model")
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope()


def weights_of(shapes, dtype="float32"):
    random = np.random.RandomState(1)
    return [
        support.variable(
            "keras3",
            np.asarray(random.normal(size=shape)).astype(dtype),
            f"{index}/{'kernel' if len(shape) > 1 else 'bias'}",
        )
        for index, shape in enumerate(shapes)
    ]


def share_on_a_device(values):
    on_device = sum(value.addressable_shards[0].data.nbytes for value in values)
    return on_device / sum(value.nbytes for value in values)


def slots_of(optimizer):
    """Smaller ones are not padded."""
    return [each.value for each in optimizer.variables if math.prod(each.shape) >= 1024]


def stepped(make_optimizer, devices, shapes=SHAPES, dtype="float32", is_compiled=True):
    """The weights and the optimizer after a loop of one's own, whose third gradient is spoiled."""
    with on(devices):
        weights, optimizer = weights_of(shapes, dtype), make_optimizer()
        optimizer.build(weights)
        step = jax.jit(optimizer.stateless_apply) if is_compiled else optimizer.stateless_apply
        values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
        before = [value.sharding for value in values + state]
        random = np.random.RandomState(2)
        for index in range(7):
            is_spoiled = index == 2 and (optimizer.skip_nonfinite or optimizer.skip_spikes)
            scale = np.nan if is_spoiled else 1
            gradients = [np.asarray(scale * random.normal(size=s)).astype(dtype) for s in shapes]
            values, state = step(state, gradients, values)
        for variable, value, sharding in zip(
            weights + optimizer.variables, values + state, before, strict=True
        ):
            assert not is_compiled or value.sharding.is_equivalent_to(sharding, value.ndim)
            variable.assign(value)
    return [value.astype("float32") for value in support.values(weights)], optimizer


def check_equals_one_device(make_optimizer, devices, tolerance=2e-5, is_divided=True, **arguments):
    expected, alone = stepped(make_optimizer, 1, **arguments)
    actual, optimizer = stepped(make_optimizer, devices, **arguments)
    assert_close(actual, expected, tolerance)
    for own, other in zip(optimizer.get_weights(), alone.get_weights(), strict=True):
        assert own.shape == other.shape
    if slots_of(optimizer):
        assert (share_on_a_device(slots_of(optimizer)) < 1.1 / np.prod(devices)) == is_divided
    return optimizer, alone


def with_arguments(rule, options=(), **more):
    arguments = cases.Case(rule, options, ()).arguments([])
    if rule == "SOAP":  # Otherwise its first bases are not unique.
        arguments["max_precondition_dim"] = 31
    if rule == "Shampoo":  # Otherwise it blows up the rounding in directions without a gradient.
        arguments["matrix_epsilon"] = 0.01
    if rule in ("SOAP", "Shampoo"):
        arguments["precondition_frequency"] = 3
    return lambda: make(rule, "keras3", **arguments | more)


PLAIN_RULES = [name for name, rule in support.RULES.items() if rule not in tfa.rules.AROUND_OTHERS]
OPTIONS = [name for name in cases.SHARED_OPTIONS if name != "lazy"]
WITH_MATRIX_WORK = [
    ("Muon", {}),
    ("NorMuon", {"period": 2}),
    ("Auto", {"period": 1}),
    ("Shampoo", {}),
    ("SOAP", {}),
]


def tolerance_for(rule, options):
    """Rounding may turn a packed slot's last bit. A decomposition magnifies it."""
    if {"int8", "bfloat16"} & set(options):
        return 5e-3
    return 1e-4 if rule in ("SOAP", "Shampoo") else 2e-5


@pytest.mark.grid
@pytest.mark.parametrize("devices", [3, 4, (2, 2)], ids=str)
@pytest.mark.parametrize("rule", PLAIN_RULES)
def test_each_rule(rule, devices):
    optimizer = with_arguments(rule, shard_state=True)
    check_equals_one_device(optimizer, devices, tolerance_for(rule, ()))


@pytest.mark.grid
@pytest.mark.parametrize("options", cases.shared_pairs(0, OPTIONS)[:18], ids="-".join)
@pytest.mark.parametrize("devices", [3, (2, 4)], ids=str)
def test_pairs_of_options(options, devices):
    optimizer = with_arguments("LAMB", options, shard_state=True)
    check_equals_one_device(optimizer, devices, tolerance_for("LAMB", options))


@pytest.mark.grid
@pytest.mark.parametrize("options", cases.shared_pairs(1, OPTIONS)[:9], ids="-".join)
@pytest.mark.parametrize("devices", [2, 3, (2, 2)], ids=str)
@pytest.mark.parametrize("shard_state", [False, True])
@pytest.mark.parametrize(("rule", "more"), WITH_MATRIX_WORK, ids=dict(WITH_MATRIX_WORK))
def test_shared_work_gives_the_weights_of_one_device(rule, more, shard_state, devices, options):
    optimizer = with_arguments(rule, options, shard_state=shard_state, **more)
    check_equals_one_device(optimizer, devices, tolerance_for(rule, options), shard_state)


@dataclasses.dataclass(frozen=True)
class Ranked(tfa.Rule):
    """Every element bears on every other, so padding that it saw would show."""

    learning_rate: tfa.Rate = 0.1

    def slots(self):
        return [tfa.Slot("total", initial=1.0), tfa.Slot("start", initial="weight")]

    def update(self, weight, gradient, state, step):
        total = state["total"] + tfa.ops.abs(gradient)
        move = gradient * tfa.ops.min(total) / tfa.ops.mean(total) + weight - state["start"]
        return weight - self.learning_rate * move, {"total": total}


@dataclasses.dataclass(frozen=True)
class Echoing(tfa.rules.Muon):
    """Its momentum depends on the orthogonal step."""

    def update(self, weight, gradient, state, step):
        moved, slots = super().update(weight, gradient, state, step)
        return moved, slots | {"m": slots["m"] + moved - weight}


@pytest.mark.parametrize("rule", [Ranked, Echoing])
def test_rules_of_one_s_own(rule):
    both = check_equals_one_device(lambda: tfa.create_optimizer(rule, 0.1, shard_state=True), 3)
    assert_close(*(optimizer.get_weights() for optimizer in both), 1e-4)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: tfa.optimizers.MovingAverage(tfa.optimizers.Lookahead("Yogi", 3), shard_state=True),
        lambda: tfa.optimizers.SWA(make("Adam", "keras3", shard_state=True), 0, 2),
        lambda: tfa.optimizers.MultiOptimizer([("adam", "0/")], default="Lion", shard_state=True),
    ],
    ids=["nested", "from inside", "groups"],
)
def test_wrappers_and_groups(wrap):
    check_equals_one_device(wrap, 3)


def test_an_eager_step():
    check_equals_one_device(with_arguments("Muon", shard_state=True), 3, is_compiled=False)


def test_16_bit_weights_round_as_on_one_device():
    optimizer = with_arguments("Muon", shard_state=True)
    one, three = (stepped(optimizer, n, dtype=jax.numpy.bfloat16)[0][0] for n in (1, 3))
    assert np.mean(one == three) > 0.99  # With other random numbers, about half would differ.


def test_a_padded_slot_serves_as_any_variable():
    class Halving(tfa.optimizers.AveragedOptimizerWrapper):
        def average_op(self, var, average_var, local_apply_state):
            average_var.assign_sub(0.5 * (average_var - var))

    optimizer, alone = check_equals_one_device(lambda: Halving("Yogi", shard_state=True), 3)
    listed = [variable.numpy() for variable in optimizer.variables]
    assert_close(listed, support.state(alone))
    optimizer.reset_state()
    optimizer.set_weights(listed)
    assert_close(support.state(optimizer), listed)


def test_float64_is_never_rounded():
    program = """
        import jax, keras, numpy as np, pytest, tfa_optreg as tfa
        keras.config.set_x64_mode("explicit_x64")
        start = np.random.RandomState(0).normal(size=(37, 31))

        def stepped(shard_state):
            weights = [keras.Variable(start * scale, dtype="float64") for scale in (1, 2)]
            optimizer = tfa.optimizers.Lookahead(tfa.optimizers.Muon(shard_state=shard_state))
            optimizer.build(weights)
            optimizer.set_weights(optimizer.get_weights())
            assert (optimizer.get_slot(weights[0], "slow").numpy() == start).all()
            values, state = ([v.value for v in group] for group in (weights, optimizer.variables))
            return np.array(jax.jit(optimizer.stateless_apply)(state, values, values)[0])

        alone = stepped(True)
        early = keras.Variable(start, dtype="float64")
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        with pytest.raises(ValueError, match="not on such a distribution"):
            tfa.optimizers.Adam(shard_state=True).apply([early.value], [early])
        assert abs(stepped(False) - alone).max() < 1e-13
        with pytest.raises(ValueError, match="is float64"):
            stepped(True)
    """
    support.run_python(program)


def test_nnx_mode():
    program = """
        import keras, numpy as np, tfa_optreg as tfa
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        model = keras.Sequential([keras.Input((33,)), *[keras.layers.Dense(33) for _ in "ab"]])
        model.compile(tfa.optimizers.Muon(0.1, shard_state=True), "mse")
        losses = model.fit(np.eye(32, 33), np.eye(32, 33), epochs=3).history["loss"]
        assert losses[-1] < losses[0]
    """
    support.run_python(program, KERAS_NNX_ENABLED="true")


# How much each device does


def compiled_step(optimizer, shapes):
    weights = weights_of(shapes)
    optimizer.build(weights)
    values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
    return jax.jit(optimizer.stateless_apply).lower(state, values, values).compile()


@pytest.mark.parametrize("devices", [4, (2, 2)], ids=str)
def test_each_device_multiplies_its_share_of_unlike_matrices(devices, capfd):
    shapes = [(128, 128 + 4 * index) for index in range(8)]
    flops = []
    for each in (1, devices):
        with on(each):
            optimizer = tfa.optimizers.Muon(lr_multipliers={"0/": 0.5, "1/": 0.25})
            flops.append(compiled_step(optimizer, shapes).cost_analysis()["flops"])
    assert flops[1] < 1.3 / 4 * flops[0]
    assert "rematerialization" not in capfd.readouterr().err


@pytest.mark.parametrize(("rule", "more"), WITH_MATRIX_WORK[1:], ids=dict(WITH_MATRIX_WORK[1:]))
def test_the_other_rules_share_their_work_too(rule, more):
    """No part of the work may lie outside the owners' branches, where every device would do it."""

    def work_on_each(jaxpr):
        found = 0
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            is_work = name in ("eigh", "qr") or (name == "dot_general" and rule not in decomposing)
            inner = () if name == "shard_map" else jax.extend.core.jaxprs_in_params(equation.params)
            found += is_work + sum(map(work_on_each, inner))
        return found

    decomposing, counts = ("Shampoo", "SOAP"), []
    for devices in (1, 4):
        with on(devices):
            weights, optimizer = weights_of([(8, 8)] * 8), make(rule, "keras3", **more)
            optimizer.build(weights)
            values = [weight.value for weight in weights]
            state = [variable.value for variable in optimizer.variables]
            traced = jax.jit(optimizer.stateless_apply).trace(state, values, values)
            counts.append(work_on_each(traced.jaxpr.jaxpr))
    assert counts[0] > counts[1] == 0


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_matrix_is_worked_on_once_at_its_turn_and_by_one_device(is_loaded):
    """If a round's members had other turns, it would be sent in every step."""
    calls = []

    @dataclasses.dataclass(frozen=True)
    class Counted(tfa.rules.Muon):
        def orthogonal(self, x):
            jax.debug.callback(lambda: calls.append(x.shape))
            return super().orthogonal(x)

    shapes = [(8, 8), (8, 9), (8, 10), (8, 11)]
    with on(2):
        weights, optimizer = weights_of(shapes), tfa.create_optimizer(Counted, period=2)
        optimizer.build(weights)
        if is_loaded:
            other = tfa.create_optimizer(Counted, period=2)
            other.build([weights[index] for index in (0, 2, 1, 3)])
            optimizer.set_weights(other.get_weights())
        values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
        step = jax.jit(optimizer.stateless_apply)
        for _ in range(2):
            calls.clear()
            values, state = jax.block_until_ready(step(state, values, values))
            jax.effects_barrier()
            assert len(calls) == len(set(calls)) == 2
    (members, _) = tfa.step.sharing.in_rounds(optimizer._internals.stepper.state.params(), 2)
    assert len({int(param.slots["steps_before_turn"].value) for param in members}) == 1


def test_adam_gathers_only_the_weights():
    with on(4):
        text = compiled_step(tfa.optimizers.Adam(shard_state=True), [(37, 31), (64, 16)]).as_text()
    assert text.count(" all-gather(") == 2
    assert "all-to-all" not in text and "collective-permute" not in text


def test_a_shard_map_of_one_s_own_is_left_alone():
    with on(2):
        weights, optimizer = weights_of(SHAPES), tfa.optimizers.Muon()
        optimizer.build(weights)
        values, state = ([each.value for each in group] for group in (weights, optimizer.variables))
        whole = jax.sharding.PartitionSpec()
        mesh = values[0].sharding.mesh
        mapped = jax.shard_map(
            optimizer.stateless_apply, mesh=mesh, in_specs=whole, out_specs=whole
        )
        actual, _ = jax.jit(mapped)(state, values, values)
        assert_close(actual, optimizer.stateless_apply(state, values, values)[0])


@pytest.mark.parametrize("rule", ["Adam", "Muon"])
def test_a_loop_may_put_the_values_on_other_devices(rule):
    with on(4):
        weights, optimizer = weights_of(SHAPES[1:3]), make(rule, "keras3")
        optimizer.build(weights)
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:2]), ["batch"])
    by_rows, whole = (jax.sharding.NamedSharding(mesh, jax.P(*axes)) for axes in (["batch"], []))
    values = jax.device_put([weight.value for weight in weights], by_rows)
    state = jax.device_put([variable.value for variable in optimizer.variables], whole)
    values, _ = jax.jit(optimizer.stateless_apply)(state, values, values)
    assert share_on_a_device(values) == 0.5


# In `fit`


def model_with(optimizer, widths=(40, 40, 200, 200, 1), **arguments):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(width, "tanh", name=str(i)) for i, width in enumerate(widths)]
    model = keras.Sequential([keras.Input((37,)), *layers], name="model")
    model.compile(optimizer, "mse", **arguments)
    return model


def fit(model, epochs=2, **arguments):
    model.fit(X, Y, 24, epochs, shuffle=False, verbose=0, **arguments)
    return model


class StopHalfWay(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.model.stop_training = epoch + 1 == self.params["epochs"] // 2


@pytest.mark.parametrize(
    ("route", "devices"),
    [("m.keras", 3), ("m.keras", 1), ("m.weights.h5", (2, 2)), ("orbax", 3), ("orbax", 1)],
    ids=str,
)
def test_auto_resumes_on_other_devices(route, devices, tmp_path):
    """It chooses other slots for this run than it is built with."""
    path = str(tmp_path / route)
    callbacks = [keras.callbacks.OrbaxCheckpoint(path)] if route == "orbax" else []
    with on(4):
        model = model_with(tfa.optimizers.Auto(shard_state=True))
        fit(model, 4, callbacks=[StopHalfWay(), *callbacks])
        if route != "orbax":
            (model.save if route == "m.keras" else model.save_weights)(path)
        expected = fit(model, 4, initial_epoch=2).get_weights()
    with on(devices):
        if route == "m.keras" or devices == 3:
            resumed = keras.saving.load_model(path)
        else:
            resumed = model_with(tfa.optimizers.Auto(shard_state=True))
            resumed.load_weights(path)
        assert share_on_a_device(slots_of(resumed.optimizer)) < 1.1 / np.prod(devices)
        assert_close(fit(resumed, 4, initial_epoch=2).get_weights(), expected)


@pytest.mark.parametrize("shard_state", [False, True])
def test_a_run_resumes_with_the_other_setting(shard_state, tmp_path):
    path = tmp_path / "m.keras"
    with on(3):
        model = fit(model_with(tfa.optimizers.Adam(shard_state=not shard_state)), 1)
        model.save(path)
        with pytest.raises(AttributeError, match="load_weights"):
            keras.saving.load_model(path).optimizer.shard_state = shard_state
        resumed = model_with(tfa.optimizers.Adam(shard_state=shard_state))
        resumed.load_weights(path)
        assert (share_on_a_device(slots_of(resumed.optimizer)) < 0.4) == shard_state
        assert_close(fit(resumed, 1).get_weights(), fit(model, 1).get_weights())


def test_orbax_never_puts_a_whole_padded_slot_on_a_device(tmp_path, monkeypatch):
    trees = []
    with on(3):
        model = model_with(tfa.optimizers.Adam(shard_state=True, state_dtype="bfloat16"))
        fit(model, 1, callbacks=[keras.callbacks.OrbaxCheckpoint(str(tmp_path))])
        trees.append(model.get_state_tree())
        monkeypatch.setattr(model, "set_state_tree", trees.append)
        model.load_weights(tmp_path)
    for tree in trees:
        large = [x for x in jax.tree.leaves(tree["optimizer_variables"]) if x.size >= 1024]
        on_devices = [x for x in large if isinstance(x, jax.Array)]
        assert len(large) == 4  # A kernel's two slots are packed into one.
        assert not any(x.is_fully_replicated for x in on_devices)
    saved, loaded = (jax.tree.leaves(tree) for tree in trees)
    assert all(map(np.array_equal, saved, loaded))


def test_keras_s_and_our_callbacks_see_a_padded_slot_s_own_shape():
    def run(devices):
        with on(devices):
            optimizer = tfa.optimizers.Muon(0.02, use_ema=True, shard_state=True)
            model = model_with(tfa.optimizers.SAM(optimizer), steps_per_execution=2)
            ours = [tfa.callbacks.OptimizerMetrics(), tfa.callbacks.Rescue()]
            callbacks = [keras.callbacks.SwapEMAWeights(), *ours]
            logs = fit(model, validation_data=(X, Y), validation_batch_size=24, callbacks=callbacks)
            history = logs.history.history
            momentum = np.asarray(optimizer.get_slot(model.weights[0], "m"))
            optimizer.reset_state()
            assert not optimizer.get_slot(model.weights[0], "m").numpy().any()
        return [*model.get_weights(), momentum, *map(history.get, sorted(history))]

    assert_close(run(3), run(1), 1e-4)


@pytest.mark.parametrize(
    ("width", "state"), [(512, "4.2 MB. On JAX, shard_state=True divides it"), (2048, "16.2 MB")]
)
def test_auto_divides_large_state_and_the_summary_says_so(width, state):
    texts = []
    with on(4):
        model_with("auto", [width] * 3 + [1]).optimizer.summary(texts.append)
    assert texts[0].endswith(f"State on each of 4 devices: {state}.")


def test_the_option_cannot_change_once_there_is_state():
    with on(2):
        optimizer = tfa.optimizers.Adam()
        optimizer.shard_state = True
        optimizer.build(weights_of(SHAPES))
    assert share_on_a_device(slots_of(optimizer)) == 0.5
    with pytest.raises(AttributeError, match="needs other state"):
        optimizer.shard_state = False
    with on(2):
        small = model_with("auto").optimizer
        small.summary(len)
    small.shard_state = False
    with pytest.raises(TypeError, match="Adam has no shard_state"):
        tfa.optimizers.Lookahead(keras.optimizers.Adam()).shard_state = True


def test_refused_groups_leave_their_optimizers_as_they_were():
    adam = tfa.optimizers.Adam()
    groups = [(adam, "a/"), (keras.optimizers.SGD(), "b/")]
    with pytest.raises(TypeError, match="SGD has no shard_state"):
        tfa.optimizers.MultiOptimizer(groups, shard_state=True)
    assert adam.shard_state is False


@pytest.mark.parametrize("has_trained", [False, True])
def test_a_model_from_before_the_distribution_is_refused(has_trained):
    model = model_with(tfa.optimizers.Adam(shard_state=True), [1])
    fit(model, int(has_trained))
    with on(2), warnings.catch_warnings(), pytest.raises(ValueError, match="was made after"):
        warnings.filterwarnings("ignore", "Detected a mix")
        fit(model)


def test_a_mesh_that_keras_does_not_know_is_refused():
    weights, optimizer = weights_of(SHAPES), tfa.optimizers.Adam(shard_state=True)
    optimizer.build(weights)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ["batch"])
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    values, state = (
        jax.device_put([each.value for each in group], everywhere)
        for group in (weights, optimizer.variables)
    )
    with pytest.raises(ValueError, match=r"set_distribution\(keras.distribution.DataParallel"):
        jax.jit(optimizer.stateless_apply)(state, values, values)


def test_the_manual_s_program(tmp_path):
    blocks = test_manual.python_blocks(test_manual.read(support.ROOT / "docs/names.md"))
    (program,) = [block for block in blocks if "set_distribution" in block]
    assert "State on each of 8 devices" in support.run_python(program, cwd=tmp_path).stdout
