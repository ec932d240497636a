"""One step, against Keras's and Addons' optimizers."""

import functools

import keras

import tfa_optreg as tfa
from benchmarks import steps
from benchmarks.steps import ours
from benchmarks.workloads import LARGE, MANY, medians, report

on_large = functools.partial(steps.dense, shapes=LARGE)
on_many = functools.partial(steps.dense, shapes=MANY)


def fused(name, **arguments):
    """tf-keras's legacy class, which calls a C++ kernel."""
    return getattr(tfa.backends.keras2_library().optimizers.legacy, name)(**arguments)


def compare(title, make_step, references, rows, **timing):
    """`rows` lists (our optimizer, its arguments, a reference's name, the target)."""
    candidates = {name: make_step(optimizer) for name, optimizer in references.items()}
    labels = [
        " ".join([name, *(f"{key}={value}" for key, value in arguments.items())])
        for name, arguments, _, _ in rows
    ]
    for label, (name, arguments, _, _) in zip(labels, rows, strict=True):
        candidates[label] = candidates.get(label) or make_step(ours(name, **arguments))
    times = medians(candidates, **timing)
    for label, (_, _, reference, target) in zip(labels, rows, strict=True):
        report(f"{title}: {label} / {reference}", times[label], times[reference], target)


def large():
    references = {"Keras Adam": keras.optimizers.Adam(), "fused Adam": fused("Adam")}
    rows = [
        ("Adam", {}, "Keras Adam", None),
        ("Adam", {}, "fused Adam", 0.8),
        ("NovoGrad", {}, "fused Adam", 0.8),
        ("Yogi", {}, "fused Adam", 0.8),
        ("Lion", {}, "fused Adam", 0.65),
        ("Adam", {"weight_decay": 0.01, "clipvalue": 5.0, "use_ema": True}, "fused Adam", 1.0),
        ("Adam", {"state_dtype": "bfloat16"}, "fused Adam", 0.9),
        ("Adam", {"state_dtype": "int8"}, "fused Adam", 1.4),
    ]
    compare("large", on_large, references, rows)


def everyday():
    for name in ("SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "Ftrl"):
        arguments = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
        references = {f"fused {name}": fused(name, **arguments)}
        compare("large", on_large, references, [(name, arguments, f"fused {name}", 1.0)], rounds=5)


def muon():
    # Keras gives Muon's step to matrices alone, as we do.
    rows = [
        ("Muon", {}, "Keras Muon", 0.55),
        ("Muon", {"ns_dtype": "bfloat16"}, "Keras Muon", None),
    ]
    references = {"Keras Muon": keras.optimizers.Muon(ns_steps=5)}
    compare("large", on_large, references, rows, rounds=3, repeats=2)


def many():
    references = {
        "fused Adam": fused("Adam"),
        "Keras Adam": keras.optimizers.Adam(),
        "Keras Lamb": keras.optimizers.Lamb(),
    }
    rows = [
        ("Adam", {}, "fused Adam", 0.8),
        ("Adam", {}, "Keras Adam", 1.0),
        ("LAMB", {}, "Keras Lamb", 1.0),
    ]
    compare("many", on_many, references, rows, repeats=9)


def compiled():
    references = {
        "Keras Adam": keras.optimizers.Adam(),
        "Keras Adam with EMA": keras.optimizers.Adam(use_ema=True),
        "Keras ScheduleFreeAdamW": keras.optimizers.ScheduleFreeAdamW(),
    }
    rows = [
        ("Adam", {}, "Keras Adam", 1.1),
        ("Adam", {"use_ema": True}, "Keras Adam with EMA", 1.1),
        ("ScheduleFreeAdamW", {}, "Keras ScheduleFreeAdamW", 1.1),
    ]
    compare("large in XLA", functools.partial(on_large, jit_compile=True), references, rows)
    candidates = {
        rows: steps.table(tfa.optimizers.Lookahead(ours("LazyAdam"), 10**6), rows, True)
        for rows in (10**6, 10**5)
    }
    label = "table in XLA: Lookahead(LazyAdam), 1,000,000 rows / 100,000"
    report(label, *medians(candidates).values(), 1.3)


def table():
    rows = [(name, {}, "fused Adagrad", 0.5) for name in ("LazyAdam", "RowwiseAdagrad", "Adagrad")]
    compare("table", steps.table, {"fused Adagrad": fused("Adagrad")}, rows, repeats=30)
    rows = [("LazyAdam", {}, "Keras Adam", None)]
    compare("table", steps.table, {"Keras Adam": keras.optimizers.Adam()}, rows, rounds=3)


def addons():
    """Needs TensorFlow 2.15 and tensorflow-addons."""
    from tensorflow_addons import optimizers as theirs

    required = {"AdamW": (1e-4,), "SGDW": (1e-4, 0.01, 0.9), "ConditionalGradient": (0.99,)}
    shared = [name for name in tfa.list_optimizers() if hasattr(theirs, name)]
    for title, make_step in (("large", on_large), ("table", steps.table)):
        for name in shared:
            if (title, name) == ("table", "COCOB"):
                continue  # Addons refuses sparse gradients there.
            arguments = required.get(name, ())
            candidates = {
                "ours": make_step(getattr(tfa.optimizers, name)(*arguments, jit_compile="native")),
                "theirs": make_step(getattr(theirs, name)(*arguments)),
            }
            report(f"{title}: {name} / Addons'", *medians(candidates, rounds=5).values(), 0.8)
