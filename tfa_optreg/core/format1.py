"""Format 1, of release beb895b: state by position, with no own counts and nothing that identifies a variable.

All that reads it is here. A list that follows `optimizer.variables` is positional too, and is read the same way,
as is one from `get_weights` whose manifest a program has zeroed or scaled.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core import weight_lists
from tfa_optreg.core.identity import SAMPLES, Name
from tfa_optreg.core.node import Node, Role
from tfa_optreg.core.runtime import path_of
from tfa_optreg.core.saved import Key, Saved, Value, damaged, described, listed_entries
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.rules.arguments import matches
from tfa_optreg.rules.base import Slot
from tfa_optreg.rules.muon import Muon
from tfa_optreg.step import step, storage

# Where a checkpoint holds a wrapper's inner optimizer, under Addons' names.
LOOKAHEAD_EDGE, AVERAGING_EDGE = "lh_base_optimizer", "awg_optimizer"

_UNNAMED = Name("", 0)

Layout = list[tuple[Key, tuple[int, ...]]]


def edges(node: Node) -> list[str]:
    """A checkpoint's name for each inner optimizer."""
    if node.kind == "MultiOptimizer":
        return [f"optimizer_{index}" for index in range(len(node.inners))]
    return [LOOKAHEAD_EDGE if node.kind == "Lookahead" else AVERAGING_EDGE for _ in node.inners]


def group_order(specs: Sequence[Mapping[str, Any]]) -> list[int]:
    """Each variable's group, from a MultiOptimizer's config."""
    positions = {
        position: index
        for index, spec in enumerate(specs)
        for position in spec.get("positions", ())
    }
    return [index for _, index in sorted(positions.items())]


def _slots(node: Stepper, variable: Any) -> tuple[list[Slot], list[Slot]]:
    """A variable's slots as they were then."""
    shape, path = ops.shape(variable), node.state.items[node.runtime.key(variable)].path
    rule = node.settings.rule_for(path, shape)
    if isinstance(
        rule, Muon
    ):  # It took every variable of two or more axes for a matrix, and searched whole paths.
        is_embedding = rule.exclude_embeddings and "embedding" in path.lower()
        rule = rule.knowing(
            uses_adam=len(shape) < 2 or is_embedding or matches(rule.exclude_layers, path)
        )
    return rule.slots(), step.option_slots(node.settings.options, shape)


def _slot_layout(root: Stepper, place: int, node: Node, by_variable: bool = False) -> Layout:
    """One optimizer's slots: each name for all variables in turn, or in the order of their creation."""
    owners = {key: owner for owner, key in enumerate(root.state.items)}
    entries = [entry for entry in node.entries() if entry.role is Role.SLOT]
    layout = [
        (
            Key.of(
                place, e, None if e.owner is None else owners.get(root.runtime.key(e.owner), -1)
            ),
            ops.shape(e.variable),
        )
        for e in entries
        if e.owner is None or not isinstance(node, Stepper)
    ]
    if not isinstance(node, Stepper):
        return layout
    parts = [
        (part, Key(place, "slot", slot.name, owners.get(key, -1)), slot.shape_for(shape))
        for key, item in node.state.items.items()
        for shape in [ops.shape(item.variable)]
        for part, slots in enumerate(_slots(node, item.variable))
        for slot in slots
    ]
    if by_variable:
        ages = {
            None if o is None else owners.get(root.runtime.key(o)): age
            for age, (o, _) in enumerate(node.state.created)
        }
        return sorted(
            [(key, shape) for _, key, shape in parts] + layout, key=lambda pair: ages[pair[0].owner]
        )
    names = list(dict.fromkeys(key.name for _, key, _ in sorted(parts, key=lambda found: found[0])))
    return [
        (key, shape)
        for _, key, shape in sorted(parts, key=lambda found: names.index(found[1].name))
    ] + layout


def _heads(root: Stepper) -> list[Layout]:
    """The counts and rates that a list starts with: as they are here, then with all rates, and with none."""
    own = [
        (Key.of(place, e), ())
        for place, e in root.all_entries()
        if e.role in (Role.COUNT, Role.RATE)
    ]
    counts: Layout = [(key, ()) for key, _ in own if key.family == "count"]
    full: Layout = [
        (k, ()) for key, _ in counts for k in (key, Key(key.place, "argument", "learning_rate"))
    ]
    return [list(own), full, counts]


