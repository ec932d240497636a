"""Whether XLA works on a device, found out by trying."""

import concurrent.futures
import functools
import warnings

import tensorflow as tf

from tfa_optreg.hosts import private


def xla_works(device: str) -> bool:
    device_type = tf.DeviceSpec.from_string(device).device_type
    if device_type is None:  # A v1 graph places such a variable itself, on a GPU if there is one.
        device_type = "GPU" if tf.config.get_visible_devices("GPU") else "CPU"
    return problem(device_type) is None


@functools.cache
def problem(device_type: str) -> str | None:
    """Why steps are not compiled for this type of device, or None if they are. A failed trial warns."""
    if any(device.device_type == device_type for device in _pluggable_devices()):
        return "it is a pluggable device"
    try:
        _trial(device_type)
    except (tf.errors.OpError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[-1][:300]
        warnings.warn(
            f"XLA does not work on this {device_type}, so steps are not compiled: {reason}",
            stacklevel=2,
        )
        return reason
    return None


def _pluggable_devices() -> list[tf.config.PhysicalDevice]:
    """Those of tensorflow-metal, DirectML and the like, which call themselves GPUs."""
    context = private.optional(tf, "python.eager.context.context")
    listed = context and getattr(context(), "_pluggable_devices", None)
    has_native_gpus = tf.test.is_built_with_cuda() or tf.test.is_built_with_rocm()
    return list(listed or ()) + ([] if has_native_gpus else tf.config.list_physical_devices("GPU"))


def _trial(device_type: str) -> None:
    # A device that only a remote worker has cannot be tried from here.
    if device_type not in [device.device_type for device in tf.config.list_physical_devices()]:
        return

    def compute() -> None:
        with private.find(tf, "python.eager.context.eager_mode")(), tf.device(f"{device_type}:0"):
            # Roots and powers need libdevice on a GPU.
            tf.function(lambda x: tf.sqrt(x) ** x, jit_compile=True, autograph=False)(
                tf.ones(4)
            ).numpy()

    # Another thread is outside the caller's trace, graph and strategy.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        thread.submit(compute).result()


def may_need_determinism() -> bool:
    """Whether the program has asked for that, which XLA does not promise. If that cannot be told, it may have."""
    try:
        return bool(private.find(tf, "python.framework.config.is_op_determinism_enabled")())
    except private.MissingName as missing:
        warnings.warn(f"Steps are not compiled. {missing}", stacklevel=2)
        return True


def barrier(first: tf.Tensor, second: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The same values. XLA finishes the first before it starts on anything that needs the second."""
    ordered = private.optional(tf, "compiler.tf2xla.python.xla.optimization_barrier")
    return (first, second) if ordered is None else tuple(ordered(first, second))


@functools.cache
def has_fused_kernels() -> bool:
    """A pluggable device need not have TensorFlow's optimizer kernels."""
    return not _pluggable_devices()
