"""Matrix products in full float32 precision, on devices that would round the operands."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from tfa_optreg.ops import bits, libraries
from tfa_optreg.ops.libraries import JAX, TENSORFLOW, TORCH, Array


def tensordot(x: Array, y: Array, x_axes: Sequence[int], y_axes: Sequence[int]) -> Array:
    """The product of `x` and `y`, summed over `x_axes` and `y_axes`.

    It has full precision also where a GPU or TPU would round its operands.
    """
    library = libraries.library_of(x)
    axes = [list(x_axes), list(y_axes)]
    if library.__name__ == JAX:
        return library.tensordot(x, y, axes, precision="highest")
    if not rounds_operands(x):
        return library.tensordot(x, y, axes)
    # The leading bits survive the rounding, and the remainders are multiplied apart from them.
    x_leading = _leading_bits(x)
    y_leading = _leading_bits(y)
    leading = library.tensordot(x_leading, y_leading, axes)
    from_y_remainder = library.tensordot(x_leading, y - y_leading, axes)
    from_x_remainder = library.tensordot(x - x_leading, y, axes)
    return leading + (from_y_remainder + from_x_remainder)


def _leading_bits(x: Array) -> Array:
    """A bfloat16 near `x`, as float32.

    A mask makes it, because XLA on a GPU removes a cast to bfloat16 and back.
    """
    # The mask cuts towards zero, so about half of what it may cut is added first.
    enlarged = x * (1 + 0.7 * 2**-8)
    return bits.to_float(bits.of_float(enlarged) & -(2**16))


def rounds_operands(x: Array) -> bool:
    """Whether TensorFlow or PyTorch may multiply this array in TensorFloat-32 or bfloat16."""
    library = libraries.library_of(x)
    if libraries.dtype(x) != "float32":
        return False
    if library.__name__ == TORCH:
        return bool(x.is_cuda) and _torch_allows_tf32(library)
    return library.__name__ == TENSORFLOW and _tensorflow_rounds(library)


def is_exact_on_cpu(x: Array) -> bool:
    """Whether products of this array are sure to be taken on a CPU, in float32 or float64.

    A traced array has no device yet, so TensorFlow and JAX must have no other.
    """
    library = libraries.library_of(x)
    if libraries.dtype(x) not in ("float32", "float64"):
        return False
    if library.__name__ == TORCH:
        return bool(x.is_cpu) and not _torch_rounds_on_cpu(library)
    if library.__name__ == JAX:
        return bool(import_module("jax").default_backend() == "cpu")
    if library.__name__ == TENSORFLOW:
        return all(device.device_type == "CPU" for device in library.config.list_logical_devices())
    return True


def _torch_rounds_on_cpu(torch: ModuleType) -> bool:
    settings = getattr(torch.backends.mkldnn, "matmul", None)
    if settings is not None:  # As on a GPU, the older setting may then raise.
        return settings.fp32_precision in ("bf16", "tf32")
    return bool(torch.get_float32_matmul_precision() == "medium")


def _torch_allows_tf32(torch: ModuleType) -> bool:
    settings = torch.backends.cuda.matmul
    # Reading the older setting raises once a program has used the newer one.
    if hasattr(settings, "fp32_precision"):
        return bool(settings.fp32_precision == "tf32")
    return bool(settings.allow_tf32)


def _tensorflow_rounds(tf: ModuleType) -> bool:
    device_types = {device.device_type for device in tf.config.list_logical_devices()}
    if "TPU" in device_types:
        return True
    return "GPU" in device_types and tf.config.experimental.tensor_float_32_execution_enabled()
