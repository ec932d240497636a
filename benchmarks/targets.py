"""The comparisons with Keras's and Addons' optimizers."""

import gc
import os
import subprocess
import sys
import time

import keras
import numpy as np
import tensorflow as tf

import tfa_optreg as tfa
from benchmarks import steps
from benchmarks.steps import ours
from benchmarks.workloads import LARGE, MANY, medians, report, seconds, zipf_ids
from tfa_optreg import hosts
from tfa_optreg.step.engines import xla

HOST = "keras3"


def compare(title, make_step, references, rows, **timing):
    """`rows` lists (our optimizer, its arguments, a reference's name, the target)."""
    candidates = {name: make_step(optimizer) for name, optimizer in references.items()}
    labels = [
        " ".join([name, *(f"{key}={value}" for key, value in arguments.items())])
        for name, arguments, _, _ in rows
    ]
    for label, (name, arguments, _, _) in zip(labels, rows, strict=True):
        candidates[label] = candidates.get(label) or make_step(ours(name, HOST, **arguments))
    times = medians(candidates, **timing)
    for label, (_, _, reference, target) in zip(labels, rows, strict=True):
        report(f"{title}: {label} / {reference}", times[label], times[reference], target)


def large():
    legacy = hosts.keras2_library().optimizers.legacy
    references = {"Keras Adam": keras.optimizers.Adam(), "fused Adam": legacy.Adam()}
    rows = [
        ("Adam", {}, "fused Adam", 1.0),
        ("Adam", {}, "Keras Adam", None),
        ("NovoGrad", {}, "fused Adam", 0.9),
        ("Adam", {"state_dtype": "bfloat16"}, "fused Adam", 0.85),
        ("Adam", {"state_dtype": "int8"}, "Keras Adam", 1.0),
    ]
    compare("large", lambda optimizer: steps.dense(optimizer, LARGE), references, rows)


def everyday():
    legacy, heavy = hosts.keras2_library().optimizers.legacy, {"momentum": 0.9}
    for name, arguments in {
        "SGD": heavy,
        "RMSprop": heavy,
        "Adagrad": {},
        "Adadelta": {},
        "Adamax": {},
        "Ftrl": {},
    }.items():
        references, rows = (
            {f"fused {name}": getattr(legacy, name)(**arguments)},
            [(name, arguments, f"fused {name}", 1.0)],
        )
        compare(
            "large", lambda optimizer: steps.dense(optimizer, LARGE), references, rows, rounds=5
        )


def muon():
    # Keras gives Muon's step to matrices alone, as we do.
    rows = [("Muon", {"ns_dtype": "bfloat16"}, "Keras Muon", 0.55)]
    references = {"Keras Muon": keras.optimizers.Muon(ns_steps=5)}
    compare(
        "large",
        lambda optimizer: steps.dense(optimizer, LARGE),
        references,
        rows,
        rounds=2,
        repeats=2,
    )


def many():
    references = {"Keras Adam": keras.optimizers.Adam(), "Keras Lamb": keras.optimizers.Lamb()}
    rows = [("Adam", {}, "Keras Adam", 1.0), ("LAMB", {}, "Keras Lamb", 1.0)]
    compare("many", lambda optimizer: steps.dense(optimizer, MANY), references, rows, repeats=9)


def compiled():
    references = {
        "Keras Adam": keras.optimizers.Adam(),
        "Keras Adam with EMA": keras.optimizers.Adam(use_ema=True),
        "Keras ScheduleFreeAdamW": keras.optimizers.ScheduleFreeAdamW(),
    }
    rows = [
        ("Adam", {}, "Keras Adam", 1.05),
        ("Adam", {"use_ema": True}, "Keras Adam with EMA", 1.1),
        ("ScheduleFreeAdamW", {}, "Keras ScheduleFreeAdamW", 1.1),
    ]
    compare(
        "large in XLA",
        lambda optimizer: steps.dense(optimizer, LARGE, True),
        references,
        rows,
        rounds=5,
    )
    candidates = {
        rows: steps.table(tfa.optimizers.Lookahead(ours("LazyAdam", HOST), 10**6), rows, True)
        for rows in (10**6, 10**5)
    }
    report(
        "table in XLA: Lookahead(LazyAdam), 1,000,000 rows / 100,000",
        *medians(candidates).values(),
        1.3,
    )


def table():
    references = {"fused sparse Adagrad": hosts.keras2_library().optimizers.legacy.Adagrad()}
    rows = [
        ("LazyAdam", {}, "fused sparse Adagrad", 0.7),
        ("Adagrad", {}, "fused sparse Adagrad", 0.6),
    ]
    compare("table", steps.table, references, rows, repeats=30)
    times = medians(
        {
            "ours": steps.table(ours("LazyAdam", HOST)),
            "Keras": steps.table(keras.optimizers.Adam()),
        },
        3,
    )
    report("table: LazyAdam / Keras Adam", *times.values())


