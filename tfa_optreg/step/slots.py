"""The state that the step itself keeps, and no rule sees. The names are in the saved format."""

from tfa_optreg.rules.base import Slot
from tfa_optreg.step.options import Options

# For each variable
OWN_COUNT = "own_steps"  # How many steps the variable has taken.
RANDOM_STREAM = "random_stream"  # Sets its random numbers apart from those of other variables.
EMA = "ema_average"
ACCUMULATED = "accumulated_gradient"
ACCUMULATED_ROWS = "accumulated_rows"  # 1 for each row, or the whole, that has had a gradient.

# For the whole optimizer
ACCUMULATED_STEPS = "accumulated_steps"
SKIPPED_STEPS = "skipped_steps"
SKIPS_IN_A_ROW = "skips_in_a_row"

# A variable's tallies. They are kept beside its rule's slots, but never passed to the rule.
TALLIES = (OWN_COUNT, RANDOM_STREAM)


def option_slots(options: Options, shape: tuple[int, ...]) -> list[Slot]:
    """The slots that the options add to a variable of this shape."""
    slots = []
    if options.use_ema:
        slots.append(Slot(EMA, initial="weight"))
    if options.accumulates:
        flags_shape = shape[:1] if options.lazy_update else ()
        slots += [Slot(ACCUMULATED), Slot(ACCUMULATED_ROWS, flags_shape)]
    return slots


def option_counters(options: Options, in_v1_graph: bool) -> list[str]:
    """The counters that the options add to the whole optimizer."""
    counters = []
    if options.accumulates:
        counters.append(ACCUMULATED_STEPS)
    if options.skip_nonfinite:
        counters.append(SKIPPED_STEPS)
        # A v1 Saver refuses a graph with a variable that it did not save, so none is spare.
        if options.max_consecutive_skips or not in_v1_graph:
            counters.append(SKIPS_IN_A_ROW)
    return counters
