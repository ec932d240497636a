"""What TensorFlow's devices can do. This module is the backend's `Devices`."""

import concurrent.futures
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from tfa_optreg.hosts import private, problems

_Result = TypeVar("_Result")


def xla_works(device: str) -> bool:
    device_type = tf.DeviceSpec.from_string(device).device_type
    if device_type is None:  # A v1 graph places such a variable itself, on a GPU if there is one.
        device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return problem(device_type) is None


@functools.cache
def problem(device_type: str) -> str | None:
    """Why steps are not compiled for this type of device, or None. A failed trial warns."""
    if any(device.device_type == device_type for device in _pluggable_devices()):
        return "it is a pluggable device"
    try:
        _trial(device_type)
    except (tf.errors.OpError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1][:300]
        message = f"XLA does not work on this {device_type}, so steps are not compiled: {reason}"
        warnings.warn(message, stacklevel=2)
        return reason
    return None


def _pluggable_devices() -> list[tf.config.PhysicalDevice]:
    """Those of tensorflow-metal, DirectML and the like, which call themselves GPUs."""
    context = private.optional(tf, "python.eager.context.context")
    found = [] if context is None else list(getattr(context(), "_pluggable_devices", None) or ())
    has_native_gpus = tf.test.is_built_with_cuda() or tf.test.is_built_with_rocm()
    if not has_native_gpus:
        found += tf.config.list_physical_devices("GPU")
    return found


def _trial(device_type: str) -> None:
    """Compiles and runs a small function, and raises what that raises."""
    local_types = [device.device_type for device in tf.config.list_physical_devices()]
    if device_type not in local_types:  # Only a remote worker has one, so it cannot be tried here.
        return

    def roots_and_powers(x: tf.Tensor) -> tf.Tensor:
        return tf.sqrt(x) ** x  # On a GPU these need libdevice, which is often missing.

    def compute() -> None:
        with tf.device(f"{device_type}:0"):
            compiled = tf.function(roots_and_powers, jit_compile=True, autograph=False)
            compiled(tf.ones(4)).numpy()

    eagerly(compute)


def eagerly(work: Callable[[], _Result]) -> _Result:
    """Does the work in another thread, which is outside the caller's trace, graph and strategy."""

    def in_eager_mode() -> _Result:
        with private.find(tf, "python.eager.context.eager_mode")():
            return work()

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(in_eager_mode).result()


def may_need_determinism() -> bool:
    """Whether the program has asked for it, or may have. XLA does not promise it."""
    try:
        return bool(private.find(tf, "python.framework.config.is_op_determinism_enabled")())
    except problems.MissingName as missing:
        warnings.warn(f"Steps are not compiled. {missing}", stacklevel=2)
        return True
