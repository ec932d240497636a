"""Our steps against Keras's own on PyTorch. Needs KERAS_BACKEND=torch."""

import keras
import torch

import tfa_optreg as tfa
from benchmarks.workloads import LARGE, MANY, arrays, medians, report


def _stepper(optimizer, shapes, calls):
    weights, gradients = (
        list(map(keras.Variable, arrays(shapes, 0))),
        list(map(torch.tensor, arrays(shapes, 1))),
    )

    @torch.no_grad()
    def step():
        for _ in range(calls):
            optimizer.apply(gradients, weights)

    return step


def pytorch():
    for title, shapes, name, arguments, target in (
        ("large", LARGE, "Adam", {}, 0.3),
        ("many", MANY, "Adam", {}, 1.0),
        ("large", LARGE, "LAMB", {}, 0.8),
        ("large, accumulating over 8", LARGE, "Adam", {"gradient_accumulation_steps": 8}, 1.1),
    ):
        classes = (getattr(tfa.optimizers, name), getattr(keras.optimizers, name.capitalize()))
        calls = arguments.get("gradient_accumulation_steps", 1)
        times = medians(
            {cls: _stepper(cls(**arguments), shapes, calls) for cls in classes}, rounds=5, repeats=2
        )
        report(f"{title}, on PyTorch: {name} / Keras's", *times.values(), target)
