"""The text of `optimizer.summary()`: a header, a table of the variables, and useless selectors."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from tfa_optreg import ops
from tfa_optreg.parts.anatomy import role_in_words
from tfa_optreg.parts.selectors import VariablePath
from tfa_optreg.protocols import Value, Variable, is_function
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step import requests, stepper
from tfa_optreg.step.arguments import decayed_rate
from tfa_optreg.step.node import Node
from tfa_optreg.step.options import FIRST_SKIP, SKIPPED_STEPS
from tfa_optreg.step.param import bytes_of
from tfa_optreg.step.settings import RATE, overridden_at
from tfa_optreg.step.stepper import Stepper
from tfa_optreg.step.wrappers import OuterStepper
from tfa_optreg.text import aligned

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend


def text(root: Stepper, expand: bool) -> str:
    lines = _header(root) + _table(root, expand)
    lines += [doubt.message for doubt in requests.doubts_about(root)]
    return "\n".join(lines)


# The header: the rate, the schedule, clipping, frozen weights and compiling


def _header(root: Stepper) -> list[str]:
    trainers = [node for node in root.tree() if not node.inners]
    found = [f'Optimizer: "{root.name}"']
    for planner in filter(None, (each.planner for each in root.steppers())):
        found += planner.findings()
    for trainer in trainers:
        whose = f" of {trainer.kind}" if len(trainers) > 1 else ""
        found.append(f"Learning rate{whose}: {_rate(trainer)}")
        found.append(f"Schedule{whose}: {_schedule(trainer)}")
    found += [f"Clipping: {_clipping(root)}", f"Frozen: {_frozen(root)}"]
    found += _skips(root)
    compiling = _compiling(root)
    return found if compiling is None else [*found, f"Compiling: {compiling}"]


def _compiling(root: Stepper) -> str | None:
    if getattr(root.surroundings.model(), "jit_compile", False):
        return "with the whole model, which has jit_compile=True"
    wish = stepper.joint_jit_compile(root)
    return root.backend.compiling_in_words(root.state.variables(), wish)


def _rate(node: Node) -> str:
    given = node.given_rate()
    if given is None:
        return "none"
    in_words = _of_value(_next_rate(node), node.backend)
    if is_function(given) or node.rate_decay():
        return f"{in_words} after {int(node.backend.numpy(node.iterations))} steps"
    return in_words


def _next_rate(node: Node) -> float:
    backend = node.backend
    count = backend.read(node.iterations)
    rate = backend.read(node.next_rate(), "float32")
    return float(node.backend.numpy(decayed_rate(rate, node.rate_decay(), count)))


def _schedule(node: Node) -> str:
    given = node.given_rate()
    parts = [_of_schedule(given, node.backend)] if is_function(given) else []
    if node.rate_schedule_arguments():
        parts.append(_of_arguments(node.rate_schedule_arguments(), node.backend))
    return ", ".join(parts) or ("as above" if _is_auto(node) else "none")


def _is_auto(node: Node) -> bool:
    return isinstance(node, Stepper) and node.planner is not None


def _clipping(root: Stepper) -> str:
    parts = []
    for node in root.tree():
        limits = {name: limit for name, limit in node.clipping_limits().items() if limit}
        if limits:
            whose = "" if node is root else f" in {node.kind}"
            parts.append(_of_arguments(limits, node.backend) + whose)
        if _is_auto(node):
            parts.append("each variable's gradient to a norm of 1, times any weights in fit")
    return "; ".join(parts) or "none"


def _skips(root: Stepper) -> list[str]:
    found = []
    for each in stepper.rule_steppers(root):
        if each.settings.options.skips:
            skipped, first = each.count_of(SKIPPED_STEPS), each.count_of(FIRST_SKIP)
            which = f", of which the first was batch {first:,} of the run" if first else ""
            whose = "" if each is root else f" by {each.kind}"
            found.append(f"Bad batches skipped{whose}: {skipped:,}{which}")
    return found


def _frozen(root: Stepper) -> str:
    """As Keras counts them, so batch norm's statistics are among them."""
    key = root.backend.key
    trained = {key(param.variable) for param in root.state.trained()}
    others = [each for each in root.known_variables() if key(each) not in trained]
    return f"{_weights_in(others):,} weights in {len(others)} variables" if others else "0 weights"