def _with_owners(root: Stepper, values: dict[Key, Value]) -> Saved:
    variables = [item.variable for item in root.state.items.values()]
    return Saved(
        _without_zero_rates(values),
        names=described(variables),
        located=lambda _: dict(enumerate(variables)),
    )


def _without_zero_rates(values: dict[Key, Value]) -> dict[Key, Value]:
    """A rate that was a callable or a variable was saved as 0. The config has its value."""
    return {
        key: v
        for key, v in values.items()
        if (key.family, key.name) != ("argument", "learning_rate") or v.read()
    }


def from_list(root: Stepper, arrays: Sequence[Value]) -> Saved:
    head = {
        key: array
        for (key, shape), array in zip(_heads(root)[0], arrays, strict=False)
        if array.shape == shape
    }
    if (
        len(arrays) == len(head) == len(_heads(root)[0]) and not arrays[0].read()
    ):  # Saved before the first step.
        return Saved(_without_zero_rates(head))
    if len(arrays) > 2 and arrays[-2].shape == (
        0,
        SAMPLES,
    ):  # No fingerprints, so saved before any step.
        return Saved(_without_zero_rates(head))
    return Saved(
        _without_zero_rates(head), late=functools.partial(_laid_out, arrays), arrays=arrays
    )


def _laid_out(arrays: Sequence[Value], root: Stepper) -> Saved:
    owners, shapes = (
        {key: owner for owner, key in enumerate(root.state.items)},
        [array.shape for array in arrays],
    )
    live = [
        (
            Key.of(place, e, None if e.owner is None else owners.get(root.runtime.key(e.owner))),
            ops.shape(e.variable),
        )
        for place, e in root.all_entries()
        if e.role is not Role.HYPER
    ]
    tail = [
        pair for place, node in enumerate(root.tree()) for pair in _slot_layout(root, place, node)
    ]
    layouts = [head + tail for head in _heads(root)] + [live]
    listed = [(key, ops.shape(entry.variable)) for key, entry in listed_entries(root)]
    if (
        shapes[:-1] == [shape for _, shape in listed] + [(len(owners), SAMPLES)]
        and len(shapes[-1]) == 1
    ):
        return _without_manifest(root, listed, arrays)
    for layout in layouts:
        if shapes == [shape for _, shape in layout]:
            saved = _with_owners(
                root, {key: array for (key, _), array in zip(layout, arrays, strict=True)}
            )
            saved.arrays = arrays
            return saved
    for layout in (layouts[0], live):
        wanted = [shape for _, shape in layout]
        wrong = [
            (shape, right) for shape, right in zip(shapes, wanted, strict=False) if shape != right
        ]
        if len(wrong) == 1 and len(shapes) == len(wanted):
            raise damaged(f"it has shape {wrong[0][0]} where {wrong[0][1]} belongs")
        if (
            not wrong
            and len(shapes) > 2
            and (
                len(shapes) == len(wanted) - 1 or (len(shapes) > len(layouts[0]) and layout is live)
            )
        ):
            raise damaged(f"it has {len(shapes)} arrays, but this {root.kind} has {len(wanted)}")
    return Saved.foreign()


def _without_manifest(root: Stepper, layout: Layout, arrays: Sequence[Value]) -> Saved:
    values = {key: array for (key, _), array in zip(layout, arrays, strict=False)}
    if any(storage.is_packed(key.name) and value.read().any() for key, value in values.items()):
        raise weight_lists.computed_with_packed_slots()
    saved = _with_owners(root, values)
    saved.arrays = arrays
    return saved


class Object(NamedTuple):
    """An object in a `tf.train.Checkpoint`.

    Attributes:
        slots: (name, the owner's number in the checkpoint, value) for each slot that it holds by variable.
    """

    value: Value | None
    children: Callable[[], dict[str, "Object"]]
    slots: list[tuple[str, int, Value]]


def _objects(node: Node, found: Object) -> list[Object | None]:
    """The checkpoint's object for each optimizer of the tree."""
    result: list[Object | None] = [found]
    for inner, edge in zip(node.inners, edges(node), strict=True):
        child = found.children().get(edge)
        result += (
            [None] * len(list(inner.node.tree())) if child is None else _objects(inner.node, child)
        )
    return result


