"""What differs on PyTorch: memory layouts, meshes, CUDA's settings, and waiting for the device."""

import contextlib

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import assert_close, assert_same, keras, make, step, values, variables

pytestmark = pytest.mark.skipif(
    keras.backend.backend() != "torch", reason="needs the PyTorch backend"
)
if keras.backend.backend() == "torch":
    import torch

    class Reads(torch.overrides.TorchFunctionMode):
        """Counts the calls that would wait for a GPU."""

        WAITING = (
            "tolist",
            "item",
            "numpy",
            "cpu",
            "nonzero",
            "__bool__",
            "__int__",
            "__float__",
            "__index__",
            "__array__",
        )
        count = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.count += function.__name__ in self.WAITING
            return function(*args, **kwargs or {})


ours = support.space(support.HOSTS[0])
VALUES = np.random.RandomState(0).normal(size=(3, 32, 32)).astype("float32")


def everything():
    return {
        "learning_rate": tfa.schedules.OneCycle(0.1, 10),
        "lr_multipliers": {"a$": 0.5, "b$": tfa.schedules.WarmUp(2.0, 3)},
        "weight_decay": 0.1,
        "decay": 0.1,
        "global_clipnorm": 1,
        "skip_nonfinite": True,
        "max_consecutive_skips": 5,
        "gradient_accumulation_steps": 2,
        "use_ema": True,
    }


def groups():
    inners = [
        (ours.Adam(**everything() | {"lr_multipliers": {"a$": 0.5}}), "a$"),
        (ours.Lookahead(ours.LAMB(skip_nonfinite=True), 2), "b$"),
    ]
    return ours.MultiOptimizer(inners, default=keras.optimizers.SGD())


