"""How soon tfa.recipe, or any optimizer, reaches the loss that a tuned Keras AdamW ends on.

python examples/compare.py [NAME ...] [--tasks TASK ...] [--seeds 3] [--out comparison]

The default NAME is "recipe", which runs as it is, and "recipe1" is its version 1. Any other is an
optimizer's name, and its rate is tuned first. Writes table.md, losses.png and shares.png.
"""

import argparse
import dataclasses
import functools
import math
from pathlib import Path

import baseline
import report
import runs
from tasks import TASKS

import tfa_optreg as tfa

RECIPE = "recipe"
FIRST_RECIPE = "recipe1"
DEFAULT_TASKS = ["transformer", "table", "recommender"]  # They need only the extra "examples".
SHARES = [0.1, 0.2, 0.3, 0.4, 0.5, 0.7, 1.0, 1.4, 2.0]  # The lengths to try, over a full run's.

# For these names: the rate that the search starts at, and other arguments than the defaults.
USUAL_ARGUMENTS = {
    "Adam": (0.01, {"weight_decay": 0.01}),
    "Muon": (0.01, {"weight_decay": 0.01, "consistent_rms": 0.2, "exclude_layers": "@head"}),
    "SOAP": (0.01, {"weight_decay": 0.01, "max_precondition_dim": 256}),
    "LazyAdam": (0.01, {"weight_decay": 0.01}),
    "RowwiseAdagrad": (0.03, {"initial_accumulator_value": 1e-6}),
}


def is_recipe(name):
    return name.strip().lower() in (RECIPE, FIRST_RECIPE)


def recipe_for(name, task, period, model, steps):
    arguments = {"pretrained": task.is_pretrained} | ({"period": period} if period else {})
    if name.strip().lower() == FIRST_RECIPE:
        return tfa.recipe(model, steps, version=1, **arguments)
    epochs = math.ceil(steps * task.batch_size / len(task.train[1]))
    return tfa.recipe(model, steps, epochs=epochs, **arguments)


def with_rate(name, settings):
    """How to make the named optimizer, with the rate and schedule of those `baseline.Settings`."""
    if name in USUAL_ARGUMENTS:
        _, arguments = USUAL_ARGUMENTS[name]
        make = functools.partial(getattr(tfa.optimizers, name), **arguments)
    else:
        make = functools.partial(tfa.create_optimizer, name)
    return lambda model, steps: make(settings.schedule(steps))


def first_rate(name):
    """Where the search for a rate starts. None if the optimizer has no rate."""
    if name in USUAL_ARGUMENTS:
        rate, _ = USUAL_ARGUMENTS[name]
        return rate
    default = tfa.create_optimizer(name).learning_rate
    return 3 * float(default) if hasattr(default, "assign") else None


def candidate(name, task, adamw_settings, period):
    """How to make the optimizer from a model and a number of steps, and its rate in words."""
    if is_recipe(name):
        return functools.partial(recipe_for, name, task, period), "its own"
    start = first_rate(name)
    if start is None:
        return lambda model, steps: tfa.create_optimizer(name), "none"

    @functools.cache
    def loss_of(settings):
        return runs.tuning_loss(task, with_rate(name, settings))

    rates = [start * 2**power for power in range(-9, 10)]
    best = baseline.descend(adamw_settings._replace(rate=start), "rate", rates, loss_of)
    return with_rate(name, best), f"{best.rate:.3g}"


def measure(task, make_optimizer, share, seeds):
    steps = runs.whole_calls(share * task.steps)
    length = report.Length([runs.run(task, make_optimizer, steps, seed) for seed in seeds])
    print(f"{steps} steps: {length.loss:.4f} in {length.seconds:.1f} s", flush=True)
    return length


def lengths_around(target_loss, measure_share):
    """Runs of several lengths, until one reaches the loss and the next shorter one does not."""
    lengths = {}

    def reaches(share):
        if share not in lengths:
            lengths[share] = measure_share(share)
        return lengths[share].loss <= target_loss

    # Starting from the middle saves runs.
    index = SHARES.index(0.5 if reaches(1.0) else 1.0)
    while reaches(SHARES[index]) and index > 0:
        index -= 1
    while not reaches(SHARES[index]) and index < len(SHARES) - 1:
        index += 1
    return lengths


def compare(title, names, seeds, epochs=None, period=None):
    task = TASKS[title]()
    settings = baseline.tuned(title, task)
    if epochs:
        steps = math.ceil(epochs * len(task.train[0]) / task.batch_size)
        task = dataclasses.replace(task, steps=runs.whole_calls(steps))

    print(f"{title}, {report.BASELINE}")
    adamw_runs = measure(task, settings.adamw, 1.0, seeds)
    results = [report.Result(report.BASELINE, f"{settings.rate:.3g}", {1.0: adamw_runs})]
    for name in names:
        print(f"{title}, {name}")
        make_optimizer, rate = candidate(name, task, settings, period)
        measure_share = functools.partial(measure, task, make_optimizer, seeds=seeds)
        results.append(report.Result(name, rate, lengths_around(adamw_runs.loss, measure_share)))
    return results


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=[RECIPE])
    parser.add_argument("--tasks", nargs="+", type=str.lower, choices=TASKS, default=DEFAULT_TASKS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--epochs", type=int, help="another length of a full run, for which AdamW is not tuned anew"
    )
    parser.add_argument("--period", type=int, help="Muon's period, for the recipe")
    parser.add_argument("--out", type=Path, default="comparison")
    parser.add_argument("--usr_dir", help="a package folder that registers optimizers of your own")
    arguments = parser.parse_args()
    try:
        if arguments.usr_dir:
            tfa.import_usr_dir(arguments.usr_dir)
        if arguments.period is not None and not any(map(is_recipe, arguments.names)):
            raise ValueError("--period is for the recipe, which is not among the names.")
        for name in arguments.names:
            if not is_recipe(name):
                first_rate(name)  # Rejects an unknown name before any training.
    except (OSError, ValueError) as error:
        parser.error(str(error))

    seeds = range(1, arguments.seeds + 1)
    results = {}
    for title in arguments.tasks:
        results[title] = compare(title, arguments.names, seeds, arguments.epochs, arguments.period)
        report.write(results, arguments.out)
    print("", report.table(results), f"The table and the plots are in {arguments.out}", sep="\n")


if __name__ == "__main__":
    main()
