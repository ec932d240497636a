"""`anatomy_of`: what each of a model's variables is, for users to look at."""

from collections.abc import Iterator, Mapping

from tfa_optreg import hosts
from tfa_optreg.anatomy import Anatomy, role_in_words
from tfa_optreg.paths import path_of
from tfa_optreg.protocols import Model, Variable, is_variable
from tfa_optreg.tables import aligned


class ModelAnatomy(Mapping[Variable, Anatomy]):
    """A mapping from each of a model's weights to its `Anatomy`. It prints as a table.

    Args:
        model: A built model of either Keras.
    """

    def __init__(self, model: Model) -> None:
        host = hosts.of_model(model)
        self._model = model  # The records refer to it only weakly.
        self._key = host.runtime.key  # Variables themselves cannot be the keys of a dict.
        self._records = host.anatomy_of(model)
        if not self._records:
            raise ValueError("The model has no weights yet. Build it, or call it on some data.")
        self._variables = list(filter(is_variable, host.weights_of(model)))

    def __getitem__(self, variable: Variable) -> Anatomy:
        return self._records[self._key(variable)]

    def __iter__(self) -> Iterator[Variable]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        rows = [("Variable", "Shape", "Role", "Axes", "Depth")]
        for variable, record in self.items():
            role = role_in_words(record)
            depth = "" if record.depth is None else str(record.depth)
            shape = str(tuple(variable.shape))
            rows.append((path_of(variable), shape, role, _axes_in_words(record), depth))
        return "\n".join(aligned(rows))


def anatomy_of(model: Model) -> ModelAnatomy:
    """What each of a model's weights is: `tfa.anatomy_of(model)[layer.kernel].role`.

    Print it for a table of the roles, axes and depths.

    Args:
        model: A built model of either Keras.
    """
    return ModelAnatomy(model)


def _axes_in_words(record: Anatomy) -> str:
    axes = record.axes
    if axes is None:
        return ""
    words = f"{list(axes.inputs)} -> {list(axes.outputs)}"
    if axes.batch:
        words += f", for each of {list(axes.batch)}"
    return words if axes.groups == 1 else f"{words}, in {axes.groups} groups"
