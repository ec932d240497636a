"""How soon each optimizer reaches the loss that a tuned Keras AdamW ends on.

python examples/compare.py [NAME ...] [--tasks transformer convolutional recommender] [--seeds 3] [--out comparison]

Without names, each task has its own candidates. Writes table.md and losses.png.
"""

import argparse
import math
from pathlib import Path

import keras
import matplotlib.pyplot as plt
import numpy as np
import tasks

import tfa_optreg as tfa

ours = tfa.optimizers
BASELINE = "Keras AdamW"
DECAY = 0.01
LENGTHS = (1, 0.75, 0.6, 0.5, 0.4, 0.3, 0.2)

# How to make each candidate from a schedule, and the rate that its search starts at.
RECIPES = {
    BASELINE: (lambda rate: keras.optimizers.AdamW(rate, DECAY), 0.01),
    "Adam": (lambda rate: ours.Adam(rate, weight_decay=DECAY), 0.01),
    "Muon": (
        lambda rate: ours.Muon(rate, weight_decay=DECAY, consistent_rms=0.2, exclude_layers="head"),
        0.01,
    ),
    "SOAP": (lambda rate: ours.SOAP(rate, weight_decay=DECAY, max_precondition_dim=256), 0.01),
    "LazyAdam": (lambda rate: ours.LazyAdam(rate, weight_decay=DECAY), 0.01),
    "RowwiseAdagrad": (lambda rate: ours.RowwiseAdagrad(rate, 1e-6), 0.03),
}
CANDIDATES = {
    "transformer": ["Muon"],
    "convolutional": ["Adam", "Muon", "SOAP"],
    "recommender": ["LazyAdam", "RowwiseAdagrad"],
}


def recipe(name):
    if name in RECIPES:
        return RECIPES[name]
    rate = tfa.create_optimizer(name).learning_rate
    if not hasattr(rate, "assign"):  # It has none.
        return lambda _: tfa.create_optimizer(name), 0.0
    return lambda schedule: tfa.create_optimizer(name, schedule), 3 * float(rate)


def tuned(runner, start, steps):
    """Tries rates a factor of 2 apart, always beside the best so far. Returns it, and whether it lies at an edge."""
    losses, task = {}, runner.task
    while len(losses) < (task.trials if start else 1):
        best = min(losses, key=losses.get, default=0)
        power = min((p for p in range(-9, 10) if p not in losses), key=lambda p: abs(p - best))
        losses[power] = measure(
            runner, start * 2**power, steps, task.tuning_seeds, task.validation
        )[1].mean()
    best = min(losses, key=losses.get)
    return start * 2**best, bool(start) and best in (min(losses), max(losses))


def measure(runner, rate, steps, seeds, part):
    """The median seconds, and each seed's loss on that part of the data."""
    runs = [(runner.run(rate, steps, seed), runner.loss(part)) for seed in seeds]
    return np.median([seconds for seconds, _ in runs]), np.array([loss for _, loss in runs])


def compare(task, names, seeds):
    """For each candidate: its rate, its seconds of compiling, and (steps, seconds, losses) for ever shorter runs."""
    results, target = {}, None
    for name in [BASELINE, *names]:
        make, start = recipe(name)
        runner = tasks.Runner(task, make)
        rate, is_at_edge = tuned(runner, start, task.steps)
        runs = []
        for steps in (max(20, 20 * round(share * task.steps / 20)) for share in LENGTHS):
            runs.append((steps, *measure(runner, rate, steps, range(1, seeds + 1), task.test)))
            print(
                f"{name} at {rate:.3g}, {steps} steps: {runs[-1][2].mean():.4f} in {runs[-1][1]:.1f} s",
                flush=True,
            )
            target = target or runs[0][2].mean()
            if name == BASELINE or runs[-1][2].mean() > target:
                break
        results[name] = (
            f"{rate:.3g}" + " (at an edge)" * is_at_edge if rate else "none",
            runner.compile_seconds,
            runs,
        )
    return results


def rows(title, results):
    _, baseline, losses = results[BASELINE][2][0]
    for name, (rate, compiling, runs) in results.items():
        reached = [run for run in runs if run[2].mean() <= losses.mean()]
        steps, seconds, _ = reached[-1] if reached else ("not reached", math.nan, None)
        timing = f"{seconds:.1f} | {seconds / baseline:.2f}" if reached else " | "
        loss = f"{runs[0][2].mean():.3f} ± {runs[0][2].std():.3f}"
        yield f"| {title} | {name} | {rate} | {loss} | {steps} | {timing} | {compiling:.1f} |"


def plot(everything, path):
    figure, panels = plt.subplots(
        1, len(everything), figsize=(4 * len(everything), 3.4), layout="constrained", squeeze=False
    )
    names = list(dict.fromkeys(name for results in everything.values() for name in results))
    for panel, (title, results) in zip(panels[0], everything.items(), strict=True):
        for name, (_, _, runs) in results.items():
            points = [(seconds, losses.mean()) for _, seconds, losses in runs]
            panel.plot(*zip(*points, strict=True), "o-", label=name, color=f"C{names.index(name)}")
        panel.axhline(results[BASELINE][2][0][2].mean(), color="gray", linestyle=":")
        panel.set(title=title, xlabel="seconds of a whole run", ylabel="test loss at its end")
        panel.set_xlim(left=0)
        panel.legend()
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--tasks", nargs="+", type=str.lower, choices=tasks.TASKS, default=list(tasks.TASKS)
    )
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--epochs", type=int, help="the length of a full run; the default is a few hundred steps"
    )
    parser.add_argument("--out", type=Path, default="comparison")
    parser.add_argument("--usr_dir", help="a package folder that registers optimizers of your own")
    arguments = parser.parse_args()
    try:
        if arguments.usr_dir:
            tfa.import_usr_dir(arguments.usr_dir)
        list(map(recipe, arguments.names))
    except (OSError, ValueError) as error:
        parser.error(str(error))

    everything = {}
    for title in arguments.tasks:
        task = tasks.TASKS[title]()
        if arguments.epochs:
            task.steps = 20 * math.ceil(
                arguments.epochs * len(task.train[0]) / task.batch_size / 20
            )
        everything[title] = compare(task, arguments.names or CANDIDATES[title], arguments.seeds)
    lines = [
        "| Task | Optimizer | Rate | Loss of a full run | Steps to AdamW's loss | Seconds | Share | Compiling |"
    ]
    lines += [
        "|---" * 8 + "|",
        *(row for title, results in everything.items() for row in rows(title, results)),
    ]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    plot(everything, arguments.out / "losses.png")
    print("", *lines, f"\nWrote table.md and losses.png in {arguments.out}", sep="\n")


if __name__ == "__main__":
    main()
