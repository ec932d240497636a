"""What other folders need of Keras that has a private name, or another name in each Keras."""

import contextlib
import functools
import importlib
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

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
    spare_waiting_for_logs(callback)
    return callback


def spare_waiting_for_logs(callback: Any) -> None:
    """Keras 2 then hands it each batch's logs as tensors."""
    callback._supports_tf_logs = True


def board_writer(
    library: ModuleType, callbacks: Iterable[Any]
) -> Callable[[Mapping[str, float], int], None] | None:
    """What writes figures at a step into the folder of a TensorBoard callback, if there is one."""
    board = next((c for c in callbacks if isinstance(c, library.callbacks.TensorBoard)), None)
    if board is None:
        return None
    summary = importlib.import_module("tensorflow").summary
    writer = summary.create_file_writer(os.path.join(board.log_dir, "layers"))

    def write(figures: Mapping[str, float], step: int) -> None:
        with writer.as_default(step), summary.record_if(True):
            for name, value in figures.items():
                summary.scalar(name, value)
        writer.flush()

    return write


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


def rows_of(library: ModuleType, data: Any) -> int | None:
    """None unless the data is arrays."""
    leaves = nest_of(library).flatten(data)
    shape = getattr(leaves[0], "shape", None) if leaves else None
    return shape[0] if shape else None


def batches_of(
    library: ModuleType, inputs: Any, targets: Any, size: int
) -> Iterator[tuple[Any, Any]]:
    """The inputs and targets of what `fit` was given. Nothing, if to read it would use it up."""
    unpack = library.utils.unpack_x_y_sample_weight
    if (rows := rows_of(library, inputs)) is not None:
        for start in range(0, rows, size):
            cut = functools.partial(_cut, rows=slice(start, start + size))
            yield nest_of(library).map_structure(cut, (inputs, targets))
    elif isinstance(inputs, library.utils.Sequence):
        count = getattr(inputs, "num_batches", None) or getattr(inputs, "__len__", lambda: 1)()
        yield from (unpack(inputs[index])[:2] for index in range(count))
    elif isinstance(inputs, Iterable) and not isinstance(inputs, Iterator):
        yield from (unpack(batch)[:2] for batch in inputs)


def _cut(array: Any, rows: slice) -> Any:
    if array is None:
        return None
    return np.asarray(array.iloc[rows]) if hasattr(array, "iloc") else array[rows]


def call_on_data(library: ModuleType, model: Any, inputs: Any) -> None:
    """Runs a forward pass eagerly, as in inference."""
    if library.backend.backend() != "tensorflow" and not isinstance(inputs, np.ndarray):
        inputs = nest_of(library).map_structure(np.asarray, inputs)  # They may be TensorFlow's.
    model(inputs, training=False)


def build_for_data(library: ModuleType, model: Any, inputs: Any) -> None:
    """Makes a model's weights by tracing it on TensorFlow, which draws no data and runs nothing."""
    if library.backend.backend() != "tensorflow":
        return
    tf = importlib.import_module("tensorflow")

    def spec_of(batch: Any) -> Any:
        dtype = tf.convert_to_tensor(batch).dtype
        shape = (None, *batch.shape[1:])
        return tf.TensorSpec(shape, library.backend.floatx() if dtype.is_floating else dtype)

    # The first step builds a model that has no `call`, or whose data cannot be read twice.
    with contextlib.suppress(Exception):
        if hasattr(inputs, "element_spec"):
            specs = library.utils.unpack_x_y_sample_weight(inputs.element_spec)[0]
        else:
            first, _ = next(batches_of(library, inputs, None, size=1))
            specs = tf.nest.map_structure(spec_of, first)
        tf.function(lambda x: model(x, training=False)).get_concrete_function(specs)


def first_inputs_of(library: ModuleType, data: Any) -> Any:
    """Those of a data set's first batch. None if to read it might use it up."""
    is_finite = hasattr(data, "cardinality") and int(data.cardinality()) > 0
    if is_finite:
        return library.utils.unpack_x_y_sample_weight(next(iter(data)))[0]
    if isinstance(data, library.utils.Sequence):
        return library.utils.unpack_x_y_sample_weight(data[0])[0]
    return None


def processes_with_batches(library: ModuleType, data: Any) -> int:
    """How many processes each bring a batch of this data to one step of `keras.distribution`."""
    distribution = library.distribution.distribution() if hosts.is_keras3(library) else None
    is_cut_up = hasattr(data, "element_spec") and getattr(distribution, "auto_shard_dataset", True)
    return 1 if is_cut_up else getattr(distribution, "num_data_shards", 1)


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
