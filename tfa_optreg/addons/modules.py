"""Addons' module paths, served from tables, and the stand-in for the package itself."""

import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

OURS, THEIRS = "tfa_optreg", "tensorflow_addons"

SUBMODULES = {
    "optimizers.adabelief": "AdaBelief",
    "optimizers.average_wrapper": "AveragedOptimizerWrapper",
    "optimizers.cocob": "COCOB",
    "optimizers.conditional_gradient": "ConditionalGradient",
    "optimizers.constants": "",
    "optimizers.cyclical_learning_rate": "CyclicalLearningRate ExponentialCyclicalLearningRate "
    "Triangular2CyclicalLearningRate TriangularCyclicalLearningRate",
    "optimizers.discriminative_layer_training": "MultiOptimizer",
    "optimizers.lamb": "LAMB",
    "optimizers.lazy_adam": "LazyAdam",
    "optimizers.lookahead": "Lookahead",
    "optimizers.moving_average": "MovingAverage AveragedOptimizerWrapper",
    "optimizers.novograd": "NovoGrad",
    "optimizers.proximal_adagrad": "ProximalAdagrad",
    "optimizers.rectified_adam": "RectifiedAdam",
    "optimizers.stochastic_weight_averaging": "SWA AveragedOptimizerWrapper",
    "optimizers.weight_decay_optimizers": "AdamW DecoupledWeightDecayExtension SGDW extend_with_decoupled_weight_decay",
    "optimizers.yogi": "Yogi",
    "callbacks.average_model_checkpoint": "AverageModelCheckpoint",
}

# The parts of Addons that are not optimizers, and what to use for their best-known names.
NOT_PORTED = (
    "activations",
    "image",
    "layers",
    "losses",
    "metrics",
    "rnn",
    "seq2seq",
    "text",
    "utils",
)
REPLACEMENTS = {
    "activations.gelu": "keras.activations.gelu(x, approximate=True)",
    "activations.mish": "keras.activations.mish",
    "callbacks.TQDMProgressBar": "tqdm.keras.TqdmCallback",
    "image.rotate": "keras.layers.RandomRotation, or keras.ops.image.affine_transform for a given angle",
    "layers.GroupNormalization": "keras.layers.GroupNormalization",
    "layers.InstanceNormalization": "keras.layers.GroupNormalization(groups=-1)",
    "layers.MultiHeadAttention": "keras.layers.MultiHeadAttention",
    "layers.SpectralNormalization": "keras.layers.SpectralNormalization",
    "losses.SigmoidFocalCrossEntropy": "keras.losses.BinaryFocalCrossentropy(apply_class_balancing=True)",
    "losses.sigmoid_focal_crossentropy": "keras.losses.binary_focal_crossentropy(apply_class_balancing=True)",
    "metrics.F1Score": "keras.metrics.F1Score",
    "metrics.FBetaScore": "keras.metrics.FBetaScore",
    "metrics.RSquare": "keras.metrics.R2Score",
}


def refusal(part: str, name: str) -> Exception:
    """An ImportError where there is advice, because `from ... import` would drop an AttributeError's message."""
    message = f"tfa_optreg has Addons' optimizers, but not {part}.{name}."
    if replacement := REPLACEMENTS.get(f"{part}.{name}"):
        return ImportError(f"{message} Use {replacement}.")
    return AttributeError(f"{message} The manual's page on migrating lists replacements.")


def submodule(package: str, path: str) -> types.ModuleType | None:
    """The module at one of Addons' paths, or None if Addons had none there."""
    return (
        importlib.import_module(f"{package}.{path}") if path in (*SUBMODULES, *NOT_PORTED) else None
    )


def _lookup(package: str, path: str) -> tuple[Callable[[str], Any], list[str]] | None:
    """A served module's `__getattr__` and `__all__`."""
    part, _, rest = path.partition(".")

    def ported(name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return submodule(package, f"{path}.{name}") or getattr(
            importlib.import_module(f"{OURS}.{source}"), name
        )

    def refused(name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else refusal(part, name)

    source = path if path in ("optimizers.utils", "optimizers", "callbacks") else part
    if path in SUBMODULES:
        return ported, SUBMODULES[path].split()
    if part in NOT_PORTED:
        return refused, []
    if package == THEIRS and source == path and part in ("optimizers", "callbacks"):
        return ported, [] if rest else list(importlib.import_module(f"{OURS}.{part}").__all__)
    return None


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(
        self, fullname: str, path: Any = None, target: Any = None
    ) -> importlib.machinery.ModuleSpec | None:
        package, _, rest = fullname.partition(".")
        is_served = package == self.package and (
            _lookup(package, rest) is not None or fullname == THEIRS
        )
        return (
            importlib.machinery.ModuleSpec(fullname, self, is_package=True) if is_served else None
        )

    def exec_module(self, module: types.ModuleType) -> None:
        found = _lookup(self.package, module.__name__.partition(".")[2])
        if found is not None:
            return vars(module).update(__getattr__=found[0], __all__=found[1])

        def part(name: str) -> Any:
            if name not in ("optimizers", "callbacks", *NOT_PORTED):
                raise AttributeError(f"tfa_optreg stands in for {THEIRS}, and has no {name!r}.")
            return importlib.import_module(f"{THEIRS}.{name}")

        # Our classes are registered already.
        vars(module).update(
            __getattr__=part, __version__="0.23.0", register_all=lambda *_, **__: None
        )


def serve() -> None:
    sys.meta_path.append(_Finder(OURS))


def stand_in_for_addons() -> bool:
    """Makes `import tensorflow_addons` give our optimizers and callbacks, for code that you cannot change.

    Returns False, and does nothing, if the real Addons is installed.
    """
    if not any(getattr(finder, "package", None) == THEIRS for finder in sys.meta_path):
        if sys.modules.get(THEIRS) is not None or importlib.util.find_spec(THEIRS) is not None:
            return False
        sys.meta_path.append(_Finder(THEIRS))
    return True
