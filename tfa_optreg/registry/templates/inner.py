"""An inner optimizer, from what a user has given for it."""

from tfa_optreg import hosts
from tfa_optreg.hosts.internals import Ours, host_of, is_ours, stepper_of
from tfa_optreg.hosts.keras_host import ApiOptimizer, KerasHost
from tfa_optreg.hosts.stock import StockNode
from tfa_optreg.registry import by_name
from tfa_optreg.steppers.node import Inner


def inner_from(given: ApiOptimizer | str, outer: Ours, gets_overrides: bool) -> Inner:
    """Raises unless it is an optimizer, or the name of one, that `outer` can hold."""
    outer_host = host_of(outer).name
    outer_class = type(outer).__name__
    optimizer: ApiOptimizer = given
    if isinstance(given, str):
        optimizer = by_name.make(given, outer_host, gets_overrides=gets_overrides)
    host = hosts.of_class(type(optimizer))
    if not isinstance(host, KerasHost):
        raise _wrong_optimizer(optimizer, outer_host, remedy="")
    if host.library is not hosts.keras(outer_host).library:
        remedy = f" Use tfa_optreg.optimizers.{host.name}.{outer_class}."
        raise _wrong_optimizer(optimizer, outer_host, remedy)
    if hasattr(optimizer, "inner_optimizer"):
        raise TypeError(f"Put the LossScaleOptimizer around the {outer_class}, not inside it.")
    node = stepper_of(optimizer) if is_ours(optimizer) else StockNode(optimizer, host)
    return Inner(optimizer, node)


def _wrong_optimizer(given: object, host: str, remedy: str) -> TypeError:
    return TypeError(f"optimizer must be a name or a {host} optimizer.{remedy} Received: {given!r}")
