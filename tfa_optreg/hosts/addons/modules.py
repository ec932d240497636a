"""Addons' module paths, served from tables, and the stand-in for the package itself."""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

OURS = "tfa_optreg"
THEIRS = "tensorflow_addons"

PORTED = ("optimizers", "callbacks")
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

# The modules inside the ported parts, and the names that each had.
SUBMODULES = {
    "optimizers.adabelief": ["AdaBelief"],
    "optimizers.average_wrapper": ["AveragedOptimizerWrapper"],
    "optimizers.cocob": ["COCOB"],
    "optimizers.conditional_gradient": ["ConditionalGradient"],
    "optimizers.constants": [],
    "optimizers.cyclical_learning_rate": [
        "CyclicalLearningRate",
        "ExponentialCyclicalLearningRate",
        "Triangular2CyclicalLearningRate",
        "TriangularCyclicalLearningRate",
    ],
    "optimizers.discriminative_layer_training": ["MultiOptimizer"],
    "optimizers.lamb": ["LAMB"],
    "optimizers.lazy_adam": ["LazyAdam"],
    "optimizers.lookahead": ["Lookahead"],
    "optimizers.moving_average": ["MovingAverage", "AveragedOptimizerWrapper"],
    "optimizers.novograd": ["NovoGrad"],
    "optimizers.proximal_adagrad": ["ProximalAdagrad"],
    "optimizers.rectified_adam": ["RectifiedAdam"],
    "optimizers.stochastic_weight_averaging": ["SWA", "AveragedOptimizerWrapper"],
    "optimizers.weight_decay_optimizers": [
        "AdamW",
        "DecoupledWeightDecayExtension",
        "SGDW",
        "extend_with_decoupled_weight_decay",
    ],
    "optimizers.yogi": ["Yogi"],
    "callbacks.average_model_checkpoint": ["AverageModelCheckpoint"],
}

# What to use for the best-known names that are not ported.
REPLACEMENTS = {
    "activations.gelu": "keras.activations.gelu(x, approximate=True)",
    "activations.mish": "keras.activations.mish",
    "callbacks.TQDMProgressBar": "tqdm.keras.TqdmCallback",
    "image.rotate": (
        "keras.layers.RandomRotation, or keras.ops.image.affine_transform for a given angle"
    ),
    "layers.GroupNormalization": "keras.layers.GroupNormalization",
    "layers.InstanceNormalization": "keras.layers.GroupNormalization(groups=-1)",
    "layers.MultiHeadAttention": "keras.layers.MultiHeadAttention",
    "layers.SpectralNormalization": "keras.layers.SpectralNormalization",
    "losses.SigmoidFocalCrossEntropy": (
        "keras.losses.BinaryFocalCrossentropy(apply_class_balancing=True)"
    ),
    "losses.sigmoid_focal_crossentropy": (
        "keras.losses.binary_focal_crossentropy(apply_class_balancing=True)"
    ),
    "metrics.F1Score": "keras.metrics.F1Score",
    "metrics.FBetaScore": "keras.metrics.FBetaScore",
    "metrics.RSquare": "keras.metrics.R2Score",
}


def refusal(part: str, name: str) -> Exception:
    """An ImportError where there is advice, since `from ... import` hides an AttributeError's."""
    message = f"tfa_optreg has Addons' optimizers, but not {part}.{name}."
    replacement = REPLACEMENTS.get(f"{part}.{name}")
    if replacement:
        return ImportError(f"{message} Use {replacement}.")
    return AttributeError(f"{message} The manual's page on migrating lists replacements.")


def submodule(package: str, path: str) -> ModuleType | None:
    """The module at one of Addons' paths, or None if Addons had none there."""
    if path in SUBMODULES or path in NOT_PORTED:
        return importlib.import_module(f"{package}.{path}")
    return None


def serve() -> None:
    """Makes Addons' paths importable under our own package."""
    sys.meta_path.append(_Finder(OURS))


def stand_in_for_addons() -> bool:
    """Makes `import tensorflow_addons` give our optimizers and callbacks, for others' code.

    Returns:
        False if the real Addons is installed. It then does nothing.
    """
    if any(getattr(finder, "package", None) == THEIRS for finder in sys.meta_path):
        return True
    if sys.modules.get(THEIRS) is not None or importlib.util.find_spec(THEIRS) is not None:
        return False
    sys.meta_path.append(_Finder(THEIRS))
    return True


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Serves the modules of one package that have no file."""

    def __init__(self, package: str) -> None:
        self.package = package

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner_path = fullname.partition(".")
        if package != self.package or _contents(package, inner_path) is None:
            return None
        return ModuleSpec(fullname, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        inner_path = module.__name__.partition(".")[2]
        vars(module).update(_contents(self.package, inner_path) or {})


def _contents(package: str, path: str) -> dict[str, Any] | None:
    """The globals of the module at a path inside the package, or None if it is not served."""
    part = path.partition(".")[0]
    if path in SUBMODULES:
        return _ported(package, path, source=part, names=SUBMODULES[path])
    if part in NOT_PORTED:
        return {"__getattr__": functools.partial(_refuse, part), "__all__": []}
    if package != THEIRS:
        return None  # Our package has the rest as files.
    if path in PORTED:
        names = importlib.import_module(f"{OURS}.{path}").__all__
        return _ported(package, path, source=path, names=names)
    if path == "optimizers.utils":
        return _ported(package, path, source=path, names=[])
    if not path:
        return {
            "__getattr__": _part_of_addons,
            "__version__": "0.23.0",
            "register_all": _do_nothing,
        }
    return None


def _ported(package: str, path: str, source: str, names: list[str]) -> dict[str, Any]:
    """The globals of a module whose names are those of our module `source`."""

    def look_up(name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        module = submodule(package, f"{path}.{name}")
        return module or getattr(importlib.import_module(f"{OURS}.{source}"), name)

    return {"__getattr__": look_up, "__all__": list(names)}


def _refuse(part: str, name: str) -> None:
    raise AttributeError(name) if name.startswith("_") else refusal(part, name)


def _part_of_addons(name: str) -> ModuleType:
    if name not in PORTED + NOT_PORTED:
        raise AttributeError(f"tfa_optreg stands in for {THEIRS}, and has no {name!r}.")
    return importlib.import_module(f"{THEIRS}.{name}")


def _do_nothing(*_: Any, **__: Any) -> None:
    """Addons' `register_all`. Our classes are registered already."""
