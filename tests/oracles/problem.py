"""The problem on which oracles are recorded and replayed. It needs only NumPy."""

import json
from pathlib import Path

import numpy as np

SHAPES = {
    "dense/kernel": (4, 3),
    "dense/bias": (3,),
    "conv/kernel": (2, 3, 4),
    "embedding/embeddings": (6, 2),
}
STEPS = 24
KEPT = range(3, STEPS, 4)


def initial_weights(dtype="float32"):
    random = np.random.RandomState(0)
    return [random.normal(size=shape).astype("float32").astype(dtype) for shape in SHAPES.values()]


def gradients(step, weights, sparse=False):
    """Noise whose size changes with the step, plus a pull towards zero.

    A sparse gradient is (values, rows).
    """
    random = np.random.RandomState(1000 + step)
    size = (1.0, 0.2, 2.0)[step % 3]
    dense = [(size * random.normal(size=w.shape) + 0.5 * w).astype(w.dtype) for w in weights]
    if sparse:
        rows = random.randint(0, len(dense[-1]) - 1, size=4)
        dense[-1] = (dense[-1][rows] * random.uniform(0.5, 1, size=(4, 1)).astype("float32"), rows)
    return dense


def falling(start):
    """Stands for the schedule `start * 0.9**step` in a case's arguments."""
    return {"falling": start}


def value_at(argument, step):
    return (
        argument["falling"] * 0.9**step
        if isinstance(argument, dict) and "falling" in argument
        else argument
    )


def flat(weights):
    return np.concatenate([np.ravel(weight) for weight in weights])


def save(name, source, cases):
    """Writes a list of (case, trajectory) pairs."""
    described = json.dumps({"source": source, "cases": [case for case, _ in cases]})
    paths = {str(index): np.asarray(path)[list(KEPT)] for index, (_, path) in enumerate(cases)}
    np.savez_compressed(Path(__file__).with_name(f"{name}.npz"), described=described, **paths)


def load(name):
    with np.load(Path(__file__).with_name(f"{name}.npz")) as data:
        return [
            (case, data[str(index)])
            for index, case in enumerate(json.loads(str(data["described"]))["cases"])
        ]
