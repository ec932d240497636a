"""A record as one figure."""

from typing import Any

import numpy as np

from tfa_optreg.training.report.record import Record

_MOST_NAMES = 14
_LONGEST_NAME = 28
_DECADES_OF_GRADIENTS = 8
_RANGE_OF_STEPS = (1e-6, 1.0)
_HIGHEST_DRAWN = 1e30  # Matplotlib's ticks overflow near the end of the floats.
_RED, _GREY, _ORANGE, _BLUE = "#d62728", "#d9d9d9", "#e07b00", "#1f77b4"


def figure_of(record: Record) -> Any:
    import matplotlib.pyplot as plt

    gradients = np.array([sample.gradients for sample in record.samples], "float64")
    moves = np.array([sample.moves for sample in record.samples], "float64")
    maps = [("Step / weights", moves, _RANGE_OF_STEPS, "RdYlBu_r")] if record.samples else []
    if np.isfinite(gradients).any():
        maps.insert(0, ("Gradient norm", gradients, _range_of(gradients), "viridis"))
    map_height = min(0.9 + 0.16 * len(record.layers), 2.8)
    heights = [2.4, *[map_height] * len(maps)]
    figure, rows = plt.subplots(
        len(heights),
        figsize=(9, sum(heights) + 0.6),
        height_ratios=heights,
        sharex=True,
        squeeze=False,
        layout="constrained",
    )
    top, *below = rows[:, 0]
    _draw_losses(top, record)
    for axes, (title, values, limits, colours) in zip(below, maps, strict=True):
        _draw_map(axes, record, values, limits, colours)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.set_title("grey: zero, black: NaN", loc="right", fontsize="small", color="grey")
    rows[-1, 0].set(xlabel="Batch", xlim=(0, _end_of(record)))
    return figure


def _end_of(record: Record) -> int:
    return 1 + (record.stretches[-1].position if record.stretches else 0)


def _draw_losses(axes: Any, record: Record) -> None:
    positions = [stretch.position for stretch in record.stretches]
    losses = np.minimum([stretch.loss for stretch in record.stretches], _HIGHEST_DRAWN)
    highest = np.minimum([stretch.highest for stretch in record.stretches], _HIGHEST_DRAWN)
    axes.fill_between(positions, losses, highest, color=_GREY, linewidth=0, label="worst batches")
    axes.plot(positions, losses, color="black", label="loss")
    finite = losses[np.isfinite(losses)]
    if finite.size and finite.min() > 0:
        axes.set_yscale("log")
        usual_top = max(np.quantile(finite, 0.6), abs(record.first_loss))
        axes.set_ylim(finite.min() / 1.5, min(1.5 * np.nanmax(highest), 300 * usual_top))
    axes.set_ylabel("Loss")

    at_the_top = {"transform": axes.get_xaxis_transform(), "clip_on": False}
    if skips := [stretch.skip for stretch in record.stretches if stretch.skip is not None]:
        axes.plot(skips, [1] * len(skips), "v", color=_ORANGE, label="skips", **at_the_top)
    if record.rescues:
        axes.vlines(record.rescues, 0, 1, _RED, "dashed", label="rescue", **at_the_top)
    if record.first_nan is not None:
        first = record.first_nan.place.position
        axes.plot([first], [1], "X", color="black", label="first NaN", **at_the_top)

    beside = axes.twinx()
    rates = [stretch.rate for stretch in record.stretches]
    beside.plot(positions, rates, color=_BLUE, label="rate")
    if record.rescues and min(rates, default=0) > 0:
        beside.set_yscale("log")
    else:
        beside.set_ylim(bottom=0)
    beside.set_ylabel("Learning rate", color=_BLUE)
    handles = [*axes.get_legend_handles_labels()[0], *beside.lines]
    axes.legend(handles=handles, loc="lower left", bbox_to_anchor=(0, 1.02), ncols=6, frameon=False)


def _range_of(gradients: np.ndarray) -> tuple[float, float]:
    """A few wild samples must not flatten the rest."""
    positive = gradients[np.isfinite(gradients) & (gradients > 0)]
    if not positive.size:
        return _RANGE_OF_STEPS
    middle, reach = np.median(positive), 10 ** (_DECADES_OF_GRADIENTS / 2)
    lowest, highest = np.quantile(positive, [0.01, 0.95])
    return np.clip(lowest, middle / reach, middle / 10), np.clip(
        highest, middle * 10, middle * reach
    )


def _draw_map(
    axes: Any, record: Record, values: np.ndarray, limits: tuple[float, float], colours: str
) -> None:
    import matplotlib

    palette = matplotlib.colormaps[colours].with_extremes(bad="black", under=_GREY)
    shown = np.where(values == 0, limits[0] / 10, np.clip(values, 1.001 * limits[0], limits[1]))
    edges = [*(sample.position for sample in record.samples), _end_of(record)]
    rows = np.arange(len(record.layers) + 1) - 0.5
    norm = matplotlib.colors.LogNorm(*limits)
    mesh = axes.pcolormesh(edges, rows, shown.T, cmap=palette, norm=norm, rasterized=True)
    axes.figure.colorbar(mesh, ax=axes, pad=0.01, aspect=8)

    named = np.unique(np.linspace(0, len(record.layers) - 1, _MOST_NAMES).round().astype(int))
    names = [_shortened(record.layers[index]) for index in named]
    axes.set_yticks(named, names, fontsize="small", parse_math=False, usetex=False)
    axes.invert_yaxis()


def _shortened(name: str) -> str:
    one_line = " ".join(name.split())
    return one_line if len(one_line) <= _LONGEST_NAME else "…" + one_line[1 - _LONGEST_NAME :]
