"""The private names of Keras and TensorFlow that the package uses, and what is lost without each.

Any release may rename one. So none is looked up before one of our classes is, and a missing one
fails only its own feature. Estimator's are left out, because it has had its last release.
"""

import functools
import importlib
import logging
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar


class MissingName(RuntimeError):
    """A feature needs a private name that the installed library lacks."""


def report(problem: object) -> None:
    """Logs a lost feature that has no call to fail. A warning's filter could make it raise."""
    logging.getLogger("tfa_optreg").warning("%s", problem)


LOAD_STATE = "saving.saving_lib._load_state"
IN_STATELESS_SCOPE = "backend.common.stateless_scope.in_stateless_scope"
ORBAX_TARGETS = "saving.saving_api.build_orbax_abstract_pytree"
LEGACY_LOSS_SCALER = "mixed_precision.loss_scale_optimizer.LossScaleOptimizer"
LEGACY_ATTRIBUTES = ("_name", "_weights", "_hyper")
LEGACY_METHODS = (
    "_get_hyper",
    "_set_hyper",
    "_create_hypers",
    "_distribution_strategy_scope",
    "_compute_gradients",
    "_aggregate_gradients",
    "_transform_gradients",
    "_transform_unaggregated_gradients",
)

# By the feature that needs them. A dotted name is found under `keras.src`, `tf_keras.src` or
# `tensorflow`. Any other is an attribute of their objects.
NEEDED: dict[str, tuple[str, ...]] = {
    "Choosing an optimizer by its name": ("optimizers.ALL_OBJECTS_DICT",),
    "Loading an optimizer's state from a .keras or .weights.h5 file": (LOAD_STATE,),
    "Loading an optimizer's state from a file of format 1": ("_h5_entry_group",),
    "Saving an optimizer's state by variable in an .h5 file": (
        "legacy.saving.legacy_h5_format.save_optimizer_weights_to_hdf5_group",
        "legacy.saving.legacy_h5_format.save_attributes_to_hdf5_group",
        "saving.legacy.hdf5_format.save_optimizer_weights_to_hdf5_group",
        "saving.legacy.hdf5_format.save_attributes_to_hdf5_group",
    ),
    "Looking at a model's layers": ("_flatten_layers",),
    "Training on JAX or PyTorch": (IN_STATELESS_SCOPE,),
    "stateless_apply": ("_trainable_variables",),
    "Wrapping one of Keras's own optimizers": (
        "_learning_rate",
        "_var_key",
        "_trainable_variables_indices",
        "_index_dict",
        "_create_all_weights",
        "_slots",
        "optimizers.legacy.optimizer_v2._var_key",
    ),
    "Using the averages of one of Keras's own optimizers": ("_model_variables_moving_average",),
    "AverageModelCheckpoint": ("_save_model",),
    "Extending one of Keras's own optimizers with decoupled weight decay": ("_apply_weight_decay",),
    "A legacy optimizer": (
        *LEGACY_ATTRIBUTES,
        *LEGACY_METHODS,
        "backend.track_variable",
        "__internal__.distribute.interim.maybe_merge_call",
    ),
    "A checkpoint around a legacy LossScaleOptimizer": (LEGACY_LOSS_SCALER,),
    "Giving an Estimator one of Keras's own optimizers": (
        "optimizers.convert_to_legacy_optimizer",
    ),
    "Training on TensorFlow": (
        "python.distribute.distribute_utils.value_container",
        "python.ops.control_flow_util.GraphOrParentsInXlaContext",
        "__internal__.tracking.Trackable",
    ),
    "Compiling a step with XLA": ("python.framework.config.is_op_determinism_enabled",),
    "Compiling a step, or giving an Estimator a stock optimizer,": (
        "python.eager.context.eager_mode",
    ),
    "Running a step as a native loop": (
        "python.eager.execute.execute",
        "python.eager.context.context_safe",
        "python.framework.op_def_registry.get",
    ),
    "Training under a strategy": ("python.distribute.values_util.get_current_replica_id_as_int",),
    "Training with parameter servers": (
        "python.distribute.ps_values.AggregatingVariable",
        "python.distribute.ps_values.CachingVariable",
        "_v",
    ),
    "state_dtype on several workers": ("_variable_creator_scope",),
    "Saving an optimizer in a tf.train.Checkpoint or a SavedModel": (
        "python.saved_model.save_context.in_save_context",
        "__internal__.tracking.wrap",
        "_trackable_children",
        "_lookup_dependency",
        "_deferred_dependencies",
        "_handle_deferred_dependencies",
        "_maybe_initialize_trackable",
        "_self_unconditional_dependency_names",
        "_update_uid",
        "_serialize_to_tensors",
    ),
}

