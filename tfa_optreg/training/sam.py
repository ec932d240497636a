"""SAM, which steps by gradients that were taken uphill. `rules/sam.py` has its maths.

Its stepper perturbs the weights and puts them back. In `fit`, Keras's own `train_step` runs twice,
and the optimizer steps only afterwards. So the loss, its scaling and the logs stay Keras's own
code, on every backend and version. A user's own loop takes the second pass itself.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, cast

from tfa_optreg import hosts, ops
from tfa_optreg.backends.base import Backend
from tfa_optreg.hosts import holders, hooks, patches
from tfa_optreg.hosts.base import ApiOptimizer, GradientPairs, Host, KerasHost, Minimization
from tfa_optreg.hosts.facade import (
    Ours,
    host_of,
    is_ours,
    request_for,
    stepper_of,
)
from tfa_optreg.ops import Array
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Gradient, Model, Op, Value, Variable, metric_variables
from tfa_optreg.step import requests
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.node import Inner, Node, StepRequest
from tfa_optreg.step.settings import Settings
from tfa_optreg.step.step import Step, entry_point
from tfa_optreg.step.stepper import steps_for
from tfa_optreg.step.tasks import Inputs, Result
from tfa_optreg.step.wrappers import WrapperStepper
from tfa_optreg.training import forward
from tfa_optreg.training.forward import Snapshot

TrainStep: TypeAlias = Callable[..., Any]

# The values of the weights, the other variables, the optimizer's state and the metrics, on JAX.
JaxState: TypeAlias = tuple[list[Array], list[Array], list[Array], list[Array]]


# The stepper


class SamStepper(WrapperStepper):
    """It perturbs the weights, and steps only by gradients that were taken there."""

    def __init__(self, settings: Settings, host: Host, name: str, inner: Inner) -> None:
        if sam_in(inner.node) is not None:
            raise TypeError("A SAM cannot hold another SAM.")
        super().__init__(settings, host, name, inner, uses_average_op=False)
        # The replicas whose next gradients come from a second pass. In compiled code this is
        # checked while tracing.
        self._ready: set[int | None] = set()

    @contextlib.contextmanager
    def perturbed(
        self, request: StepRequest, also_kept: Sequence[Variable], at_start: Snapshot | None
    ) -> Iterator[Array]:
        """A scope for the second pass, after which the weights and `also_kept` are as before.

        `at_start` is put back for that pass alone. It gives the norm of the first pass's gradients.
        """
        if self.backend.in_v1_graph() or self.backend.replicas_share_variables():
            raise NotImplementedError(
                "SAM cannot take its second pass in a v1 graph, or where several replicas share "
                "their variables, as on parameter servers."
            )
        replica = self.backend.replica_id()
        self._ready.discard(replica)
        kept = [*request.variables, *also_kept]
        snapshot = self.backend.call_untraced(lambda: Snapshot(self.backend, kept))
        try:
            if at_start is not None:
                self.backend.call_untraced(at_start.restore)
            yield self.backend.call_untraced(lambda: self._perturb(request))
        finally:
            self.backend.call_untraced(snapshot.restore)
        self._ready.add(replica)

    def _perturb(self, request: StepRequest) -> Array:
        request = requests.checked(self, request)
        # By the sum, so that the result does not depend on the number of replicas.
        summed = self.backend.summed(list(request.gradients), loss_scale=None, over_replicas=True)
        params = map(self.state.param_of, request.variables)
        pairs = [pair for pair in zip(params, summed, strict=True) if not pair[0].is_float8_scale]
        (step,) = steps_for(self, [param for param, _ in pairs], [each for _, each in pairs])
        return _move_uphill(step)

    def apply(self, request: StepRequest) -> Op:
        replica = self.backend.replica_id()
        if replica not in self._ready:
            raise RuntimeError(
                "SAM has had no second pass for these gradients. Keras's own train_step takes it. "
                "In a train_step or a loop of your own, compute the gradients again inside "
                "`with optimizer.perturbed(gradients, model):`, and apply those after that block. "
                "On JAX, use optimizer.stateless_perturb."
            )
        self._ready.remove(replica)
        request = requests.checked(self, request)
        result = self._step_inner(self._inner, request)
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        self._inner.node.finish_accumulation()


def sam_in(root: Node) -> SamStepper | None:
    """The SAM of a tree. Groups hold none, so it trains all of the tree's variables."""
    return next((node for node in root.tree() if isinstance(node, SamStepper)), None)


