"""A table of what an optimizer does with each variable."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from tfa_optreg import ops
from tfa_optreg.protocols import Variable, Varying, is_function
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node
from tfa_optreg.steppers.outer import OuterStepper

_HEADINGS = ("Variable", "Shape", "Rule", "Multiplier", "Decay", "State")


def table(root: Stepper) -> str:
    key = root.runtime.key
    bytes_by_owner = _state_bytes(root)
    trained = {key(record.variable) for record in root.state.trained()}
    rows: list[Sequence[str]] = [_HEADINGS]
    for record in root.state.records():
        variable = record.variable
        treatment = _treatment(root, variable) if key(variable) in trained else ["frozen", "", ""]
        size = _in_units(bytes_by_owner.get(key(variable), 0))
        rows.append([record.path, str(ops.shape(variable)), *treatment, size])
    heading, *lines = _aligned(rows)
    bar = "-" * len(heading)

    weights = sum(math.prod(ops.shape(variable)) for variable in root.state.variables())
    state_bytes = sum(bytes_by_owner.values())
    total = (
        f"{len(lines)} variables, {weights:,} weights. "
        f"State: {_in_units(state_bytes)}, {state_bytes / max(weights, 1):.2f} bytes a weight."
    )
    return "\n".join([f'Optimizer: "{root.name}"', heading, bar, *lines, bar, total])


def _treatment(root: Stepper, variable: Variable) -> list[str]:
    """The columns for the rule, the multiplier and the decay."""
    trainer: Node = root
    while isinstance(trainer, OuterStepper):
        trainer = trainer.inner_of(variable).node
    multiplier = None
    if isinstance(trainer, Stepper):
        multiplier = trainer.state.record_of(variable).treatment.multiplier
    decay = root.weight_decay_of(variable)
    return [
        _rule_name(root, variable),
        _as_text(trainer, 1 if multiplier is None else multiplier),
        _as_text(trainer, 0 if decay is None else decay),
    ]


def _rule_name(node: Node, variable: Variable) -> str:
    if isinstance(node, OuterStepper):
        inner_name = _rule_name(node.inner_of(variable).node, variable)
        return inner_name if len(node.inners) > 1 else f"{node.kind}({inner_name})"
    if not isinstance(node, Stepper):
        return node.kind
    record = node.state.record_of(variable)
    if record.layout.is_float8_scale:
        return "float8 scale"
    uses_adam = getattr(record.treatment.formula.rule, "uses_adam", False)
    return f"{node.kind}'s Adam" if uses_adam else node.kind


def _as_text(node: Node, value: Varying) -> str:
    if is_function(value):
        return type(value).__name__ if hasattr(value, "get_config") else "function"
    number = value if isinstance(value, float | int) else node.runtime.numpy(value)
    return f"{float(number):.4g}"


def _state_bytes(root: Stepper) -> dict[Hashable, int]:
    """By the owner's key, and under None for what has no owner."""
    sizes: dict[Hashable, int] = {}
    for _, listed in root.tree_state():
        key = None if listed.owner is None else root.runtime.key(listed.owner)
        sizes[key] = sizes.get(key, 0) + _bytes_of(listed.variable)
    return sizes


def _bytes_of(variable: Variable) -> int:
    dtype = ops.dtype(variable)
    item_size = 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
    return math.prod(ops.shape(variable)) * item_size


def _in_units(byte_count: int) -> str:
    units = ("B", "KB", "MB", "GB")
    power = min(int(math.log(max(byte_count, 1), 1024)), len(units) - 1)
    return f"{byte_count / 1024**power:.1f} {units[power]}" if power else f"{byte_count} B"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines with the last column flush right, and the others flush left."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        lines.append("  ".join([*padded, last.rjust(widths[-1])]))
    return lines
