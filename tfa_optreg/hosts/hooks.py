"""What other folders need of Keras that has a private name, or another name in each Keras."""

import contextlib
import importlib
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

from tfa_optreg import hosts, private
from tfa_optreg.hosts.base import ApiOptimizer, KerasHost
from tfa_optreg.protocols import Op, Scope, Variable, Varying


def override_weight_decay(cls: Any, decay: Callable[[Any, Iterable[Variable]], Op]) -> None:
    """Makes a new-style stock optimizer with the mixin `cls` call `decay` in place of its own."""
    cls._apply_weight_decay = decay


def require_weight_decay_hook(host: KerasHost) -> None:
    """Raises if `override_weight_decay` would have no effect."""
    private.require(host.library, host.base, "_apply_weight_decay")


def set_legacy_hyperparameter(optimizer: ApiOptimizer, name: str, value: Varying) -> None:
    """Gives a stock legacy optimizer an argument that it keeps in a variable, and saves."""
    optimizer._set_hyper(name, value)


def surround_model_saving(cls: Any, scope: Callable[[Any], Scope]) -> None:
    """Makes a subclass of ModelCheckpoint save its model inside `scope(callback)`."""

    def _save_model(callback: Any, *args: Any, **kwargs: Any) -> None:
        with scope(callback):
            super(cls, callback)._save_model(*args, **kwargs)

    cls._save_model = _save_model


def require_model_saving_hook(library: ModuleType) -> None:
    """Raises if `surround_model_saving` would have no effect."""
    private.require(library, library.callbacks.ModelCheckpoint, "_save_model")


def new_callback(library: ModuleType, hooks: Mapping[str, Callable[..., None]]) -> Any:
    """A callback with only these hooks, none of which reads the logs."""
    # For an instance of a subclass, Keras 2 would time all hooks, and complain of slow ones.
    callback = library.callbacks.Callback()
    vars(callback).update(hooks)
    callback._supports_tf_logs = True  # Otherwise Keras 2 waits for each batch's logs.
    return callback


@contextlib.contextmanager
def calling_batch_hooks(callback_list: Any) -> Iterator[None]:
    """Keras 2's `CallbackList` decides whether to call them when it is made."""
    earlier = getattr(callback_list, "_should_call_train_batch_hooks", True)
    callback_list._should_call_train_batch_hooks = True
    try:
        yield
    finally:
        callback_list._should_call_train_batch_hooks = earlier


def nest_of(library: ModuleType) -> ModuleType:
    """The module with `flatten` and `map_structure`, for nested lists, tuples and dicts."""
    return library.tree if hosts.is_keras3(library) else importlib.import_module("tensorflow").nest


def batch_size_of(library: ModuleType, data: Any) -> int | None:
    """That of a data set which makes its own batches, where it shows without reading one."""
    specs = nest_of(library).flatten(getattr(data, "element_spec", ()))
    shape = getattr(specs[0], "shape", None) if specs else None
    if shape is not None and shape.rank and shape[0]:
        return int(shape[0])
    while data is not None:
        size: Any = getattr(data, "batch_size", getattr(data, "_batch_size", None))
        if hasattr(data, "element_spec") and hasattr(size, "numpy"):  # tf.data keeps a tensor.
            size = size.numpy()
        if isinstance(size, numbers.Integral):
            return int(size)
        data = getattr(data, "_input_dataset", None)
    return None


def first_inputs_of(library: ModuleType, data: Any) -> Any:
    """Those of a data set's first batch. None if to read it might use it up."""
    is_finite = hasattr(data, "cardinality") and int(data.cardinality()) > 0
    if is_finite:
        return library.utils.unpack_x_y_sample_weight(next(iter(data)))[0]
    if isinstance(data, library.utils.Sequence):
        return library.utils.unpack_x_y_sample_weight(data[0])[0]
    return None


def has_other_processes(library: ModuleType, model: Any) -> bool:
    """Whether they may train the same model on other data."""
    strategy = getattr(model, "distribute_strategy", None)
    if getattr(strategy, "cluster_resolver", None) is not None:
        return True
    backend = library.backend.backend()
    if backend == "torch":
        distributed = importlib.import_module("torch.distributed")
        return bool(distributed.is_available() and distributed.is_initialized())
    return backend == "jax" and importlib.import_module("jax").process_count() > 1