@entry_point
def _move_uphill(step: Step) -> Array:
    """Moves the weights uphill by the params' gradients, and gives the norm of those."""
    with step.backend.checked(step.params) as params:
        numbers = step.numbers(step.backend.read(step.count) + 1)
        norm = ops.sqrt(step.summed(_measure_slope, params, numbers)["squared_slope"])
        step.run(_climb, params, numbers | {"norm": norm})
    return norm


def _measure_slope(formula: Formula, inputs: Inputs) -> Result:
    rule = formula.bind(inputs.numbers)
    return Result(sums={"squared_slope": rule.squared_slope(inputs.weight, inputs.gradient)})


def _climb(formula: Formula, inputs: Inputs) -> Result:
    rule = formula.bind(inputs.numbers)
    return Result(rule.uphill(inputs.weight, inputs.gradient, inputs.numbers["norm"]))


# The second pass through a model


@contextlib.contextmanager
def _second_pass(
    ours: Ours, request: StepRequest, model: Model | None, at_start: Snapshot | None = None
) -> Iterator[Array]:
    """`SamStepper.perturbed`, for a SAM or for a wrapper around one.

    `at_start` is what the first pass found in the model. The second pass finds the same.
    """
    if len(request.gradients) != len(request.variables):
        raise ValueError(
            f"Received {len(request.gradients)} gradients for {len(request.variables)} variables."
        )
    stepper_of(ours).build(request.variables)
    stepper = cast(SamStepper, sam_in(stepper_of(ours)))
    host = hosts.keras(host_of(ours).name)
    kept = []
    if model is not None:
        kept = forward.written(host, model) + forward.seeds(host, model) + metric_variables(model)
    with stepper.perturbed(request, kept, at_start) as norm, forward.unwatched():
        yield norm


def _start_of_first_pass(model: Model) -> Snapshot | None:
    """For a user's own loop. Raises if the second pass needs it, and it is not known."""
    host = hosts.of_model(model)
    at_start = forward.recall(host, model)
    if at_start is None and forward.carried_states(host, model):
        raise RuntimeError(
            "SAM's second pass must start from the states that a stateful RNN had before the "
            "first, and those are not known. Compile the model with this optimizer, and take the "
            "first pass by model(x, training=True), in the same tf.function as the second if any."
        )
    return at_start


def _perturbed_values(
    ours: Ours,
    state: Sequence[tuple[Variable, Array]],
    weights: Sequence[tuple[Variable, Array]],
    gradients: Sequence[Gradient],
) -> list[Array]:
    """The weights' values for the second pass, where no variable holds its own."""
    library = hosts.keras(host_of(ours).name).library
    variables = [variable for variable, _ in weights]
    request = StepRequest(list(gradients), variables)
    with library.StatelessScope([*state, *weights]) as scope, _second_pass(ours, request, None):
        return [scope.get_current_value(variable) for variable in variables]


# In `fit`


def install(host: KerasHost) -> None:
    patches.wrap_model(host.library, "train_step", _train_step)


@unconverted
def _train_step(original: TrainStep, model: Model, *args: Value, **kwargs: Value) -> Value:
    ours = holders.without_loss_scale(model.optimizer)
    if not is_ours(ours) or sam_in(stepper_of(ours)) is None:
        return original(model, *args, **kwargs)
    is_stateless = stepper_of(ours).backend.has_stateless_steps
    two_passes: TrainStep = _two_passes_stateless if is_stateless else _two_passes_in_place
    return two_passes(original, model, ours, *args, **kwargs)


