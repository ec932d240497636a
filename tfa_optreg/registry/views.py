"""The registry in the shape of Estimator's tables."""

from collections.abc import Iterator, Mapping

from tfa_optreg.registry import by_name, create, names
from tfa_optreg.registry.entries import stock_class
from tfa_optreg.registry.stand_ins import stand_in


class ClassNames(Mapping[str, type]):
    """A live, read-only view from name to class.

    Args:
        host: The name of a host, or None for that of `tf.keras`.
    """

    def __init__(self, host: str | None) -> None:
        self._host = host

    def _present_host(self) -> str:
        return self._host or create.tf_keras_host()

    def __getitem__(self, name: str) -> type:
        host = self._present_host()
        entry = names.table.get(name) if isinstance(name, str) else None
        if entry is None or not entry.supports(host):
            raise KeyError(name)
        is_replaced = entry.is_rule and by_name.is_broken(entry, host)
        constructor = entry.own_constructor(host) if is_replaced else entry.constructor(host)
        needs_defaults = bool(entry.defaults) and constructor is not stock_class(entry.name, host)
        if isinstance(constructor, type) and not needs_defaults:
            return constructor
        return stand_in(entry.name, host)

    def __iter__(self) -> Iterator[str]:
        return iter(names.list_optimizers(host=self._present_host()))

    def __len__(self) -> int:
        return len(names.list_optimizers(host=self._present_host()))
