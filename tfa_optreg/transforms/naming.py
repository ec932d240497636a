"""The names by which configs hold transforms. A class has one as soon as it is defined."""

from collections.abc import Iterator

from tfa_optreg.spelling import fold, suggestion
from tfa_optreg.transforms.base import OnMatrix, Transform


def is_built_in(cls: type[Transform]) -> bool:
    """False for a user's transform, even if it is a subclass of one of ours."""
    return cls.__module__.startswith(f"{__package__}.")


def name_of(cls: type[Transform]) -> str:
    """A user's has its module too, so it is never taken for one of ours, present or future."""
    return cls.__name__ if is_built_in(cls) else f"{cls.__module__}.{cls.__qualname__}"


def class_named(given: str) -> type[Transform]:
    """By its whole name, or else by that of the class alone. Nothing is imported."""
    classes = {name_of(cls): cls for cls in _subclasses(Transform)}  # A redefinition comes later.
    by_folded = {fold(name): cls for name, cls in classes.items()}
    if fold(given) in by_folded:
        return by_folded[fold(given)]

    class_name = fold(given.rpartition(".")[2])
    users = [name for name in classes if "." in name]
    candidates = [name for name in users if fold(classes[name].__name__) == class_name]
    if len(candidates) == 1:
        return classes[candidates[0]]
    if candidates:
        raise ValueError(f"The transform {given!r} could be any of {candidates}. Name one in full.")
    known = sorted({cls.__name__ for cls in classes.values()})
    raise ValueError(
        f"{given!r} is no known transform.{suggestion(given, known)} Define or import your own "
        f"before it is named or loaded. These are known: {', '.join(known)}"
    )


def _subclasses(base: type[Transform]) -> Iterator[type[Transform]]:
    for cls in base.__subclasses__():
        if cls is not OnMatrix:
            yield cls
        yield from _subclasses(cls)