def _two_passes_in_place(original: TrainStep, model: Model, ours: Ours, data: Value) -> Value:
    """On TensorFlow and PyTorch."""
    host = hosts.of_model(model)
    backend = host.backend
    was_built = backend.call_untraced(lambda: forward.is_built(host, model))
    at_start = backend.call_untraced(lambda: forward.snapshot(host, model))
    seeds = backend.call_untraced(lambda: Snapshot(backend, forward.seeds(host, model)))
    first = _Recorder(model.optimizer)
    with backend.rewinding_randomness(), forward.unwatched():
        logs = original(_ModelView(model, first), _with_own_containers(model, data))
    if not was_built:
        backend.call_untraced(lambda: forward.after_building(host, model, at_start))
    if not first.pairs:  # All layers are frozen.
        return logs

    second = _Recorder(model.optimizer)
    with _second_pass(ours, request_for(first.pairs), model, at_start) as first_norm:
        backend.call_untraced(seeds.restore)  # So that dropout draws the same masks again.
        original(
            _ModelView(model, second, compute_metrics=_no_logs), _with_own_containers(model, data)
        )

    pairs = backend.call_untraced(lambda: _with_overflow_of(first_norm, second.pairs, backend))
    optimizer: ApiOptimizer = model.optimizer
    optimizer.apply_gradients(pairs)
    return logs


def _with_overflow_of(first_norm: Array, pairs: GradientPairs, backend: Backend) -> GradientPairs:
    """An overflow in either pass must reach whatever skips such steps."""
    one_if_finite = 1 + (first_norm - first_norm)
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
        _ModelView(model, first), state, _with_own_containers(model, data)
    )
    if not weights:
        return logs, (weights, new_others, optimizer_state, new_metrics)

    uphill = _perturbed_values(
        ours,
        state=list(zip(optimizer.variables, optimizer_state, strict=True)),
        weights=list(zip(model.trainable_variables, weights, strict=True)),
        gradients=first.gradients,
    )
    second = _Recorder(optimizer)
    original(_ModelView(model, second), (uphill, others, optimizer_state, metrics), data)

    weights, optimizer_state = optimizer.stateless_apply(optimizer_state, second.gradients, weights)
    return logs, (weights, new_others, optimizer_state, new_metrics)


def _with_own_containers(model: Model, data: Value) -> Value:
    """The same arrays in other lists and dicts, since a model may take entries out of those."""
    nest = hooks.nest_of(hosts.of_model(model).library)
    return nest.map_structure(lambda array: array, data)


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


# In users' own loops: the methods that SAM's class has beyond a wrapper's


class SamMethods:
    @contextlib.contextmanager
    def perturbed(
        self: Any, gradients: Sequence[Gradient], model: Model | Iterable[Variable]
    ) -> Iterator[None]:
        """A context in which to compute the gradients again. Apply those after it has ended.

        The weights come back exactly, and so do the model's metrics and batch norm's statistics.
        A stateful RNN starts from the states that the first pass started from.

        Args:
            gradients: Those of the first pass, or None, for each variable. They may be scaled.
            model: The model whose `trainable_variables` they belong to, or a list of variables.
                With a list, only a model that was compiled with this optimizer keeps its
                statistics.
        """
        if hasattr(model, "trainable_variables"):
            model = cast(Model, model)
            variables = list(model.trainable_variables)
            known_model: Model | None = model
        else:
            variables = list(cast(Iterable[Variable], model))
            known_model = stepper_of(self).surroundings.model()
        at_start = None if known_model is None else _start_of_first_pass(known_model)
        request = StepRequest(list(gradients), variables)
        with _second_pass(self, request, known_model, at_start):
            yield


class StatelessSamMethods(SamMethods):
    def stateless_perturb(
        self: Any,
        optimizer_variables: Sequence[Array],
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Array],
    ) -> list[Array]:
        """The weights at which to compute the gradients again, before `stateless_apply`.

        Args:
            optimizer_variables: The values of `variables`.
            grads: Those of the first pass. They may be scaled.
            trainable_variables: The values of the variables that it was built with.
        """
        variables = stepper_of(self).state.unretired_variables()
        if len(variables) != len(trainable_variables):
            raise ValueError(
                f"Received {len(trainable_variables)} weights, but this SAM was built with "
                f"{len(variables)}. Call optimizer.build(model.trainable_variables) first."
            )
        state = list(zip(self.variables, optimizer_variables, strict=True))
        weights = list(zip(variables, trainable_variables, strict=True))
        return _perturbed_values(self, state, weights, grads)
