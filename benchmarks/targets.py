"""The comparisons with Keras's and Addons' optimizers."""

import os
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

from benchmarks import steps
from benchmarks.steps import ours
from benchmarks.workloads import LARGE, MANY, medians, report, seconds, transformer, zipf_ids
from tfa_optreg import hosts
from tfa_optreg.step import kernel

HOSTS = ("keras3", "keras2")
HEAVY = {"weight_decay": 0.01, "global_clipnorm": 1.0}


def compare(title, make_step, references, rows, **timing):
    """`rows` lists (our optimizer, its arguments, a reference's name, the target)."""
    candidates = {name: make_step(optimizer) for name, optimizer in references.items()}
    for host in HOSTS:
        for name, arguments, _, _ in rows:
            if (key := (host, name, str(arguments))) not in candidates:
                candidates[key] = make_step(ours(name, host, **arguments))
    times = medians(candidates, **timing)
    for name, arguments, reference, target in rows:
        for host in HOSTS:
            report(f"{title}: {host} {name} / {reference}", times[host, name, str(arguments)], times[reference], target)


def large():
    references = {
        "Keras Adam": keras.optimizers.Adam(),
        "Keras Lamb": keras.optimizers.Lamb(),
        "fused Adam": hosts.keras2_library().optimizers.legacy.Adam(),
        "Keras Adam, decay and clip": keras.optimizers.Adam(**HEAVY),
    }
    rows = [
        ("Adam", {}, "Keras Adam", 0.4),
        ("LAMB", {}, "Keras Lamb", 0.45),
        ("Adam", {}, "fused Adam", 1.1),
        ("NovoGrad", {}, "fused Adam", 1.0),
        ("Adam", HEAVY, "Keras Adam, decay and clip", 0.4),
    ]
    compare("large", lambda optimizer: steps.dense(optimizer, LARGE), references, rows)


def many():
    references = {"Keras Adam": keras.optimizers.Adam(), "Keras Lamb": keras.optimizers.Lamb()}
    rows = [("Adam", {}, "Keras Adam", 1.0), ("LAMB", {}, "Keras Lamb", 1.0)]
    compare("many", lambda optimizer: steps.dense(optimizer, MANY), references, rows, repeats=9)


def compiled():
    references = {"Keras Adam": keras.optimizers.Adam(), "Keras Lamb": keras.optimizers.Lamb()}
    rows = [("Adam", {}, "Keras Adam", 1.05), ("LAMB", {}, "Keras Lamb", 1.05)]
    compare("large in XLA", lambda optimizer: steps.dense(optimizer, LARGE, True), references, rows)


def table():
    references = {"Keras Adam": keras.optimizers.Adam(), "Keras Adam, decay and clip": keras.optimizers.Adam(**HEAVY)}
    rows = [(name, {}, "Keras Adam", 0.01) for name in ("LazyAdam", "NovoGrad")]
    rows += [(name, HEAVY, "Keras Adam, decay and clip", 0.01) for name in ("LazyAdam", "NovoGrad")]
    compare("table", steps.table, references, [*rows, ("Adam", {}, "Keras Adam", 0.5)], rounds=5)
    times = medians({rows: steps.table(ours("LazyAdam", "keras3"), rows) for rows in (10**6, 10**5)}, repeats=30)
    report("table: LazyAdam, 1,000,000 rows / 100,000", *times.values(), 1.3)


def _first_step(optimizer, shapes):
    kernel.compiled.cache_clear()
    step = steps.dense(optimizer, shapes)
    return seconds(step), step


def first():
    _first_step(ours("Signum", "keras3"), [(3,)])  # Starts XLA and Grappler, so that no candidate pays for that.
    theirs, _ = _first_step(keras.optimizers.Adam(), LARGE)
    for host in HOSTS:
        report(
            f"large, first step: {host} Adam / Keras Adam", _first_step(ours("Adam", host), LARGE)[0], theirs, 0.8, "s "
        )


def scaling():
    for label, small, big in (
        ("weights", transformer(6, 162), LARGE),
        ("variables", transformer(6, 32), transformer(60, 32)),
    ):
        (big_first, big_step), (small_first, small_step) = (
            _first_step(ours("Adam", "keras3"), s) for s in (big, small)
        )
        report(f"ten times the {label}: step", *medians({"big": big_step, "small": small_step}).values(), 11)
        report(f"ten times the {label}: first step", big_first, small_first, 11, "s ")


def _peak_megabytes(step):
    """How far a step raises the memory that TensorFlow's allocator has handed out."""
    step(), step()
    tf.config.experimental.reset_memory_stats("CPU:0")
    before = tf.config.experimental.get_memory_info("CPU:0")["current"]
    step()
    return (tf.config.experimental.get_memory_info("CPU:0")["peak"] - before) / 2**20


def memory():
    # Only this allocator keeps statistics. It is chosen at start-up, and would change the other sections' times.
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true"}
    subprocess.run([sys.executable, "-c", f"import {__name__} as t; t.report_peaks()"], env=environment, check=True)


def report_peaks():
    for name in ("Adam", "NovoGrad", "LAMB"):
        peak = _peak_megabytes(steps.dense(ours(name, "keras3", **HEAVY), LARGE))
        report(f"large, peak memory: {name} / largest variable", peak, 4, 2, "MB")
    for name, target in (("LazyAdam", 0.1), ("Adam", 2)):
        report(
            f"table, peak memory: {name} / table",
            _peak_megabytes(steps.table(ours(name, "keras3", **HEAVY))),
            244,
            target,
            "MB",
        )


def importing():
    program = (
        "import time, tensorflow, keras; t = time.perf_counter(); import tfa_optreg; print(time.perf_counter() - t)"
    )
    times = [
        float(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout) for _ in range(3)
    ]
    report("import tfa_optreg / 0.2 s", np.median(times), 0.2, 1, "s ")


def _transformer_model():
    tokens = keras.Input((16, 256))
    x = tokens
    for _ in range(4):
        x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 64)(x, x))
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(256)(keras.layers.Dense(1024, "relu")(x)))
    return keras.Model(tokens, keras.layers.Dense(1)(keras.layers.GlobalAveragePooling1D()(x)))


def _embedding_model():
    layers = [keras.layers.Embedding(1_000_000, 64), keras.layers.Flatten(), keras.layers.Dense(64, "relu")]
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
            epochs[model] = lambda m=model, x=x, batch=batch: m.fit(x, np.ones((len(x), 1)), batch, verbose=0)
        report(f"fit epoch, {title}: {name} / Keras Adam", *medians(epochs, rounds=5, repeats=2).values())


def addons():
    """Needs TensorFlow 2.15 and tensorflow-addons."""
    import tensorflow_addons

    import tfa_optreg

    required = {"AdamW": (1e-4,), "SGDW": (1e-4, 0.01, 0.9), "ConditionalGradient": (0.99,)}
    shared = [name for name in tfa_optreg.list_optimizers() if hasattr(tensorflow_addons.optimizers, name)]
    for title, make_step in (("large", lambda optimizer: steps.dense(optimizer, LARGE)), ("table", steps.table)):
        for name in shared:
            if (title, name) != ("table", "COCOB"):  # Addons refuses sparse gradients there.
                classes = [getattr(package.optimizers, name) for package in (tfa_optreg, tensorflow_addons)]
                times = medians({cls: make_step(cls(*required.get(name, ()))) for cls in classes}, rounds=3)
                report(f"{title}: {name} / Addons'", *times.values(), 1.0)
