"""Which group of a MultiOptimizer each variable is in."""

from collections.abc import Hashable, Sequence

from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Variable
from tfa_optreg.selectors import Selector, VariablePath, matches


class Membership:
    """A variable joins a group when it is first met, and stays in it.

    Attributes:
        selectors: Those of each group.
        default: The group for the variables that are in no other, if there is one.
    """

    def __init__(
        self, runtime: Runtime, selectors: list[list[Selector]], default: int | None
    ) -> None:
        self.selectors = selectors
        self.default = default
        self._runtime = runtime
        self._group_by_key: dict[Hashable, int] = {}

    def newcomers(self, variables: Sequence[Variable]) -> list[Variable]:
        """Those that are in no group yet."""
        return [each for each in variables if self._runtime.key(each) not in self._group_by_key]

    def admit(self, newcomers: Sequence[Variable], paths: Sequence[VariablePath]) -> None:
        """Puts each variable into its group. Raises, and admits none, if any has no single one."""
        self.join(newcomers, [self._only_group(path) for path in paths])

    def has_members(self) -> bool:
        return bool(self._group_by_key)

    def join(self, variables: Sequence[Variable], groups: Sequence[int]) -> None:
        self._group_by_key.update(zip(map(self._runtime.key, variables), groups, strict=True))

    def group_of(self, member: Variable) -> int:
        return self._group_by_key[self._runtime.key(member)]

    def groups_for(self, variable: Variable, path: VariablePath) -> list[int]:
        """A member's group, or else all whose selectors choose the variable."""
        return self._matching(path) if self.newcomers([variable]) else [self.group_of(variable)]

    def _matching(self, path: VariablePath) -> list[int]:
        return [group for group, own in enumerate(self.selectors) if matches(own, path)]

    def _only_group(self, path: VariablePath) -> int:
        groups = self._matching(path)
        if len(groups) == 1:
            return groups[0]
        if groups:
            problem = f"is in groups {groups}"
        elif self.default is None:
            problem = "is in no group; add its layer to one, freeze it, or pass a default"
        else:
            return self.default
        raise ValueError(
            f"MultiOptimizer needs each variable in exactly one group, but {path} {problem}."
        )
