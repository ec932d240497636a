"""How soon each optimizer reaches the loss that a tuned Keras AdamW ends on.

python examples/compare.py [NAME ...] [--tasks transformer convolutional recommender]
                           [--seeds 3] [--out comparison]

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
        lambda rate: ours.Muon(
            rate, weight_decay=DECAY, consistent_rms=0.2, exclude_layers="@head"
        ),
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
    """Tries rates a factor of 2 apart, always beside the best so far.

    Returns the best, and whether it lies at an edge.
    """
    task = runner.task
    trials = task.trials if start else 1
    losses = {}
    while len(losses) < trials:
        best = min(losses, key=losses.get, default=0)
        untried = [p for p in range(-9, 10) if p not in losses]
        power = min(untried, key=lambda p: abs(p - best))
        rate = start * 2**power
        _, seed_losses = measure(runner, rate, steps, task.tuning_seeds, task.validation)
        losses[power] = seed_losses.mean()
    best = min(losses, key=losses.get)
    is_at_edge = bool(start) and best in (min(losses), max(losses))
    return start * 2**best, is_at_edge


def measure(runner, rate, steps, seeds, part):
    """The median seconds, and each seed's loss on that part of the data."""
    seconds = []
    losses = []
    for seed in seeds:
        seconds.append(runner.run(rate, steps, seed))
        losses.append(runner.loss(part))
    return np.median(seconds), np.array(losses)


def compare(task, names, seeds):
    """Tunes and times each candidate.

    Returns for each: its rate, its seconds of compiling, and (steps, seconds, losses) for ever
    shorter runs.
    """
    results = {}
    target = None
    for name in [BASELINE, *names]:
        make, start = recipe(name)
        runner = tasks.Runner(task, make)
        rate, is_at_edge = tuned(runner, start, task.steps)
        runs = []
        for share in LENGTHS:
            steps = max(20, 20 * round(share * task.steps / 20))
            seconds, losses = measure(runner, rate, steps, range(1, seeds + 1), task.test)
            runs.append((steps, seconds, losses))
            loss = losses.mean()
            print(f"{name} at {rate:.3g}, {steps} steps: {loss:.4f} in {seconds:.1f} s", flush=True)
            target = target or full_run_losses(runs).mean()
            if name == BASELINE or loss > target:
                break
        results[name] = (rate_label(rate, is_at_edge), runner.compile_seconds, runs)
    return results


def full_run_losses(runs):
    _, _, losses = runs[0]
    return losses


def rate_label(rate, is_at_edge):
    if not rate:
        return "none"
    return f"{rate:.3g} (at an edge)" if is_at_edge else f"{rate:.3g}"


def baseline_run(results):
    """The seconds and the mean loss of the baseline's full run."""
    _, _, runs = results[BASELINE]
    _, seconds, losses = runs[0]
    return seconds, losses.mean()


def rows(title, results):
    baseline_seconds, target = baseline_run(results)
    for name, (rate, compiling, runs) in results.items():
        reached = [(steps, seconds) for steps, seconds, losses in runs if losses.mean() <= target]
        if reached:
            steps, seconds = reached[-1]
            timing = f"{seconds:.1f} | {seconds / baseline_seconds:.2f}"
        else:
            steps = "not reached"
            timing = " | "
        losses = full_run_losses(runs)
        loss = f"{losses.mean():.3f} ± {losses.std():.3f}"
        yield f"| {title} | {name} | {rate} | {loss} | {steps} | {timing} | {compiling:.1f} |"


def plot(everything, path):
    figure, panels = plt.subplots(
        1, len(everything), figsize=(4 * len(everything), 3.4), layout="constrained", squeeze=False
    )
    names = list(dict.fromkeys(name for results in everything.values() for name in results))
    for panel, (title, results) in zip(panels[0], everything.items(), strict=True):
        for name, (_, _, runs) in results.items():
            times = [seconds for _, seconds, _ in runs]
            means = [losses.mean() for _, _, losses in runs]
            panel.plot(times, means, "o-", label=name, color=f"C{names.index(name)}")
        _, target = baseline_run(results)
        panel.axhline(target, color="gray", linestyle=":")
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
        for name in arguments.names:
            recipe(name)  # Rejects an unknown name before any training.
    except (OSError, ValueError) as error:
        parser.error(str(error))

    everything = {}
    for title in arguments.tasks:
        task = tasks.TASKS[title]()
        if arguments.epochs:
            steps = arguments.epochs * len(task.train[0]) / task.batch_size
            task.steps = 20 * math.ceil(steps / 20)
        names = arguments.names or CANDIDATES[title]
        everything[title] = compare(task, names, arguments.seeds)
    lines = [
        "| Task | Optimizer | Rate | Loss of a full run | Steps to AdamW's loss "
        "| Seconds | Share | Compiling |",
        "|---" * 8 + "|",
    ]
    for title, results in everything.items():
        lines.extend(rows(title, results))
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "table.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
    plot(everything, arguments.out / "losses.png")
    print("", *lines, f"\nWrote table.md and losses.png in {arguments.out}", sep="\n")


if __name__ == "__main__":
    main()
