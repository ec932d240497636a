"""SAM in `fit`: Keras's own `train_step` runs twice, and its optimizer steps only afterwards.

So the loss, its scaling and the logs stay Keras's own code, on every backend and version.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from tfa_optreg import hosts
from tfa_optreg.hosts import holders, patches
from tfa_optreg.hosts.autograph import unconverted
from tfa_optreg.hosts.facade import request_for
from tfa_optreg.hosts.internals import Ours, is_ours, stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer, GradientPairs, KerasHost, Minimization
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Model, Value, Variable
from tfa_optreg.steppers.sharpness import sharpness_in
from tfa_optreg.steppers.snapshots import Snapshot
from tfa_optreg.training import forward
from tfa_optreg.training.lbfgs.samples import with_own_containers
from tfa_optreg.training.sam import passes

TrainStep: TypeAlias = Callable[..., Any]

# The values of the weights, the other variables, the optimizer's state and the metrics, on JAX.
JaxState: TypeAlias = tuple[list[Array], list[Array], list[Array], list[Array]]


def install(host: KerasHost) -> None:
    patches.replace_train_step(host.library, _train_step)


@unconverted
def _train_step(original: TrainStep, model: Model, *args: Value, **kwargs: Value) -> Value:
    ours = holders.without_loss_scale(model.optimizer)
    if not is_ours(ours) or sharpness_in(stepper_of(ours)) is None:
        return original(model, *args, **kwargs)
    is_stateless = stepper_of(ours).runtime.needs_listed_state
    two_passes: TrainStep = _two_passes_stateless if is_stateless else _two_passes_in_place
    return two_passes(original, model, ours, *args, **kwargs)


def _two_passes_in_place(original: TrainStep, model: Model, ours: Ours, data: Value) -> Value:
    """On TensorFlow and PyTorch."""
    host = hosts.of_model(model)
    runtime = host.runtime
    was_built = runtime.call_untraced(lambda: forward.is_built(host, model))
    at_start = runtime.call_untraced(lambda: forward.snapshot(host, model))
    seeds = runtime.call_untraced(lambda: Snapshot(runtime, forward.seeds(host, model)))
    first = _Recorder(model.optimizer)
    with runtime.rewinding_randomness(), forward.unwatched():
        logs = original(_ModelView(model, first), with_own_containers(data))
    if not was_built:
        runtime.call_untraced(lambda: forward.after_building(host, model, at_start))
    if not first.pairs:  # All layers are frozen.
        return logs

    second = _Recorder(model.optimizer)
    with passes.second_pass(ours, request_for(first.pairs), model, at_start) as first_norm:
        runtime.call_untraced(seeds.restore)  # So that dropout draws the same masks again.
        original(_ModelView(model, second, compute_metrics=_no_logs), with_own_containers(data))

    pairs = runtime.call_untraced(lambda: _with_overflow_of(first_norm, second.pairs, runtime))
    optimizer: ApiOptimizer = model.optimizer
    optimizer.apply_gradients(pairs)
    return logs


def _with_overflow_of(first_norm: Array, pairs: GradientPairs, runtime: Runtime) -> GradientPairs:
    """An overflow in either pass must reach whatever skips such steps."""
    one_if_finite = 1 + (first_norm - first_norm)
    backend = runtime.backend()
    return [
        (None if gradient is None else backend.scaled(gradient, one_if_finite), variable)
        for gradient, variable in pairs
    ]


def _two_passes_stateless(
    original: TrainStep, model: Model, ours: Ours, state: JaxState, data: Value
) -> tuple[Value, JaxState]:
    """On JAX. After an overflow the second pass repeats the first, and so overflows too."""
    optimizer: ApiOptimizer = model.optimizer
    weights, others, optimizer_state, metrics = state
    first = _Recorder(optimizer)
    logs, (_, new_others, _, new_metrics) = original(
        _ModelView(model, first), state, with_own_containers(data)
    )
    if not weights:
        return logs, (weights, new_others, optimizer_state, new_metrics)

    uphill = passes.perturbed_values(
        ours,
        state=list(zip(optimizer.variables, optimizer_state, strict=True)),
        weights=list(zip(model.trainable_variables, weights, strict=True)),
        gradients=first.gradients,
    )
    second = _Recorder(optimizer)
    original(_ModelView(model, second), (uphill, others, optimizer_state, metrics), data)

    weights, optimizer_state = optimizer.stateless_apply(optimizer_state, second.gradients, weights)
    return logs, (weights, new_others, optimizer_state, new_metrics)


def _no_logs(*_: object, **__: object) -> dict[str, Array]:
    return {}


class _ModelView:
    """The model with some other attributes. The model itself is shared by replicas' threads."""

    def __init__(self, model: Model, optimizer: "_Recorder", **attributes: object) -> None:
        vars(self).update(attributes, optimizer=optimizer)
        self._model: Any = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __call__(self, *args: Value, **kwargs: Value) -> Array:
        return self._model(*args, **kwargs)


class _Recorder:
    """Stands for the optimizer during one pass. It keeps the gradients, and takes no step."""

    def __init__(self, optimizer: ApiOptimizer) -> None:
        self.pairs: GradientPairs = []
        self.gradients: list[Gradient] = []
        self._optimizer = optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._optimizer, name)

    def apply_gradients(self, pairs: Iterable[tuple[Gradient, Variable]]) -> None:
        """Keras 3 calls this on TensorFlow."""
        self.pairs = list(pairs)

    def apply(self, gradients: Sequence[Gradient], variables: Sequence[Variable]) -> None:
        """It calls this on PyTorch."""
        self.pairs = list(zip(gradients, variables, strict=True))

    def stateless_apply(
        self, state: list[Array], gradients: Sequence[Gradient], weights: list[Array]
    ) -> tuple[list[Array], list[Array]]:
        """It calls this on JAX."""
        self.gradients = list(gradients)
        return weights, state

    def minimize(self, loss: Array, variables: Sequence[Variable], tape: Value) -> None:
        """Keras 2 calls this."""
        host = hosts.keras(hosts.name_of_class(type(self._optimizer)) or "")
        self.pairs = host.gradients(self._optimizer, Minimization(loss, variables, None, tape))
