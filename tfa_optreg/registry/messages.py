"""What to say about a name that is not known."""

import difflib
from collections.abc import Collection, Iterable

from tfa_optreg.step import options


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A space and a sentence that names the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""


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
