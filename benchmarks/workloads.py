"""The variables that are timed, and how."""

import statistics
import time

import numpy as np


def transformer(layers, width):
    """16 shapes for each layer.

    They are those of attention, a feed-forward block four times as wide, and two norms.
    """
    attention = [(width, width), (width,)] * 4
    feed_forward = [(width, 4 * width), (4 * width,), (4 * width, width), (width,)]
    return (attention + feed_forward + [(width,)] * 4) * layers


LARGE = transformer(6, 512)
MANY = transformer(12, 32)


def arrays(shapes, seed):
    random = np.random.default_rng(seed)
    return [0.02 * random.standard_normal(shape, dtype="float32") for shape in shapes]


def zipf_ids(rows, size, seed=0):
    return ((np.random.default_rng(seed).zipf(1.2, size) - 1) % rows).astype("int32")


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def medians(candidates, rounds=9, repeats=3, timer=seconds):
    """Each candidate's median milliseconds. They take turns, so a busy spell slows all alike."""
    times = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, step in candidates.items():
            step()  # Untimed: traces and compiles at first, and later refills the caches.
            times[name] += [timer(step) for _ in range(repeats)]
    return {name: 1000 * statistics.median(values) for name, values in times.items()}


def report(label, ours, theirs, target=None, unit="ms"):
    verdict = (
        ""
        if target is None
        else f"target {target:g}" + ("" if ours / theirs <= target else "  MISSED")
    )
    print(
        f"{label:<58}{ours:9.2f} /{theirs:9.2f} {unit} = {ours / theirs:6.3f}  {verdict}",
        flush=True,
    )
