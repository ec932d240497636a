"""From the scores of `auto.py` to wins, ties and losses, a table and a plot."""

import collections

import numpy as np
from matplotlib.figure import Figure

from benchmarks.programs import HELD_OUT

AUTO = "auto"
TUNED = "tuned AdamW"
SCHEDULE_FREE = "Schedule-Free AdamW"
RIVALS = ["adam", "rmsprop", TUNED, SCHEDULE_FREE]

MARGIN = 1.03  # A smaller ratio of losses is a tie.
_HELD_OUT = [program.__name__ for program in HELD_OUT]


def _logs(by_seed):
    return np.log([by_seed[seed] for seed in sorted(by_seed)])


def loss(by_seed):
    """The geometric mean over the seeds."""
    return np.exp(_logs(by_seed).mean())


def verdict(scores, rival):
    """A win or a loss is beyond the margin, and beyond the standard error of the paired seeds."""
    gains = _logs(scores[rival]) - _logs(scores[AUTO])
    noise = gains.std(ddof=1) / np.sqrt(len(gains))
    if abs(gains.mean()) <= max(np.log(MARGIN), noise):
        return "tie"
    return "win" if gains.mean() > 0 else "loss"


def line(name, scores):
    labels = [label for label in (AUTO, *RIVALS) if label in scores]
    return f"{name}: " + ", ".join(f"{label} {loss(scores[label]):.4g}" for label in labels)


def _groups(scores):
    held_out = [name for name in scores if name in _HELD_OUT]
    development = [name for name in scores if name not in _HELD_OUT]
    groups = {"Development": development, "Held out": held_out}
    return {title: names for title, names in groups.items() if names}


def _markdown(heading, rows):
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def totals(scores):
    def counted(names, rival):
        counts = collections.Counter(verdict(scores[name], rival) for name in names)
        return f"{counts['win']}, {counts['tie']}, {counts['loss']}"

    groups = _groups(scores)
    rows = [[rival, *(counted(names, rival) for names in groups.values())] for rival in RIVALS]
    return _markdown(["Wins, ties and losses against", *groups], rows)


def _table(scores, names):
    def cell(name, rival):
        mark = {"win": "", "tie": " =", "loss": " **!**"}[verdict(scores[name], rival)]
        return f"{loss(scores[name][rival]):.4g}{mark}"

    rows = []
    for name in names:
        own = f"{loss(scores[name][AUTO]):.4g}"
        rows.append([name, own, *(cell(name, rival) for rival in RIVALS)])
    return _markdown(["Program", AUTO, *RIVALS], rows)


def _plot(scores):
    """Each rival's loss over auto's. One that is off the scale is drawn at its edge."""
    lowest, highest = 0.7, 3.0
    groups = _groups(scores)
    figure = Figure((7.5, 1.5 + 0.2 * len(scores)), layout="constrained")
    heights = [len(names) + 1 for names in groups.values()]
    panels = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (title, names) in zip(panels, groups.items(), strict=True):
        for rival, marker in zip(RIVALS, "ox^+", strict=True):
            ratios = [loss(scores[name][rival]) / loss(scores[name][AUTO]) for name in names]
            axes.plot(np.clip(ratios, lowest, highest), names, marker, label=rival, alpha=0.8)
        axes.axvspan(1 / MARGIN, MARGIN, color="0.85")
        axes.set(title=title, xscale="log", ylim=(len(names), -1))
        axes.grid(axis="y", color="0.93")
    panels[-1].minorticks_off()
    panels[-1].set_xticks([lowest, 1, 1.5, 2, highest], ["0.7", "1", "1.5", "2", "3 or more"])
    panels[-1].set_xlabel('Test loss, divided by that of "auto". To the right, "auto" is better.')
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    return figure


def write(scores, folder):
    tables = [f"{title}\n\n{_table(scores, names)}" for title, names in _groups(scores).items()]
    (folder / "table.md").write_text("\n\n".join([totals(scores), *tables]) + "\n")
    _plot(scores).savefig(folder / "auto.png", dpi=100)