def _weights_in(variables: list[Variable]) -> int:
    return sum(math.prod(ops.shape(variable)) for variable in variables)


# The table, with one row for the variables that are treated alike


# A row lists its paths if they are no longer than this together.
_LONGEST_LIST = 60

# These columns are left out when they are empty.
_IF_ANY = ("Overrides", "Transforms")


class _Cells(NamedTuple):
    """What a variable is and how it is treated, in words."""

    role: str
    rule: str
    multiplier: str = ""
    decay: str = ""
    overrides: str = ""
    transforms: str = ""


def _table(root: Stepper, expand: bool) -> list[str]:
    key = root.backend.key
    bytes_by_owner = _state_bytes(root)
    rows = [["Variable", "Role", "Shape", "Rule", "Multiplier", "Decay", *_IF_ANY, "State"]]
    for (role, *cells), paths in _groups(root, expand):
        size = sum(bytes_by_owner.get(key(path.variable), 0) for path in paths)
        rows.append([_names(paths), role, _shapes(paths), *cells, _of_bytes(size)])
    for column in reversed([rows[0].index(heading) for heading in _IF_ANY]):
        if not any(row[column] for row in rows[1:]):
            rows = [row[:column] + row[column + 1 :] for row in rows]
    heading, *body = aligned(rows)
    bar = "-" * len(heading)

    variables = root.state.variables()
    weights = _weights_in(variables)
    state_bytes = sum(bytes_by_owner.values())
    total = (
        f"{len(variables)} variables, {weights:,} weights. State: {_of_bytes(state_bytes)}, "
        f"{state_bytes / max(weights, 1):.2f} bytes a weight."
    )
    return [heading, bar, *body, bar, total, *_on_each_device(root)]


def _on_each_device(root: Stepper) -> list[str]:
    backend = root.backend
    devices = max(map(backend.device_count, root.state.variables()))
    if devices == 1:
        return []
    state = [listed.variable for _, listed in root.tree_state()]
    size = sum(bytes_of(backend.shape_on_device(each), ops.dtype(each)) for each in state)
    is_divided = any(map(root.shards_state_of, root.state.variables()))
    hint = "" if is_divided else " On JAX, shard_state=True divides it."
    return [f"State on each of {devices} devices: {_of_bytes(size)}.{hint}"]


def _groups(root: Stepper, expand: bool) -> list[tuple[_Cells, list[VariablePath]]]:
    """The variables of each row."""
    key = root.backend.key
    trained = {key(param.variable) for param in root.state.trained()}
    paths = root.surroundings.paths(root.state.variables(), selectors=(), reads_model=True)
    described = []
    for path in paths:
        is_trained = key(path.variable) in trained
        described.append(
            (_cells(root, path) if is_trained else _Cells(_role(path), "frozen"), path)
        )
    if expand:
        return [(cells, [path]) for cells, path in described]
    alike: dict[_Cells, list[VariablePath]] = {}
    for cells, path in described:
        alike.setdefault(cells, []).append(path)
    return list(alike.items())


def _names(paths: Sequence[str]) -> str:
    listed = ", ".join(paths)
    if len(paths) == 1 or len(listed) <= _LONGEST_LIST:
        return listed
    return f"{paths[0]} and {len(paths) - 1} more"


def _shapes(paths: Sequence[VariablePath]) -> str:
    shapes = {ops.shape(path.variable) for path in paths}
    return str(shapes.pop()) if len(shapes) == 1 else "(various)"


# One variable


