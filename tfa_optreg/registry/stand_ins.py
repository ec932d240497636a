"""Classes that stand for names in other libraries' tables, which hold only classes."""

import functools
import re
from typing import Any

from tfa_optreg import hosts, rules
from tfa_optreg.hosts.keras_host import ApiOptimizer
from tfa_optreg.hosts.serialization import StandIn
from tfa_optreg.protocols import Value, Varying
from tfa_optreg.registry import by_name, names
from tfa_optreg.registry.create import create_optimizer
from tfa_optreg.registry.entries import stock_class


@functools.cache
def stand_in(name: str, host: str) -> type:
    """A class that, when it is called, makes whatever the name stands for by then."""

    def __new__(_: type, learning_rate: Varying = None, **arguments: Value) -> ApiOptimizer:
        asking = host
        if hosts.in_v1_graph() and "legacy" in hosts.load(host).also_accepts:
            asking = "legacy"  # As Keras 2's own "adam" gives there.
        rate = learning_rate if by_name.takes_rate(name, asking) else None
        return create_optimizer(name, rate, host=asking, **arguments)

    def __init__(self: object, learning_rate: Varying = None, **arguments: Value) -> None:
        """Estimator reads this signature."""

    members: dict[str, Any] = {"__new__": __new__, "__init__": __init__}
    return type(name, (StandIn,), members)


def for_plain_names(host: str) -> dict[str, type]:
    """A class for every spelling of every name. The host's own classes stand for themselves."""
    found: dict[str, type] = {}
    for entry in names.table.values():
        for name in names.names_of(entry):
            cls = stock_class(name, host) or stand_in(name, host)
            found |= dict.fromkeys(_spellings(name), cls)
    return found


def for_prefixed_names(host: str) -> dict[str, type]:
    plain = [entry.name for entry in names.table.values()]
    plain += [rule.__name__ for rule in rules.BUILT_IN]
    return {names.PREFIX + name: stand_in(names.PREFIX + name, host) for name in plain}


def _spellings(name: str) -> set[str]:
    """Keras matches names exactly, so these are the ways in which people write one."""
    word_boundary = r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])"
    snake_case = re.sub(word_boundary, "_", name).lower()
    camel_case = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))
    spellings = {name, camel_case, snake_case}
    for form in (name, camel_case):
        spellings |= {form.lower(), form.upper(), form.capitalize()}
    return spellings
