"""Each rule's step against the least time that its passes over memory could take."""

from pathlib import Path

from benchmarks import steps
from benchmarks.workloads import LARGE, medians, report
from tfa_optreg import rules
from tfa_optreg.hosts.facade import stepper_of
from tfa_optreg.step.param import rule_for

# A pass reads or writes one number for each weight. These rules first need a sum over the variable.
EXTRA_PASSES = {
    "NovoGrad": 1,
    "ConditionalGradient": 1,
    "LARS": 2,
    "LAMB": 3,
    "Prodigy": 4,
    "RowwiseAdagrad": 1,
    "SM3": 2,
    "Adafactor": 4,
}
# Matrix products, not memory, set their time.
BOUND_BY_ARITHMETIC = ("Muon", "NorMuon", "Shampoo", "SOAP")


def passes(optimizer, name):
    """How many times a step passes over memory of the weight's size.

    The gradient is read; the weight and each slot are read and written, but a starting point is
    only read.
    """
    shape = (2, 2)
    rule = rule_for(stepper_of(optimizer).settings.rule, "w", shape)
    slots = [slot for slot in rule.slots() if slot.shape_for(shape) == shape]
    return 3 + sum(1 if slot.name == "start" else 2 for slot in slots) + EXTRA_PASSES.get(name, 0)


def floors():
    floor, results = steps.floor(LARGE), {}
    names = [rule.__name__ for rule in rules.BUILT_IN]
    for name in (name for name in names if name not in ("LazyAdam", *BOUND_BY_ARITHMETIC)):
        optimizer = steps.ours(name)
        time, three_passes = medians(
            {name: steps.dense(optimizer, LARGE), "floor": floor}, rounds=3, repeats=2
        ).values()
        count = passes(optimizer, name)
        report(
            f"large: {name} / its floor of {count} passes",
            time,
            three_passes * count / 3,
            None if name in EXTRA_PASSES else 1.4,
        )
        results[name] = (time / three_passes, count / 3)
    chart(results, Path(__file__).parents[1] / "docs/performance.png")


def chart(results, path):
    import matplotlib.pyplot as plt

    names = sorted(results, key=results.get, reverse=True)
    figure, axes = plt.subplots(figsize=(7, 8), layout="constrained")
    axes.barh(names, [results[name][0] for name in names], color="#8fb3d9", label="measured step")
    axes.scatter(
        [results[name][1] for name in names],
        names,
        marker="|",
        s=160,
        color="black",
        label="memory floor",
    )
    axes.set(xlabel="time, in units of w += g", title="One step on 19 million weights")
    axes.legend()
    figure.savefig(path, dpi=90)