def from_checkpoint(root: Stepper, found: Object, locate: Callable[[int], Any]) -> Saved:
    """`locate` gives the variable with a number in the checkpoint, or None if it does not exist yet."""
    nodes, objects = list(root.tree()), _objects(root, found)
    values: dict[Key, Value] = {}
    owners = sorted({owner for o in objects if o is not None for _, owner, _ in o.slots})
    for place, (node, o) in enumerate(zip(nodes, objects, strict=True)):
        if o is None or (
            isinstance(node, Stepper) and {"_learning_rate", "_index_dict"} & o.children().keys()
        ):
            return Saved.foreign()
        for name, child in o.children().items():
            if child.value is None:
                continue
            if node.has_own_count or "iter" not in name:
                values |= dict.fromkeys(_keys_of_child(place, name), child.value)
            elif (
                name == "iter"
            ):  # Addons' wrappers hold their inner optimizer's count. Ours never used theirs.
                counting = next(
                    index for index in range(place, len(nodes)) if nodes[index].has_own_count
                )
                values[Key(counting, "count", "iterations")] = child.value
        values |= {
            Key(place, "slot", name, owners.index(owner)): value for name, owner, value in o.slots
        }

    def located(_: Stepper) -> dict[int, Any]:
        return {
            place: variable
            for place, variable in enumerate(map(locate, owners))
            if variable is not None
        }

    if any(o is not None and "_variables" in o.children() for o in objects):
        late = functools.partial(_by_creation, objects, values, located)
        return Saved(_without_zero_rates(values), late=late)
    names = [_UNNAMED] * len(owners)
    return Saved(
        values,
        names=names,
        located=located,
        late=functools.partial(_by_slot_name, values, names, located),
    )


def _keys_of_child(place: int, name: str) -> list[Key]:
    if name in ("iter", "iterations", "_iterations"):
        return [Key(place, "count", "iterations")]
    if name in ("_rate_variable", "_learning_rate"):
        return [Key(place, "argument", "learning_rate")]
    return [
        Key(place, "argument", name),
        Key(place, "argument", name.replace("beta_", "beta")),
        Key(place, "slot", name),
    ]


def _by_slot_name(values: dict[Key, Value], names: list[Any], located: Any, root: Stepper) -> Saved:
    """A legacy or v1 checkpoint, or one of Addons'."""
    found, values, names = located(root), dict(values), list(names)
    owners = {root.runtime.key(variable): owner for owner, variable in found.items()}
    for key, item in root.state.items.items():
        # A variable without slots leaves no trace. Those of a shard are children, named by its path.
        if key not in owners and not (
            names and len(item.slots) > 1 and not _has_shard_slots(values, item.variable)
        ):
            owners[key], found[len(names)] = len(names), item.variable
            names.append(_UNNAMED)
    for place, entry in root.all_entries():
        if entry.owner is None or (owner := owners.get(root.runtime.key(entry.owner))) is None:
            continue
        slot = Key.of(place, entry, owner)
        value = values.get(slot) or values.get(
            Key(place, "slot", f"{path_of(entry.owner)}/{entry.name}")
        )
        if value is not None:
            # Addons stores some scalars as a whole variable filled with that number.
            values[slot] = value if ops.shape(entry.variable) else Value.of(np.max(value.read()))
    return Saved(values, names=names, located=lambda _: found)


def _has_shard_slots(values: dict[Key, Value], variable: Any) -> bool:
    return any(key.name.startswith(f"{path_of(variable)}/") for key in values)


def _by_creation(
    objects: list[Any], values: dict[Key, Value], located: Any, root: Stepper
) -> Saved:
    """A keras3 or keras2 checkpoint. Each optimizer has a list of its variables, oldest first."""
    values, owners = dict(values), {key: owner for owner, key in enumerate(root.state.items)}
    by_variable = {
        owner: owners.get(root.runtime.key(variable), -1)
        for owner, variable in located(root).items()
    }
    values = {
        key._replace(owner=by_variable.get(key.owner, key.owner)): value
        for key, value in values.items()
    }
    for place, (node, o) in enumerate(zip(root.tree(), objects, strict=True)):
        if "_variables" not in o.children():  # A legacy optimizer inside.
            continue
        listed = [child.value for child in o.children()["_variables"].children().values()]
        layout = _slot_layout(root, place, node, by_variable=True)
        head = len(listed) - len(layout)
        if head not in (1, 2) or [value.shape for value in listed] != [()] * head + [
            shape for _, shape in layout
        ]:
            return Saved.foreign()
        values |= {key: value for (key, _), value in zip(layout, listed[head:], strict=True)}
    return _with_owners(root, values)
