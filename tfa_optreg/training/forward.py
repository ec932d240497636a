"""What a forward pass writes into a model, and remembering what was there before.

A skipped batch must leave that as it was, and SAM's second pass must start from it.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.backends.base import Backend
from tfa_optreg.hosts import hooks, patches
from tfa_optreg.hosts.base import KerasHost
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Model, Value, Variable, is_variable
from tfa_optreg.step.step import is_any


class Snapshot:
    """The values of some variables at one moment, which it can put back exactly.

    Inside `strategy.run` it concerns only the caller's own copies.
    """

    def __init__(self, backend: Backend, variables: Sequence[Variable]) -> None:
        self._backend = backend
        views = backend.replica_views(variables)
        self._copies = [view.copy_of(variable) for view in views for variable in variables]
        self._values = [self._backend.read_to_keep(copy) for copy in self._copies]

    def __len__(self) -> int:
        return len(self._copies)

    def restore(self) -> None:
        for copy, value in zip(self._copies, self._values, strict=True):
            self._backend.assign(copy, value)

    def restore_if(self, condition: Array) -> None:
        """`condition` is Python's False where nothing could have made it true."""
        if self._copies and condition is not False:
            self._backend.when(condition, self.restore)

    def restore_if_spoiled(self) -> None:
        present = [self._backend.read(copy) for copy in self._copies]
        self.restore_if(are_spoiled(self._values, present))


def are_spoiled(earlier: Sequence[Array], later: Sequence[Array]) -> Array:
    """Whether any element that was finite is no longer."""
    found: Array = False
    for old, new in zip(earlier, later, strict=True):
        if "float" in ops.dtype(old):
            found = is_any(ops.isfinite(old) & ~ops.isfinite(new)) | found
    return found


class _Watch:
    """What is known of one model.

    Attributes:
        rejects_nonfinite: Whether a pass that writes NaN or infinity is undone at once.
        variables: What its passes may write, once it is built. To find them reads all layers.
        before: By replica, the graph of the latest pass in training, and what that pass found.
    """

    def __init__(self) -> None:
        self.rejects_nonfinite = False
        self.variables: list[Variable] | None = None
        self.before: dict[int | None, tuple[object, Snapshot]] = {}


_watches: weakref.WeakKeyDictionary[Model, _Watch] = weakref.WeakKeyDictionary()

# While `unwatched` is in force in a thread, `is_off` is True. Each replica has a thread.
_watching = threading.local()


# The variables


def written(host: KerasHost, model: Model) -> list[Variable]:
    """The weights and states that a pass may write, such as batch norm's. Seeds are not listed."""
    layers: list[Any] = host.layers(model)
    # Keras 2 lists the variables of a layer's metrics among its weights.
    metrics = [metric for layer in layers for metric in layer.metrics]
    of_metrics = {id(variable) for metric in metrics for variable in metric.variables}
    untrained = [each for each in _untrained(host, model) if id(each) not in of_metrics]
    found = _without_frozen_kernels(host, model, untrained) + carried_states(host, model)
    return list({id(variable): variable for variable in found}.values())


def carried_states(host: KerasHost, model: Model) -> list[Variable]:
    """Those of stateful RNNs, which Keras 2 does not list among any weights."""
    layers: list[Any] = host.layers(model)
    stateful = [layer for layer in layers if isinstance(layer, host.library.layers.RNN)]
    states = [layer.states for layer in stateful if layer.stateful and layer.built]
    return list(filter(is_variable, hooks.nest_of(host.library).flatten(states)))


def seeds(host: KerasHost, model: Model) -> list[Variable]:
    """The states of the generators from which Keras 3's layers draw."""
    if not hosts.is_keras3(host.library):
        return []
    weights = set(map(id, model.weights))
    return [each for each in model.non_trainable_variables if id(each) not in weights]


def _untrained(host: KerasHost, model: Model) -> list[Variable]:
    try:
        return list(filter(is_variable, model.non_trainable_weights))
    except ValueError:  # Keras 2 refuses to list the weights of a model that is not built.
        layers: list[Any] = host.layers(model)
        plain = [layer for layer in layers if not isinstance(layer, host.library.Model)]
        weights = [weight for layer in plain for weight in layer.non_trainable_weights]
        return list(filter(is_variable, weights))


