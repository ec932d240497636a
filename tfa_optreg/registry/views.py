"""The registry in the shape of Estimator's tables."""

from collections.abc import Iterator, Mapping

from tfa_optreg.registry import create, names
from tfa_optreg.registry.entries import RuleEntry, stock_class
from tfa_optreg.registry.publish import stand_in


class ClassNames(Mapping[str, type]):
    """A live, read-only view from name to class, for one host or, given None, for tf.keras's."""

    def __init__(self, host: str | None) -> None:
        self._host = host

    def __getitem__(self, name: str) -> type:
        host = self._host or create.keras_host()
        entry = names.table.get(name) if isinstance(name, str) else None
        if entry is None or not entry.supports(host):
            raise KeyError(name)
        target = entry.target(host)
        is_plain = isinstance(target, type) and (
            not entry.defaults
            or isinstance(entry, RuleEntry)
            or target is stock_class(entry.name, host)
        )
        return target if is_plain else stand_in(entry.name, host)  # type: ignore[return-value]

    def __iter__(self) -> Iterator[str]:
        return iter(names.list_optimizers(host=self._host or create.keras_host()))

    def __len__(self) -> int:
        return len(list(iter(self)))