OPTIMIZERS = {
    **{name: lambda name=name: make(name, "keras3") for name in support.RULES},
    "every option": lambda: ours.Adam(**everything()),
    "small state": lambda: ours.Adam(
        **everything(), state_dtype="int8", lazy_update=True, loss_scale_factor=8
    ),
    "wrappers": lambda: ours.SWA(ours.Lookahead(ours.Adam(**everything()), 2), 1, 2),
    "around stock": lambda: ours.Lookahead(keras.optimizers.Adam(), 2),
    "groups": lambda: ours.MovingAverage(groups()),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_step_reads_at_most_one_value_from_the_device(name):
    optimizer, weights = OPTIMIZERS[name](), variables("keras3", VALUES)
    optimizer.build(weights)
    for index in range(6):
        gradients = list(
            map(support.tensor, VALUES * (np.nan if index == 2 and " " in name else 1 + index))
        )
        gradients[2] = None if index == 4 else gradients[2]
        with Reads() as reads:
            step(optimizer, gradients, weights)
        assert reads.count <= 1, index


def test_reading_ahead_changes_no_result(monkeypatch):
    def trained():
        optimizer, weights = ours.Lookahead(groups(), 3), variables("keras3", VALUES)
        for index in range(9):
            step(
                optimizer,
                [*np.sin(VALUES[:2] * index) * (np.nan if index == 2 else 1), VALUES[2]],
                weights,
            )
        return values(weights) + support.state(optimizer)

    expected = trained()
    monkeypatch.setattr(
        tfa.hosts.load("keras3").backend, "stepping", lambda *_: contextlib.nullcontext()
    )
    assert_close(trained(), expected, 1e-6)


def test_a_rate_that_a_subclass_sets_inside_a_wrapper_s_step_counts():
    class Own(ours.SGD):
        def apply(self, *args, **kwargs):
            self.learning_rate.assign(0.5)
            return super().apply(*args, **kwargs)

    weight = support.variable("keras3", [1.0])
    step(ours.Lookahead(Own(0.1)), [[1.0]], [weight])
    assert values([weight])[0] == 0.5


@pytest.mark.parametrize("name", ["Adam", "LAMB"])
@pytest.mark.parametrize("by_columns", ["weight", "gradient", "slot"])
def test_any_layout_in_memory_gives_the_same_step(name, by_columns):
    def trained(transposed):
        optimizer, (weight,) = make(name, "keras3", lr=0.1), variables("keras3", VALUES[:1].copy())
        optimizer.build([weight])
        for gradient in map(support.tensor, VALUES.copy()):
            tensors = {
                "weight": weight.value,
                "gradient": gradient,
                "slot": optimizer.get_slot(weight, "m").value,
            }
            if transposed:
                tensors[transposed].data = tensors[transposed].data.T.contiguous().T
            step(optimizer, [gradient], [weight])
        return values([weight])

    assert_close(trained(by_columns), trained(None))


@pytest.mark.parametrize("name", ["SOAP", "Muon", "NorMuon"])
def test_matrix_rules_keep_their_precision_inside_autocast(name):
    def trained(is_on):
        optimizer, weights = make(name, "keras3"), variables("keras3", VALUES[:1])
        with torch.autocast("cpu", enabled=is_on):
            for gradient in VALUES:
                step(optimizer, [gradient], weights)
        return values(weights)

    assert_same(trained(True), trained(False))


def test_tf32_is_seen_by_its_newer_setting(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    matmul = torch.backends.cuda.matmul
    earlier = matmul.fp32_precision
    try:
        for precision in ("ieee", "tf32"):
            matmul.fp32_precision = precision
            assert tfa.ops.products.rounds_operands(torch.ones(1)) == (precision == "tf32")
    finally:
        matmul.fp32_precision = earlier


@pytest.mark.cluster
def test_small_state_on_a_mesh_trains_as_without_one():
    support.run_python(
        """
        import keras, numpy as np, tfa_optreg as tfa
        x = np.random.RandomState(0).normal(size=(32, 64)).astype("float32")

        def trained(optimizer):
            model = keras.Sequential(
                [keras.Input((64,)), keras.layers.Dense(64, kernel_initializer="zeros")]
            )
            model.compile(optimizer, "mse")
            return model.fit(x, x, 8, 3, shuffle=False, verbose=0).history["loss"]

        def optimizers():
            small = [
                tfa.optimizers.Adam(0.01, state_dtype=form) for form in (None, "bfloat16", "int8")
            ]
            wrapped = tfa.optimizers.Lookahead(tfa.optimizers.LAMB(0.01, skip_nonfinite=True), 2)
            return [*small, wrapped, tfa.optimizers.Muon(0.01, period=2)]

        expected = list(map(trained, optimizers()))
        keras.distribution.initialize()
        layouts = keras.distribution.LayoutMap(
            keras.distribution.DeviceMesh((1, 1), ["batch", "model"])
        )
        layouts[".*kernel"] = (None, "model")
        parallel = keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch")
        keras.distribution.set_distribution(parallel)
        for optimizer, losses in zip(optimizers(), expected):
            np.testing.assert_allclose(trained(optimizer), losses, 1e-3)
            assert any(
                type(variable.value).__name__ == "DTensor" for variable in optimizer.variables
            )
        """,
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT="23500",
        RANK="0",
        LOCAL_RANK="0",
        WORLD_SIZE="1",
        GLOO_SOCKET_IFNAME="lo",
    )


def test_lamb_s_kernel_caps_a_float64_gradient_only_where_the_rule_does():
    def first_momentum(cautious):
        optimizer, weights = (
            make("LAMB", "keras3", cautious=cautious),
            variables("keras3", [np.ones(2)]),
        )
        optimizer.apply([torch.tensor([1e20, 1e15], dtype=torch.float64)], weights)
        return values([optimizer.get_slot(weights[0], "m")])

    # The kernel declines a cautious step, so the plain rule takes that one.
    assert_close(first_momentum(cautious=False), first_momentum(cautious=True))


def test_a_kernel_s_count_is_float32_whatever_the_default_type_is(monkeypatch):
    """CUDA reads it so without a check, and takes a float64 1 for step 0."""
    types, kernel = [], torch._fused_adamw_

    def watched(*arguments, **keywords):
        types.append(arguments[5][0].dtype)
        kernel(*arguments, **keywords)

    monkeypatch.setattr(torch, "_fused_adamw_", watched)
    weights = variables("keras3", VALUES[:1])
    torch.set_default_dtype(torch.float64)
    try:
        step(ours.Adam(), VALUES[:1], weights)
    finally:
        torch.set_default_dtype(torch.float32)
    assert types == [torch.float32]


@pytest.mark.parametrize("name", ["Adam", "LAMB", "Lion", "Muon"])
def test_autograd_refuses_a_loss_from_before_a_step(name):
    weights = variables("keras3", VALUES[:2])
    loss = (weights[0].value * weights[1].value).sum()
    step(make(name, "keras3"), VALUES[:2], weights)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()