# Each of these is read with a default, or only written. Beside it stands what it is for.
OPTIONAL: dict[str, str] = {
    "python.eager.context.context": "finding pluggable devices beside native GPUs",
    ORBAX_TARGETS: "loading an Orbax checkpoint's slots onto other devices than saved them",
    "_pluggable_devices": "finding pluggable devices beside native GPUs",
    "_value": "a Keras variable's own value, whatever scope is open",
    "_variable": "the variable behind a mixed-precision one",
    "_cast_dtype": "telling that a variable is a mixed-precision one",
    "_path": "unique paths for slots in Keras 3",
    "_handle_name": "unique paths for slots in Keras 2",
    "_layout": "sharding slots, and sharing out the work on matrices",
    "_shape": "a padded slot's own shape",
    "_ndim": "the same",
    "_use_weight_decay": "a stock optimizer's exclusions",
    "_initial_decay": "a stock legacy optimizer's decay of its rate",
    "_run_with_dtensor": "refusing DTensor",
    "_supports_tf_logs": "a callback that does not make Keras 2 wait for its logs",
    "_should_call_train_batch_hooks": "joining a ready CallbackList of Keras 2",
    "_distribute_strategy": "building outside a strategy's scope",
    "_sharded_container": "telling that a variable is a shard",
    "_save_slice_info": "the same for a v1 partitioned variable",
    "_resolve_auto_jit_compile": "keeping a rule that is slow inside XLA out of it",
    "_batch_size": "telling Auto the size of a tf.data.Dataset's batches",
    "_input_dataset": "the same, where batching is not its last step",
    "_graph_key": "refusing an optimizer of another graph",
    "_trackable": "restoring through a legacy LossScaleOptimizer",
    "_nodes_by_depth": "reading a Functional model's blocks without tracing it",
    "_functional": "the same for a Sequential model of Keras 3",
    "_optimizer": "the optimizer inside a legacy LossScaleOptimizer",
}

_FEATURES = {name: feature for feature, names in NEEDED.items() for name in names}
_MISSING = object()


def missing(library: ModuleType, name: str) -> MissingName:
    """The error for a needed name, which says what is lost and what to do."""
    title = "TensorFlow" if library.__name__ == "tensorflow" else "Keras"
    return MissingName(
        f"{_FEATURES[name]} does not work with tfa_optreg on {title} {library.__version__}, "
        f"which lacks the private name {name}. Install an earlier {title} or a later tfa_optreg."
    )


def lookup(owner: object, name: str) -> Any:
    """What a dotted name stands for in a library, or an object's attribute, or `_MISSING`."""
    if not isinstance(owner, ModuleType):
        return getattr(owner, name, _MISSING)
    module, _, attribute = name.rpartition(".")
    package = owner.__name__ if owner.__name__ == "tensorflow" else f"{owner.__name__}.src"
    try:
        if name.startswith("__internal__"):  # These modules cannot be imported by that path.
            return functools.reduce(getattr, name.split("."), owner)
        return getattr(importlib.import_module(f"{package}.{module}"), attribute)
    except (ImportError, AttributeError):
        return _MISSING


@functools.cache
def optional(library: ModuleType, name: str) -> Any:
    """What a dotted name stands for, or None."""
    found = lookup(library, name)
    return None if found is _MISSING else found


def find(library: ModuleType, name: str) -> Any:
    """What a dotted name stands for. Raises MissingName."""
    found = optional(library, name)
    if found is None:
        raise missing(library, name)
    return found


def module_of(library: ModuleType, name: str) -> ModuleType:
    """The module that holds a dotted name of Keras's. Raises MissingName."""
    find(library, name)
    return importlib.import_module(f"{library.__name__}.src.{name.rpartition('.')[0]}")


def require(library: ModuleType, owner: object, *names: str) -> None:
    """Raises MissingName unless one of the library's objects or classes has these attributes."""
    for name in names:
        if lookup(owner, name) is _MISSING:
            raise missing(library, name)


Function = TypeVar("Function", bound=Callable[..., Any])


def unconverted(function: Function) -> Function:
    """Rewriting the function, and all that it calls, would only cost time."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function
