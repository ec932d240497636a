"""An optimizer for the range test, in which nothing but the test changes the rate."""

from typing import Any

import numpy as np

from tfa_optreg import hosts
from tfa_optreg.hosts import facade, holders, serialization
from tfa_optreg.hosts.facade import Facade
from tfa_optreg.hosts.host import Host
from tfa_optreg.step import values

# Close enough together to find the top of a warm-up of any length.
_PROBED_STEPS = np.unique(np.geomspace(1, 1e6, 240).astype(int)) - 1


def with_peak_rates(optimizer: Any) -> Any:
    """A new optimizer like this one, with each schedule of a rate at its peak. So groups keep their proportions."""
    return facade.remade(optimizer, _without_schedules)


def batches_in_a_step(optimizer: Any) -> int:
    """The longest cycle of accumulation in an optimizer, or in any inside it."""
    held = [optimizer, *holders.optimizers_in(optimizer)]
    for outer in holders.ours(held):
        held += [inner.optimizer for node in outer._parts.stepper.tree() for inner in node.inners]
    return max(getattr(each, "gradient_accumulation_steps", None) or 1 for each in held)


def _without_schedules(optimizer: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    host = hosts.of_class(type(optimizer))
    changes: dict[str, Any] = {}
    assert host is not None
    if "learning_rate" in arguments:
        changes["learning_rate"] = _peak(host, arguments["learning_rate"])
    if arguments.get("lr_multipliers"):
        changes["lr_multipliers"] = [
            [chosen, _peak(host, factor)] for chosen, factor in arguments["lr_multipliers"]
        ]
    own = (
        optimizer._rule_class._rate_schedule_arguments
        if isinstance(optimizer, Facade)
        else ("warmup_steps",)
    )
    changes |= {name: 0 for name in (*own, "decay") if name in arguments}
    return arguments | changes


def _peak(host: Host, rate: Any) -> float:
    """The highest value of a number, a variable, a callable, a schedule or a schedule's config."""
    rate = serialization.decode_all(host, {"rate": rate}, None)["rate"]
    engine = host.runtime.engine()
    is_schedule = values.is_function(rate) and values.takes_step(rate)
    steps = [engine.read(int(step), "int32") for step in (_PROBED_STEPS if is_schedule else [0])]
    found = []
    for step in steps:
        try:
            found.append(float(host.runtime.numpy(values.current(rate, step, engine, "float32"))))
        except Exception:
            if not found:
                raise
            break  # A schedule that looks its values up in a list ends where the planned run does.
    return float(np.nanmax(found))