def _without_frozen_kernels(
    host: KerasHost, model: Model, variables: list[Variable]
) -> list[Variable]:
    """Such may be most of a model, and Keras's own layers never write them."""
    has_no_kernels = all(len(ops.shape(variable)) < 2 for variable in variables)
    if has_no_kernels:  # This spares reading the model's anatomy.
        return variables
    anatomies = host.anatomy_of(model)

    def is_frozen_kernel(variable: Variable) -> bool:
        anatomy = anatomies.get(host.backend.key(variable))
        if anatomy is None or anatomy.role not in ("matrix", "embedding"):
            return False
        return host.is_stock(anatomy.layers[-1])

    return [variable for variable in variables if not is_frozen_kernel(variable)]


def snapshot(host: KerasHost, model: Model) -> Snapshot:
    """Of all that a pass may write."""
    known = _watches.get(model, _Watch())
    variables = _all_written(host, model) if known.variables is None else known.variables
    if known.variables is None and is_built(host, model):
        known.variables = variables
    if host.library.backend.backend() == "torch":
        # Autograd would refuse a backward pass after any write that it has seen.
        variables = [cast(Any, variable).value.data for variable in variables]
    return Snapshot(host.backend, variables)


def _all_written(host: KerasHost, model: Model) -> list[Variable]:
    """SpectralNormalization writes even a kernel that is trained."""
    layers: list[Any] = host.layers(model)
    normalized = [getattr(layer, "kernel", None) for layer in layers if hasattr(layer, "vector_u")]
    variables: list[Any] = written(host, model)
    return variables + list(filter(is_variable, normalized))


# Watching the passes of a user's own loop


def watch(host: KerasHost, model: Model, rejects_nonfinite: bool) -> None:
    """From now on, notes what each `model(x, training=True)` finds. Not for JAX."""
    known = _watches.setdefault(model, _Watch())
    known.rejects_nonfinite, known.variables = rejects_nonfinite, None
    patches.replace_call(host.library, _call)


def forget(model: Model) -> None:
    _watches.pop(model, None)


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    """A scope for passes whose writes the caller looks after."""
    was_off = is_unwatched()
    _watching.is_off = True
    try:
        yield
    finally:
        _watching.is_off = was_off


def is_unwatched() -> bool:
    return getattr(_watching, "is_off", False)


def remember(host: KerasHost, model: Model) -> Snapshot:
    """Takes the snapshot that `recall` will give."""
    found = snapshot(host, model)
    before = _watches.setdefault(model, _Watch()).before
    before[host.backend.replica_id()] = (host.backend.present_graph(), found)
    return found


def recall(host: KerasHost, model: Model, is_last_use: bool = False) -> Snapshot | None:
    """What the latest pass found. None if that pass was unseen, or in another `tf.function`."""
    before = _watches[model].before if model in _watches else {}
    take = before.pop if is_last_use else before.get
    graph, found = take(host.backend.replica_id(), (None, None))
    return found if graph is host.backend.present_graph() else None


def is_built(host: KerasHost, model: Model) -> bool:
    if model in _watches and _watches[model].variables is not None:
        return True
    return all(layer.built for layer in host.layers(model))


def after_building(host: KerasHost, model: Model, earlier: Snapshot) -> None:
    """For a pass that may have made variables, which no earlier snapshot can hold."""
    if len(snapshot(host, model)) == len(earlier):
        return
    if host.backend.present_graph() is not None:
        if not hosts.is_keras3(host.library):
            host.backend.ask_for_second_trace()
        return
    if model not in _watches or not _watches[model].rejects_nonfinite:
        return
    floats = [variable for variable in written(host, model) if "float" in ops.dtype(variable)]
    spoiled = [path_of(each) for each in floats if np.isnan(host.backend.numpy(each)).any()]
    if spoiled:
        raise RuntimeError(
            f"The batch that built this model left NaN in {spoiled[:5]}, which skipping "
            "cannot undo. Make the model anew, and build it before it is trained."
        )


@unconverted
def _call(original: Any, model: Model, *args: Value, **kwargs: Value) -> Value:
    if model not in _watches or is_unwatched() or kwargs.get("training") is not True:
        return original(model, *args, **kwargs)
    host = hosts.of_model(model)
    backend = host.backend
    if backend.in_v1_graph():
        return original(model, *args, **kwargs)
    was_built = backend.call_untraced(lambda: is_built(host, model))
    found = backend.call_untraced(lambda: remember(host, model))
    outputs = original(model, *args, **kwargs)
    if not was_built:
        backend.call_untraced(lambda: after_building(host, model, found))
    if _watches[model].rejects_nonfinite:
        # The step may be out of the snapshot's reach, and the model may be called again before it.
        backend.call_untraced(found.restore_if_spoiled)
    return outputs
