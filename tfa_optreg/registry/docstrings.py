"""The docstring of a class that we make. It describes each argument, which is written only once."""

import inspect
import re
import textwrap
from collections.abc import Iterable, Mapping

# The arguments that mean the same in most rules. A rule's own docstring may say otherwise.
COMMON_ARGUMENTS = {
    "learning_rate": "The size of a step: a number, a schedule, a callable or a variable.",
    "beta_1": "The share of the gradients' running mean that each step keeps.",
    "beta_2": "The same share for the running mean of their squares.",
    "epsilon": "A small number that keeps a division from being by zero.",
    "amsgrad": "Whether to divide by the highest second moment so far.",
    "momentum": "The share of the momentum that each step keeps.",
    "nesterov": "Whether the momentum looks one step ahead.",
    "name": "Begins the names of its variables and ops.",
    "gradient_aggregator": "Sums the gradients over replicas, as in Keras's legacy classes.",
    "gradient_transformers": "Functions that change the summed gradients, as there.",
}

_HEADING = "Args:\n"


def prose_of(cls: type) -> str:
    """A class's own docstring, without its arguments."""
    return inspect.cleandoc(cls.__doc__ or "").partition(_HEADING)[0].strip()


def arguments_of(cls: type) -> dict[str, str]:
    """What the `Args:` sections of a class and of its bases say, by the arguments' names."""
    found: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        section = inspect.cleandoc(vars(base).get("__doc__") or "").partition(_HEADING)[2]
        entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", section, re.MULTILINE)
        found |= {name: " ".join(text.split()) for name, text in entries}
    return found


def compose(prose: str, parameters: Iterable[str], descriptions: Mapping[str, str]) -> str:
    """The prose, and an `Args:` section for those of the parameters that have a description."""
    lines = []
    for name in parameters:
        if name in descriptions:
            entry = f"{name}: {descriptions[name]}"
            lines += textwrap.wrap(entry, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return f"{prose}\n\n{_HEADING}" + "\n".join(lines)
