"""All that a recipe may know of a model: no names, and no weight's values."""

import dataclasses
import math
import warnings
from collections.abc import Sequence

from tfa_optreg import hosts, ops, selectors
from tfa_optreg.anatomy import Role
from tfa_optreg.checks import clean
from tfa_optreg.protocols import Model, Value, Variable
from tfa_optreg.selectors import Selectors, VariablePath, matches
from tfa_optreg.settings import doubts
from tfa_optreg.steppers.surroundings import Surroundings
from tfa_optreg.training.anatomies import anatomy_of

# A head with this many outputs predicts words, and was most likely trained with its model.
_OUTPUTS_OF_A_VOCABULARY = 10_000


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One of a model's variables.

    Attributes:
        fan_in: A matrix's number of inputs, or a table's number of rows. It is 1 for a vector.
        fan_out: A matrix's number of outputs, or a table's width.
        depth: Its level, from 0 for the stem. None if no output needs it.
        is_excluded: Whether the user's `exclude_layers` keeps it from Muon's step.
    """

    variable: Variable
    role: Role
    size: int
    fan_in: int
    fan_out: int
    depth: int | None
    is_in_head: bool
    is_in_batch_norm: bool
    is_trainable: bool
    is_excluded: bool
    is_pretrained: bool = False

    @property
    def is_table(self) -> bool:
        return self.role == "embedding"

    @property
    def is_hidden_matrix(self) -> bool:
        return self.role == "matrix" and not self.is_in_head


def survey(model: Model, pretrained: Value, exclude_layers: Value) -> list[Part]:
    """The arguments are as `tfa.recipe` was given them.

    Frozen variables are among the parts, because they may be thawed later.
    """
    excluded = _chosen(model, clean("exclude_layers", exclude_layers, Selectors))
    host = hosts.of_model(model)
    key = host.runtime.key
    trainable = set(map(key, model.trainable_variables))
    batch_norm = host.library.layers.BatchNormalization
    parts = []
    for index, (variable, record) in enumerate(anatomy_of(model).items()):
        shape = ops.shape(variable)
        inputs, outputs = record.axes[:2] if record.axes else ((), range(len(shape)))
        part = Part(
            variable,
            record.role,
            size=math.prod(shape),
            fan_in=math.prod(shape[axis] for axis in inputs),
            fan_out=math.prod(shape[axis] for axis in outputs),
            depth=record.depth,
            is_in_head=record.is_in_head,
            is_in_batch_norm=any(issubclass(cls, batch_norm) for cls in record.layers),
            is_trainable=key(variable) in trainable,
            is_excluded=excluded[index],
        )
        parts.append(part)
    flags = _pretrained_flags(model, parts, pretrained)
    pairs = zip(parts, flags, strict=True)
    return [dataclasses.replace(part, is_pretrained=flag) for part, flag in pairs]


def _paths(model: Model, chosen_by: Sequence[selectors.Selector]) -> list[VariablePath]:
    surroundings = Surroundings(hosts.of_model(model))
    surroundings.attach(model)
    return surroundings.paths(list(anatomy_of(model)), chosen_by, reads_model=True)


def _chosen(model: Model, chosen_by: Sequence[selectors.Selector]) -> list[bool]:
    """For each of the model's variables, whether one of the selectors chooses it."""
    return [matches(chosen_by, path) for path in _paths(model, chosen_by)]


# Which parts are pretrained


def _pretrained_flags(model: Model, parts: Sequence[Part], given: Value) -> list[bool]:
    if given is None:
        given = _looks_pretrained(parts)
    if isinstance(given, int) or getattr(given, "dtype", None) == "bool":
        is_pretrained = clean("pretrained", given, bool)
        has_new_head = _has_new_head(parts)
        return [is_pretrained and not (part.is_in_head and has_new_head) for part in parts]

    chosen_by = clean("pretrained", given, Selectors)
    paths = _paths(model, chosen_by)
    for message in doubts.unmatched("pretrained", chosen_by, paths, has_all_weights=True):
        # Otherwise the pretrained weights would get rates that destroy them.
        raise ValueError(f"{message} Give True, False, or this model's pretrained layers.")
    return _chosen(model, chosen_by)


def _looks_pretrained(parts: Sequence[Part]) -> bool:
    if any(part.role == "adapter" for part in parts):
        return True
    matrices = [part for part in parts if part.is_hidden_matrix]
    has_frozen_matrices = not all(part.is_trainable for part in matrices)
    if has_frozen_matrices and any(part.is_trainable for part in matrices):
        warnings.warn(
            "Some of the model's matrices are frozen, so the recipe takes all outside the head to "
            "be pretrained. To settle that, give pretrained=True, pretrained=False, or the "
            "pretrained layers, as in pretrained=backbone.",
            stacklevel=5,
        )
    return has_frozen_matrices


def _has_new_head(parts: Sequence[Part]) -> bool:
    """A backbone without a head ends inside its last block, and a language model keeps its own."""
    head = [part for part in parts if part.is_in_head and part.role == "matrix"]
    hidden_depths = {part.depth for part in parts if part.is_hidden_matrix}
    is_inside_a_block = any(part.depth in hidden_depths for part in head)
    predicts_words = any(part.fan_out >= _OUTPUTS_OF_A_VOCABULARY for part in head)
    return not is_inside_a_block and not predicts_words
