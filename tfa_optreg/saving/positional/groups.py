"""A MultiOptimizer's config, which listed the positions of each group's variables."""

from collections.abc import Sequence

from tfa_optreg.backends.base import Backend
from tfa_optreg.parts.selectors import Selection, Selector, VariablePath
from tfa_optreg.protocols import Config, Variable
from tfa_optreg.step.groups import Membership


def has_positions(specs: Sequence[Config]) -> bool:
    return any(spec.get("positions") for spec in specs)


class MembershipByPosition(Membership):
    """The first variables that it meets join their groups by position, if they are as many."""

    def __init__(
        self,
        backend: Backend,
        selectors: list[list[Selector]],
        default: int | None,
        specs: Sequence[Config],
    ) -> None:
        super().__init__(backend, selectors, default)
        group_at: dict[int, int] = {}
        for group, spec in enumerate(specs):
            group_at |= dict.fromkeys(spec.get("positions", ()), group)
        self._saved_groups = [group_at[position] for position in sorted(group_at)]

    def admit(self, newcomers: Sequence[Variable], paths: Sequence[VariablePath]) -> None:
        if self.has_members() or len(newcomers) != len(self._saved_groups):
            super().admit(newcomers, paths)
            return
        self.join(newcomers, self._saved_groups)
        for group, selectors in enumerate(self.selectors):  # So that the next config has them.
            members = [variable for variable in newcomers if self.group_of(variable) == group]
            selectors.append(Selection(tuple(members)))
