"""The memory that a whole `fit` step takes."""

import gc
import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

from benchmarks.models import transformer
from benchmarks.steps import ours
from benchmarks.workloads import report


def _peak_megabytes(step):
    """How far a step raises the memory that TensorFlow's allocator has handed out."""
    step(), step()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step()
    return (tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / 2**20


def memory():
    # Only this allocator keeps statistics. It is chosen at start-up, and would change the other
    # sections' times.
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    subprocess.run(
        [sys.executable, "-c", f"import {__name__} as t; t.report_peaks()"],
        env=environment,
        check=True,
    )


def report_peaks():
    """All that the allocator holds at the peak of a whole `fit` step.

    The model has the large workload's weights.
    """
    results = []
    for dtype, arguments in (
        ("float32", {}),
        ("float32", {"state_dtype": "bfloat16"}),
        ("float32", {"state_dtype": "int8"}),
        ("bfloat16", {"state_dtype": "int8", "stochastic_rounding": True}),
    ):
        gc.collect()
        before = tf.config.experimental.get_memory_info("CPU:0")["current"]
        keras.config.set_dtype_policy(dtype)
        model, x = transformer(6, 512), np.ones((2, 16, 512), "float32")
        model.compile(ours("Adam", **arguments), "mse")
        rise = _peak_megabytes(lambda model=model, x=x: model.fit(x, np.ones((2, 1)), verbose=0))
        held = (tf.config.experimental.get_memory_info("CPU:0")["current"] - before) / 2**20
        exact = (
            sum(
                variable.numpy().nbytes for variable in (*model.weights, *model.optimizer.variables)
            )
            / 2**20
        )
        results.append(
            (exact, held, held + rise, model)
        )  # The model stays, so nothing is freed during the next run.
    for label, (exact, held, peak, _), target in zip(
        ("bfloat16 state", "int8 state", "and bfloat16 weights"),
        results[1:],
        (None, 0.52, 0.36),
        strict=True,
    ):
        report(f"large, weights and state: {label} / float32", exact, results[0][0], target, "MB")
        report(f"large, held by the allocator: {label} / float32", held, results[0][1], None, "MB")
        report(f"large, peak of a fit step: {label} / float32", peak, results[0][2], None, "MB")
