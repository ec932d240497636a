"""Finds the class that a config names: by its exact name as Keras would, or by a folded one."""

from collections.abc import Mapping
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts.keras_host import KerasHost, classes_in
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.registry import names
from tfa_optreg.registry.configs.forms import Named
from tfa_optreg.spelling import fold, suggestion

_HOW_TO_REGISTER = (
    "Register your own with keras.utils.register_keras_serializable, or pass it in custom_objects."
)


def registered_optimizer(named: Named, host: KerasHost) -> Any:
    """The class that Keras has under exactly this name, unless that is a stock one. Or None."""
    bases = tuple(each.base for each in hosts.imported_keras() if each.library is host.library)
    is_stock_name = named.name in host.stock_classes()
    for name in (named.registered_name, None if is_stock_name else named.name):
        cls = host.library.utils.get_registered_object(str(name))
        if isinstance(cls, type) and issubclass(cls, (*bases, StandIn)):
            return cls
    return None


def outside_registry(name: str, host: KerasHost) -> list[Any]:
    """The wrappers, groups and other classes of this name that Keras knows. Its own comes first."""
    found = [_by_folded_name(name, _registered(host, host.base))]
    if not fold(name).startswith(fold(names.PREFIX)):
        found.insert(0, _by_folded_name(name, _stock_optimizers(host)))
    return [cls for cls in found if cls is not None]


def unknown_optimizer(name: str, host: KerasHost) -> ValueError:
    in_registry = names.list_optimizers(host=host.name)
    every_name = [*_stock_optimizers(host), *_registered(host, host.base), *in_registry]
    known = sorted({fold(each): each for each in every_name}.values(), key=fold)
    return ValueError(
        f"Unsupported optimizer name: {name}.{suggestion(name, known)} It is no known optimizer. "
        f"{_HOW_TO_REGISTER} Supported names are: {', '.join(known)}"
    )


def _stock_optimizers(host: KerasHost) -> dict[str, type]:
    loss_scaler = host.library.mixed_precision.LossScaleOptimizer
    return host.stock_classes() | {"LossScaleOptimizer": loss_scaler}


def schedule(named: Named, host: KerasHost) -> Any:
    """Keras's own, ours, or a user's."""
    namespace = host.library.optimizers.schedules
    base = namespace.LearningRateSchedule
    stock = classes_in(namespace, base)
    registered_object = host.library.utils.get_registered_object
    candidates = [
        registered_object(str(named.registered_name)),
        stock.get(named.name),
        registered_object(named.name),
    ]
    classes = _registered(host, base) | stock
    if not _is_another_packages(named):
        candidates.append(_by_folded_name(named.name, classes))
    for cls in candidates:
        if isinstance(cls, type) and issubclass(cls, base):
            return cls
    raise ValueError(
        f"{named.registered_name or named.name!r} is no known schedule."
        f"{suggestion(named.name, classes)} {_HOW_TO_REGISTER} These are known: "
        f"{', '.join(sorted(classes))}"
    )


def refuse_if_not_registered(named: Named) -> None:
    """A saved class of a user's must not be taken for another that has the same plain name."""
    if _is_another_packages(named):
        raise ValueError(
            f"The config names the class {named.registered_name or named.name!r}, which is no "
            f"known optimizer. {_HOW_TO_REGISTER}"
        )


def _is_another_packages(named: Named) -> bool:
    """Whether Keras has saved it with a module that is neither its own nor ours."""
    package = (named.module or "keras").partition(".")[0]
    return package not in ("keras", "tf_keras", "tensorflow", "tfa_optreg")


def _registered(host: KerasHost, base: type) -> dict[str, type]:
    """By their names without a package. Ours come last, and so win."""
    found = host.library.utils.get_custom_objects().items()
    ours_last = sorted(found, key=lambda pair: pair[0].startswith("tfa_optreg"))
    classes = {
        name: cls for name, cls in ours_last if isinstance(cls, type) and issubclass(cls, base)
    }
    return {name.rpartition(">")[2]: cls for name, cls in classes.items()}


def _by_folded_name(name: str, classes: Mapping[str, type]) -> type | None:
    wanted = fold(name).removeprefix(fold(names.PREFIX))
    return {fold(known): cls for known, cls in classes.items()}.get(wanted)
