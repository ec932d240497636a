"""The wait for a first step. Each is timed in a new process, so that it includes all compiling."""

import statistics
import subprocess
import sys
from unittest import mock

import keras
import numpy as np

import tfa_optreg as tfa
from benchmarks import models
from benchmarks.workloads import report, seconds


def _in_new_process(function, *arguments):
    program = f"import {__name__} as here; print(here.{function.__name__}(*{arguments!r}))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    return float(done.stdout)


def first_fit(model_name, is_ours):
    model = getattr(models, model_name)()
    x = np.ones((8, *model.input_shape[1:]), "float32")
    y = np.ones((8, *model.output_shape[1:]), "float32")
    cls = tfa.optimizers.Adam if is_ours else keras.optimizers.AdamW

    def compile_and_fit():
        model.compile(cls(weight_decay=0.01), "mse")
        model.fit(x, y, verbose=0)

    return seconds(compile_and_fit)


def first():
    for model_name, target in (("dense_net", 1.0), ("mobilenet", 0.55)):
        times = {True: [], False: []}
        for is_ours in (True, False) * 3:
            times[is_ours].append(_in_new_process(first_fit, model_name, is_ours))
        label = f"first step of fit, {model_name}: Adam with decay / Keras AdamW"
        report(label, *map(statistics.median, times.values()), target, "s ")


def first_of_shapes(count, has_loops):
    """An eager step, with options that each add a task for every shape."""
    optimizer = tfa.optimizers.Adam(skip_nonfinite=True, use_ema=True)
    weights = [keras.Variable(np.ones(size + 1, "f")) for size in range(count)]
    gradients = [weight.value * 1 for weight in weights]
    with mock.patch.dict(sys.modules, {} if has_loops else {"llvmlite": None}):
        return seconds(lambda: optimizer.apply(gradients, weights))


def shapes():
    with_loops = _in_new_process(first_of_shapes, 2000, True)
    with_xla = _in_new_process(first_of_shapes, 200, False)
    report("first step: 2,000 shapes / 200 without llvmlite", with_loops, with_xla, 0.25, "s ")


def importing():
    program = (
        "import time, tensorflow, keras; t = time.perf_counter(); "
        "import tfa_optreg; print(time.perf_counter() - t)"
    )
    times = [
        float(
            subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout
        )
        for _ in range(3)
    ]
    report("import tfa_optreg / 0.2 s", np.median(times), 0.2, 1, "s ")
