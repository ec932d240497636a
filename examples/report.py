"""The table and the plots of compare.py.

`results` is a dict from a task's title to a list of `Result`, of which AdamW's is the first.
"""

from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np

BASELINE = "Keras AdamW"


class Length:
    """The runs of one length, one for each seed."""

    def __init__(self, runs):
        losses = [run.loss for run in runs]
        self.steps = runs[0].steps
        self.loss = np.mean(losses)
        self.spread = np.std(losses, ddof=1) if len(runs) > 1 else 0.0
        self.error = self.spread / np.sqrt(len(runs))  # Of the mean.
        self.seconds = np.median([run.seconds for run in runs])
        self.compile_seconds = np.median([run.compile_seconds for run in runs])


class Cost(NamedTuple):
    steps: float
    seconds: float


class Result(NamedTuple):
    name: str
    rate: str
    lengths: dict[float, Length]  # By their share of a full run.

    @property
    def full(self):
        return self.lengths[1.0]

    @property
    def shortest_first(self):
        return [self.lengths[share] for share in sorted(self.lengths)]

    def around(self, loss):
        """The last length that falls short of the loss and the first that reaches it, or None."""
        short = None
        for length in self.shortest_first:
            if length.loss <= loss:
                return short, length
            short = length
        return short, None

    def cost_of(self, loss):
        """Of a run that would end on that loss, or None if the longest fell short.

        Between two lengths, the loss is taken to fall in a line with the logarithm of the cost.
        """
        short, enough = self.around(loss)
        if enough is None:
            return None
        if short is None:
            return Cost(enough.steps, enough.seconds)
        way_back = (loss - enough.loss) / (short.loss - enough.loss)
        steps = enough.steps * (short.steps / enough.steps) ** way_back
        seconds = enough.seconds * (short.seconds / enough.seconds) ** way_back
        return Cost(steps, seconds)

    def shares_of(self, adamw):
        """The cost of reaching the loss of AdamW's full run, over the cost of that run."""
        cost = self.cost_of(adamw.full.loss)
        return cost and Cost(cost.steps / adamw.full.steps, cost.seconds / adamw.full.seconds)


def steps_in_words(result, adamw):
    """With their share of AdamW's, and the standard error that the seeds leave in that."""
    short, enough = result.around(adamw.full.loss)
    if enough is None:
        return "not reached"
    if result is adamw:
        return f"{enough.steps}"
    share = result.shares_of(adamw).steps
    if short is None:
        return f"at most {enough.steps} ({share:.2f})"
    error_in_loss = np.hypot(adamw.full.error, max(short.error, enough.error))
    slope = (short.loss - enough.loss) / np.log(enough.steps / short.steps)
    return f"{share * adamw.full.steps:.0f} ({share:.2f} ± {share * error_in_loss / slope:.2f})"


def row(title, result, adamw):
    full = result.full
    cost = result.cost_of(adamw.full.loss)
    shares = result.shares_of(adamw)
    steps = steps_in_words(result, adamw)
    seconds = f"{cost.seconds:.1f} ({shares.seconds:.2f})" if cost else ""
    decimals = 3 if adamw.full.loss > 0.1 else 5
    loss = f"{full.loss:.{decimals}f} ± {full.spread:.{decimals}f}"
    cells = [title, result.name, result.rate, loss, steps, seconds, f"{full.compile_seconds:.1f}"]
    return f"| {' | '.join(cells)} |"


def table(results):
    lines = [
        "| Task | Optimizer | Rate | Loss of a full run | Steps to AdamW's loss "
        "| Seconds to it | Seconds of compiling |",
        "|---" * 7 + "|",
    ]
    for title, of_task in results.items():
        lines += [row(title, result, adamw=of_task[0]) for result in of_task]
    return "\n".join(lines) + "\n"


def plot_losses(results, path):
    columns = min(len(results), 4)
    rows = -(-len(results) // columns)
    figure = plt.figure(figsize=(3.2 * columns, 2.8 * rows), layout="constrained")
    for place, (title, of_task) in enumerate(results.items(), start=1):
        panel = figure.add_subplot(rows, columns, place)
        for result in of_task:
            points = [(each.steps, each.loss, each.spread) for each in result.shortest_first]
            panel.errorbar(*zip(*points, strict=True), marker="o", label=result.name)
        panel.axhline(of_task[0].full.loss, color="gray", linestyle=":")
        panel.set(title=title, xlabel="steps of a whole run", ylabel="loss at its end")
        panel.set_xlim(left=0)
        panel.legend()
    figure.savefig(path, dpi=80)
    plt.close(figure)


def plot_shares(results, path):
    bars = {}
    for title, (adamw, *candidates) in results.items():
        for result in candidates:
            label = title if len(candidates) == 1 else f"{title}\n{result.name}"
            shares = result.shares_of(adamw)
            bars[label if shares else f"{label}\n(not reached)"] = shares or Cost(np.nan, np.nan)
    figure, panel = plt.subplots(figsize=(2 + len(bars), 2.4), layout="constrained")
    places = np.arange(len(bars))
    for offset, kind in zip((-0.2, 0.2), Cost._fields, strict=True):
        heights = [getattr(shares, kind) for shares in bars.values()]
        panel.bar_label(panel.bar(places + offset, heights, 0.4, label=kind), fmt="%.2f", size=9)
    panel.axhline(1, color="gray", linestyle=":", label="tuned AdamW")
    panel.set_xticks(places, list(bars), size=9)
    panel.set_ylabel("cost of AdamW's loss")
    panel.margins(y=0.15)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=80)
    plt.close(figure)


def write(results, folder):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "table.md").write_text(table(results), encoding="utf-8")
    plot_losses(results, folder / "losses.png")
    plot_shares(results, folder / "shares.png")