def _cells(root: Stepper, path: VariablePath) -> _Cells:
    variable = path.variable
    line = _line_to_trainer(root, variable)
    trainer = line[-1]
    multiplier = None
    transforms = []
    if isinstance(trainer, Stepper):
        param = trainer.state.param_of(variable)
        multiplier = param.multiplier
        if trainer.planner is not None and isinstance(multiplier, float | None):
            factor = trainer.get("rate_factor") * param.overridden.get("relative_rate", 1.0)
            multiplier = factor * (1.0 if multiplier is None else multiplier)
        transforms = [applied.name for applied in param.formula.transforms]
    decay = root.weight_decay_of(variable)
    overrides = [_overrides(node, variable) for node in line if isinstance(node, Stepper)]
    return _Cells(
        role=_role(path),
        rule=_rule_name(line, variable),
        multiplier=_of_value(1.0 if multiplier is None else multiplier, root.backend),
        decay=_of_value(0.0 if decay is None else decay, root.backend),
        overrides=", ".join(filter(None, overrides)),
        transforms=", ".join(transforms),
    )


def _line_to_trainer(root: Stepper, variable: Variable) -> list[Node]:
    """The optimizers through which the variable's gradient passes."""
    line: list[Node] = [root]
    while isinstance(node := line[-1], OuterStepper):
        line.append(node.inner_of(variable).node)
    return line


def _role(path: VariablePath) -> str:
    return role_in_words(path.anatomy, path.knows_model)


def _rule_name(line: Sequence[Node], variable: Variable) -> str:
    node, *inner = line
    if inner:
        inner_name = _rule_name(inner, variable)
        return inner_name if len(node.inners) > 1 else f"{node.kind}({inner_name})"
    if not isinstance(node, Stepper):
        return node.kind
    param = node.state.param_of(variable)
    if param.is_float8_scale:
        return "float8 scale"
    rule = param.formula.rule
    part = traits_of(rule).part_in_use(rule)
    name = node.kind if part is None else f"{node.kind}'s {part}"
    return f"{name}, period {param.formula.period}" if param.formula.takes_turns else name


def _overrides(stepper: Stepper, variable: Variable) -> str:
    """The decay has its own column. A rate is shown as it is now, in proportion."""
    param = stepper.state.param_of(variable)
    shown = {name: value for name, value in param.overridden.items() if name != "weight_decay"}
    if stepper.planner is not None:  # Its own choices are in the other columns.
        users = overridden_at(cast(VariablePath, param.path), stepper.settings.options.overrides)
        shown = {name: value for name, value in shown.items() if name in users}
    reference = stepper.settings.reference_rate
    if reference and isinstance(shown.get(RATE), float):
        shown[RATE] *= _next_rate(stepper) / reference
    return _of_arguments(shown, stepper.backend)


# Sizes


def _state_bytes(root: Stepper) -> dict[Hashable, int]:
    """By the owner's key, and under None for what has no owner."""
    sizes: dict[Hashable, int] = {}
    for _, listed in root.tree_state():
        key = None if listed.owner is None else root.backend.key(listed.owner)
        size = bytes_of(ops.shape(listed.variable), ops.dtype(listed.variable))
        sizes[key] = sizes.get(key, 0) + size
    return sizes


# Values in words


def _of_value(value: Value, backend: Backend) -> str:
    if is_function(value):
        return type(value).__name__ if hasattr(value, "get_config") else "function"
    if hasattr(value, "dtype") and not isinstance(value, float):
        value = float(backend.numpy(value))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _of_arguments(arguments: Mapping[str, Value], backend: Backend) -> str:
    return ", ".join(f"{name}={_of_value(value, backend)}" for name, value in arguments.items())


def _of_schedule(schedule: Value, backend: Backend) -> str:
    """With its arguments, if it tells them."""
    try:
        config = schedule.get_config()
    except (AttributeError, NotImplementedError):
        return _of_value(schedule, backend)
    return _of_config(type(schedule).__name__, config, backend)


def _of_config(class_name: str, config: Mapping[str, Value], backend: Backend) -> str:
    shown = {}
    for name, value in config.items():
        if isinstance(value, Mapping) and isinstance(value.get("config"), Mapping):
            shown[name] = _of_config(value["class_name"], value["config"], backend)
        elif name != "name" and value is not None:
            shown[name] = value
    return f"{class_name}({_of_arguments(shown, backend)})"


def _of_bytes(count: int) -> str:
    units = ("B", "KB", "MB", "GB")
    power = min(int(math.log(max(count, 1), 1024)), len(units) - 1)
    return f"{count / 1024**power:.1f} {units[power]}" if power else f"{count} B"
