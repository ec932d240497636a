"""A table of what an optimizer does with each variable."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core.node import Node
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.step.tasks import Item
from tfa_optreg.step.values import is_function

_HEADINGS = ("Variable", "Shape", "Rule", "Multiplier", "Decay", "State")


def _bytes(variable: Any) -> int:
    dtype = ops.dtype(variable)
    return math.prod(ops.shape(variable)) * (2 if dtype == "bfloat16" else np.dtype(dtype).itemsize)


def _size(count: float) -> str:
    unit = min(int(math.log(max(count, 1), 1024)), 3)
    return f"{count / 1024**unit:.1f} {('B', 'KB', 'MB', 'GB')[unit]}" if unit else f"{count:.0f} B"


def _number(node: Node, value: Any) -> str:
    if is_function(value):
        return type(value).__name__ if hasattr(value, "get_config") else "function"
    return f"{float(value if isinstance(value, float | int) else node.runtime.numpy(value)):.4g}"


def _treatment(node: Node, variable: Any) -> tuple[str, str, str]:
    """The rule, the multiplier and the decay."""
    if node.inners:
        assert isinstance(node, Stepper)
        inner = next(inner for inner, share in node.shares([variable]) if share)
        rule, *rest = _treatment(inner.node, variable)
        return (rule if len(node.inners) > 1 else f"{node.kind}({rule})", *rest)  # type: ignore[return-value]
    if not isinstance(node, Stepper):
        return node.kind, "1", _number(node, node.decay_of(variable) or 0)
    item: Item = node.state.items[node.runtime.key(variable)]
    uses_adam = getattr(item.recipe.rule, "uses_adam", False)
    decay = (
        node.arguments.present("adam_weight_decay" if uses_adam else "weight_decay")
        if item.recipe.decays
        else 0
    )
    rule = "float8 scale" if item.is_scale else f"{node.kind}'s Adam" if uses_adam else node.kind
    return rule, _number(node, 1 if item.factor is None else item.factor), _number(node, decay or 0)


def table(root: Stepper) -> str:
    sizes = dict.fromkeys([None, *root.state.items], 0)
    for _, entry in root.all_entries():
        key = None if entry.owner is None else root.runtime.key(entry.owner)
        sizes[key if key in sizes else None] += _bytes(entry.variable)
    trained = {root.runtime.key(item.variable) for item in root.trained()}
    rows: list[Sequence[str]] = [_HEADINGS]
    for key, item in root.state.items.items():
        treatment = _treatment(root, item.variable) if key in trained else ("frozen", "", "")
        rows.append((item.path, str(ops.shape(item.variable)), *treatment, _size(sizes[key])))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    heading, *lines = (
        "  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows
    )
    weights = sum(math.prod(ops.shape(item.variable)) for item in root.state.items.values())
    state, rule = sum(sizes.values()), "-" * len(heading)
    each = state / max(weights, 1)
    total = f"{len(lines)} variables, {weights:,} weights. State: {_size(state)}, {each:.2f} bytes a weight."
    return "\n".join([f'Optimizer: "{root.name}"', heading, rule, *lines, rule, total])
