"""Which group of a MultiOptimizer each variable is in."""

from collections.abc import Hashable, Iterator, Sequence

from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.protocols import Variable
from tfa_optreg.selectors import AnyOf, Selection, Selector, VariablePath, flattened, matches
from tfa_optreg.settings.doubts import Choice, Doubt


class Membership:
    """A variable joins a group when it is first met, and stays in it.

    Attributes:
        selectors: Those of each group.
        default: The group for the variables that are in no other, if there is one.
        saved_members: The paths that a config lists for each group.
    """

    def __init__(
        self, runtime: Runtime, selectors: list[list[Selector]], default: int | None
    ) -> None:
        self.selectors = selectors
        self.default = default
        self.saved_members: Sequence[Sequence[str]] = ()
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

    def choices(self, knows_model: bool) -> list[Choice]:
        """Without a default, a missed variable raises when it comes, so a group may wait for it."""
        found = []
        for group, selectors in enumerate(self.selectors):
            has_layers = any(isinstance(each, Selection) for each in flattened(selectors))
            may_wait = self.default is None and (has_layers or not knows_model)
            if group != self.default:
                found.append(Choice(f"group {group}", AnyOf(tuple(selectors)), None, may_wait))
        return found

    def misplaced(self, paths: Sequence[VariablePath]) -> Iterator[Doubt]:
        """Members of the default group that another chooses, now that the model is known."""
        for path in paths:
            group = self._group_by_key.get(self._runtime.key(path.variable), -1)
            groups = self._matching(path) if group == self.default else []
            if groups and groups != [self.default]:
                yield Doubt(
                    f"This MultiOptimizer was built before it knew its model, so {path} is in the "
                    f"default group and not in group {groups[0]}. Make a new one, and compile the "
                    "model with it before you build it.",
                    refuses=AnyOf(tuple(self.selectors[groups[0]])),
                )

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
