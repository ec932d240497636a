"""Compares optimizers on the digits. Each tries the same grid of rates, relative to its default.

python examples/compare.py adam novograd tfa_optreg\\>Muon [--seeds 3] [--epochs 15] [--out comparison]

Writes table.md and losses.png. The held-out images also choose the rate, so the scores are a little kind.
"""

import argparse
import time
from pathlib import Path

import digits
import keras
import matplotlib.pyplot as plt
import numpy as np

import tfa_optreg as tfa

FACTORS = (0.1, 1, 10, 100)
BATCH = 64


def run(name, factor, seed, epochs, data):
    """The rate, and for each epoch: steps, seconds of training, validation loss and accuracy."""
    keras.utils.set_random_seed(seed)
    optimizer = tfa.create_optimizer(name)
    if factor != 1:
        optimizer.learning_rate = factor * float(optimizer.learning_rate)
    model, seconds = digits.build_model(optimizer), []
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: seconds.append(-time.perf_counter()))
    clock.on_test_begin = lambda *_: seconds.append(seconds.pop() + time.perf_counter())
    averages = [tfa.callbacks.AveragedEvaluation()] if "ScheduleFree" in type(optimizer).__name__ else []
    logs = model.fit(
        *data[0], BATCH, epochs, 0, [clock, *averages], validation_data=data[1], validation_batch_size=360
    ).history
    # The median epoch stands for all, which leaves out tracing and compiling.
    each_epoch = [int(optimizer.iterations.numpy()) / epochs, np.median(seconds)]
    totals = np.outer(each_epoch, np.arange(1, epochs + 1))
    return float(optimizer.learning_rate), np.array([*totals, logs["val_loss"], logs["val_accuracy"]])


def best_of_grid(name, seeds, epochs, data):
    """The first seed chooses the rate with the lowest final loss; all seeds then run at it."""
    has_rate = hasattr(tfa.create_optimizer(name).learning_rate, "assign")
    tried = {}
    for factor in FACTORS if has_rate else (1,):
        tried[factor] = rate, curves = run(name, factor, 0, epochs, data)
        print(f"{name} at {rate:.3g}: loss {curves[2, -1]:.3f}, accuracy {curves[3, -1]:.3f}", flush=True)
    factor = min(tried, key=lambda factor: np.nan_to_num(tried[factor][1][2, -1], nan=np.inf))
    runs = [tried[factor][1], *(run(name, factor, seed, epochs, data)[1] for seed in range(1, seeds))]
    return f"{tried[factor][0]:.3g}" if has_rate else "none", np.array(runs)


def table(results):
    lines = ["| Optimizer | Best rate | Validation loss | Accuracy | Seconds |", "|---|---|---|---|---|"]
    for name, (rate, runs) in results.items():
        (_, seconds, loss, accuracy), spread = runs[:, :, -1].mean(0), runs[:, :, -1].std(0)
        lines.append(
            f"| {name} | {rate} | {loss:.3f} ± {spread[2]:.3f} | {accuracy:.3f} ± {spread[3]:.3f} | {seconds:.1f} |"
        )
    return "\n".join(lines) + "\n"


def plot(results, path):
    figure, panels = plt.subplots(1, 2, figsize=(11, 5), sharey=True, layout="constrained")
    for index, (name, (_, runs)) in enumerate(results.items()):
        curves = runs.mean(0)
        for panel, x in zip(panels, curves, strict=False):
            panel.plot(x, curves[2], label=name, color=f"C{index % 10}", linestyle=("-", "--", ":")[index // 10 % 3])
    finals = [runs[:, 2].mean(0) for _, runs in results.values()]
    panels[0].set(xlabel="steps", ylabel="validation loss", yscale="log", ylim=(0.9 * np.nanmin(finals), 1))
    panels[0].set_yticks([0.1, 0.2, 0.5, 1], ["0.1", "0.2", "0.5", "1"])
    panels[0].minorticks_off()
    panels[1].set(xlabel="seconds of training")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--out", type=Path, default="comparison")
    parser.add_argument("--usr_dir", help="a package folder that registers optimizers of your own")
    arguments = parser.parse_args()
    try:
        if arguments.usr_dir:
            tfa.import_usr_dir(arguments.usr_dir)
        for name in arguments.names:
            tfa.create_optimizer(name)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    arguments.out.mkdir(parents=True, exist_ok=True)
    results = {name: best_of_grid(name, arguments.seeds, arguments.epochs, digits.data()) for name in arguments.names}
    results = dict(sorted(results.items(), key=lambda item: np.nan_to_num(item[1][1][:, 2, -1].mean(), nan=np.inf)))
    (arguments.out / "table.md").write_text(table(results), encoding="utf-8")
    plot(results, arguments.out / "losses.png")
    print(f"\n{table(results)}\nWrote table.md and losses.png in {arguments.out}")


if __name__ == "__main__":
    main()
