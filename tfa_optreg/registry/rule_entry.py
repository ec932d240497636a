"""The entry for a rule, whose classes are made when they are first asked for."""

from tfa_optreg.hosts.internals import Ours
from tfa_optreg.registry import docstrings
from tfa_optreg.registry.classes import optimizer_class
from tfa_optreg.registry.entries import Entry


class RuleEntry(Entry):
    is_rule = True

    def own_constructor(self, host: str) -> type[Ours]:
        return optimizer_class(self.registered, host)

    def description(self) -> str:
        return docstrings.prose_of(self.registered)
