"""The docstring of a class that we make. It describes each argument, which is written only once."""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping

# The arguments that mean the same in most of our rules. A rule's own docstring may say otherwise.
COMMON_ARGUMENTS = {
    "learning_rate": "The size of a step: a number, a schedule, a callable or a variable.",
    "beta_1": "The share of the gradients' running mean that each step keeps.",
    "beta_2": "The share of the squared gradients' running mean that each step keeps.",
    "epsilon": "A small number that keeps a division from being by zero.",
    "amsgrad": "Whether to divide by the highest second moment so far.",
    "momentum": "The share of the momentum that each step keeps.",
    "nesterov": "Whether the momentum looks one step ahead.",
    "name": "Begins the names of its variables and ops.",
    "gradient_aggregator": "Sums the gradients over replicas, as in Keras's legacy classes.",
    "gradient_transformers": "Functions that change the summed gradients, as there.",
}

# The heading, and the indented lines under it.
_SECTION = re.compile(r"^Args:\n((?:(?: +.*)?(?:\n|$))*)", re.MULTILINE)

# The start of an entry at the section's own indentation: "name: " or "name (type): ".
_ENTRY = re.compile(r"^(\w+)(?: \(.*?\))?:", re.MULTILINE)


def prose_of(cls: type) -> str:
    """A class's own docstring, without its arguments."""
    return _SECTION.sub("", _docstring_of(cls)).strip()


def arguments_of(cls: type) -> dict[str, str]:
    """What the `Args:` sections of a class and of its bases say, by the arguments' names."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        for section in _SECTION.findall(_docstring_of(base)):
            _, *names_and_texts = _ENTRY.split(textwrap.dedent(section))
            for name, text in zip(names_and_texts[::2], names_and_texts[1::2], strict=True):
                found[name] = " ".join(text.split())
    return found


def _docstring_of(cls: type) -> str:
    docstring = inspect.cleandoc(vars(cls).get("__doc__") or "")
    is_made_up_by_dataclass = docstring.startswith(f"{cls.__name__}(")
    return "" if is_made_up_by_dataclass else docstring


def compose(prose: str, parameters: Iterable[str], descriptions: Mapping[str, str]) -> str:
    """The prose, and an `Args:` section for those of the parameters that have a description."""
    lines = [_entry(name, descriptions[name]) for name in parameters if name in descriptions]
    return "\n".join([prose, "", "Args:", *lines]).lstrip()


@functools.cache  # Most entries are in every class, and importing the package makes 40 classes.
def _entry(name: str, text: str) -> str:
    return textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
