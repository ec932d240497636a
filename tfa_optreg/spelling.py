"""Names as people type them."""

import difflib
import re
from collections.abc import Iterable


def fold(name: str) -> str:
    """The form in which names are compared."""
    return re.sub(r"[_-]", "", name.strip().lower())


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A space and a sentence that names the nearest choice, or nothing if none is near."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    return f" Did you mean {by_lower_case[nearest[0]]!r}?" if nearest else ""