def _first_step(optimizer, shapes):
    xla.compiled.cache_clear()
    step = steps.dense(optimizer, shapes)
    return seconds(step), step


def first():
    _first_step(
        ours("Signum", "keras3"), [(3,)]
    )  # Starts XLA and Grappler, so that no candidate pays for that.
    theirs, _ = _first_step(keras.optimizers.Adam(), LARGE)
    report(
        "large, first step: Adam / Keras Adam",
        _first_step(ours("Adam", HOST), LARGE)[0],
        theirs,
        0.4,
        "s ",
    )


def shapes():
    """Many distinct shapes in an eager loop.

    Each of the options adds a kernel for every shape.
    """

    def two_steps(count):
        xla.compiled.cache_clear()
        optimizer, weights = (
            ours("Adam", HOST, skip_nonfinite=True, use_ema=True),
            [keras.Variable(np.ones(n + 1, "f")) for n in range(count)],
        )
        return [
            seconds(lambda: optimizer.apply([weight.value * 1 for weight in weights], weights))
            for _ in range(2)
        ]

    for label, many_, few in zip(
        ("first step", "second step"), two_steps(2000), two_steps(200), strict=True
    ):
        report(f"2,000 shapes / 200: {label}", many_, few, 10, "s ")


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
        model, x = _transformer_model(6, 512), np.ones((2, 16, 512), "float32")
        model.compile(ours("Adam", HOST, **arguments), "mse")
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


def _transformer_model(depth=4, width=256):
    x = tokens = keras.Input((16, width))
    for _ in range(depth):
        x = keras.layers.LayerNormalization()(
            x + keras.layers.MultiHeadAttention(width // 64, 64)(x, x)
        )
        x = keras.layers.LayerNormalization()(
            x + keras.layers.Dense(width)(keras.layers.Dense(4 * width, "relu")(x))
        )
    return keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def _epoch_seconds(model, x, batch_size):
    """From inside `fit`, which can idle afterwards until tf.data's tuning thread wakes."""
    marks = []

    def mark(_):
        marks.append(time.perf_counter())

    clock = keras.callbacks.LambdaCallback(on_train_begin=mark, on_train_end=mark)
    model.fit(x, np.ones((len(x), 1)), batch_size, callbacks=[clock], verbose=0)
    return marks[1] - marks[0]


def metrics():
    x, epochs = np.random.default_rng(0).standard_normal((160, 16, 256), "float32"), {}
    for is_on in (True, False):
        model = _transformer_model()
        model.compile(ours("Adam", HOST), "mse")
        model.optimizer.track_metrics(is_on)
        epochs[is_on] = lambda model=model: _epoch_seconds(model, x, 8)
    times = medians(epochs, rounds=9, repeats=2, timer=lambda epoch: epoch())
    report("fit epoch, transformer: with metrics / without", *times.values(), 1.05)


def _embedding_model():
    layers = [
        keras.layers.Embedding(1_000_000, 64),
        keras.layers.Flatten(),
        keras.layers.Dense(64, "relu"),
    ]
    return keras.Sequential([keras.Input((16,), dtype="int32"), *layers, keras.layers.Dense(1)])


def fit():
    for title, build, x, batch, name in (
        (
            "transformer",
            _transformer_model,
            np.random.default_rng(0).standard_normal((160, 16, 256), "float32"),
            8,
            "Adam",
        ),
        ("embedding model", _embedding_model, zipf_ids(1_000_000, (2560, 16)), 256, "LazyAdam"),
    ):
        epochs = {}
        for optimizer in (ours(name, "keras3"), keras.optimizers.Adam()):
            model = build()
            model.compile(optimizer, "mse")
            epochs[model] = lambda m=model, x=x, batch=batch: _epoch_seconds(m, x, batch)
        times = medians(epochs, rounds=5, repeats=2, timer=lambda epoch: epoch())
        report(f"fit epoch, {title}: {name} / Keras Adam", *times.values())


def addons():
    """Needs TensorFlow 2.15 and tensorflow-addons."""
    import tensorflow_addons

    required = {"AdamW": (1e-4,), "SGDW": (1e-4, 0.01, 0.9), "ConditionalGradient": (0.99,)}
    shared = [name for name in tfa.list_optimizers() if hasattr(tensorflow_addons.optimizers, name)]
    for title, make_step in (
        ("large", lambda optimizer: steps.dense(optimizer, LARGE)),
        ("table", steps.table),
    ):
        for name in shared:
            if (title, name) != ("table", "COCOB"):  # Addons refuses sparse gradients there.
                classes = [
                    getattr(package.optimizers, name) for package in (tfa, tensorflow_addons)
                ]
                times = medians(
                    {cls: make_step(cls(*required.get(name, ()))) for cls in classes}, rounds=3
                )
                report(f"{title}: {name} / Addons'", *times.values(), 1.0)
