"""What to say about an argument that is not known."""

from collections.abc import Collection, Iterable

from tfa_optreg.spelling import suggestion
from tfa_optreg.step import options


def refuse_unknown_arguments(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name in known:
            continue
        if name == "mesh":
            raise TypeError(f"{owner} takes no mesh, because tfa_optreg does not support DTensor.")
        if name in options.FROM_KERAS3:
            hint = " Only the keras3 or keras2 classes do."
        else:
            hint = suggestion(name, known)
        raise TypeError(
            f"{owner} takes no argument {name!r}.{hint} Its arguments are: {', '.join(known)}."
        )
