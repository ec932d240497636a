"""An optimizer for the range test, in which nothing but the test changes the rate."""

from tfa_optreg import hosts
from tfa_optreg.hosts import copies, holders, serialization
from tfa_optreg.hosts.internals import blueprint_of, is_ours
from tfa_optreg.interfaces.host import Host
from tfa_optreg.protocols import Config, Optimizer, Varying
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.settings.overrides import MULTIPLIER
from tfa_optreg.settings.saved_selectors import REFERENCE_RATE
from tfa_optreg.settings.settings import RATE
from tfa_optreg.steppers import schedules


def with_peak_rates(optimizer: Optimizer) -> Optimizer:
    """A new optimizer like this one, with each schedule of a rate replaced by its peak.

    So groups keep their proportions.
    """
    return copies.remade(optimizer, _without_schedules)


def batches_in_a_step(optimizer: Optimizer) -> int:
    """The longest cycle of accumulation in an optimizer, or in any inside it."""
    everywhere = [optimizer, *holders.optimizers_in(optimizer)]
    for outer in holders.ours(everywhere):
        everywhere += holders.inner_optimizers(outer)
    return max(getattr(each, "gradient_accumulation_steps", None) or 1 for each in everywhere)


def _without_schedules(optimizer: Optimizer, arguments: Config) -> Config:
    host = hosts.of_class(type(optimizer))
    assert host is not None
    changed = dict(arguments)
    if RATE in arguments:
        changed[RATE] = _peak(host, arguments[RATE])
    if arguments.get("lr_multipliers"):
        pairs = arguments["lr_multipliers"]
        changed["lr_multipliers"] = [[selector, _peak(host, factor)] for selector, factor in pairs]
    if arguments.get("overrides"):
        pairs = arguments["overrides"]
        changed["overrides"] = [[each, _overridden(optimizer, host, own)] for each, own in pairs]
    if not arguments.get(REFERENCE_RATE):  # Overridden rates must follow the test's.
        changed.pop(REFERENCE_RATE, None)
    for name in (*_own_schedule_arguments(optimizer), "decay"):
        if name in arguments:
            changed[name] = 0
    return changed


def _overridden(optimizer: Optimizer, host: Host, arguments: Config) -> Config:
    changed = dict(arguments)
    for name in arguments.keys() & {RATE, MULTIPLIER}:
        changed[name] = _peak(host, arguments[name])
    for name in arguments.keys() & set(_own_schedule_arguments(optimizer)):
        changed[name] = 0
    return changed


def _own_schedule_arguments(optimizer: Optimizer) -> tuple[str, ...]:
    if is_ours(optimizer):
        return traits_of(blueprint_of(optimizer).rule).rate_schedule_arguments
    return ("warmup_steps",)  # That of Keras's ScheduleFreeAdamW.


def _peak(host: Host, rate: Varying) -> float:
    """The highest value of a number, a variable, a callable, a schedule or a schedule's config."""
    return schedules.peak(host.runtime, serialization.decode(host, RATE, rate))
