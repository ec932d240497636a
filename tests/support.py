"""Lets one test run on every host."""

import contextlib
import os
import pkgutil
import subprocess
import sys
import textwrap
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import keras
import numpy as np
import pytest

import tfa_optreg as tfa
from tests.fixtures import models
from tfa_optreg import hosts
from tfa_optreg.registry import names

ROOT = Path(__file__).parents[1]
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
if ON_TENSORFLOW:
    import tensorflow as tf

    HOSTS = list(hosts.NAMES if hosts.is_keras3(keras) else hosts.NAMES[1:])
    hosts.load("keras2")
else:
    HOSTS = ["keras3"]
KERAS_HOSTS = [host for host in HOSTS if host != "v1"]
NEW_HOSTS = [host for host in HOSTS if host.startswith("keras")]
RULES = {entry.name: entry.registered for entry in names.entries() if entry.is_rule}

HAS_LOOPS = ON_TENSORFLOW and sys.platform == "linux" and bool(find_spec("llvmlite"))
needs_loops = pytest.mark.skipif(not HAS_LOOPS, reason="needs TensorFlow on Linux, and llvmlite")
needs_tensorflow = pytest.mark.skipif(not ON_TENSORFLOW, reason="needs the TensorFlow backend")
needs_keras3 = pytest.mark.skipif("keras3" not in HOSTS, reason="needs Keras 3")
SLOW_ONCE = [pytest.mark.slow, pytest.mark.once]


def slow_after_the_first(hosts):
    """Runs a test on each host. All but the first are slow, and CI runs those only once."""
    others = [pytest.param(host, marks=SLOW_ONCE) for host in hosts[1:]]
    return pytest.mark.parametrize("host", [hosts[0], *others])


def as_numpy(value):
    return hosts.load(HOSTS[0]).backend.numpy(value)


def space(host):
    return getattr(tfa.optimizers, host)


def library(host):
    return hosts.keras("keras2" if host == "v1" else host).library


def stock(host):
    return library(host).optimizers.legacy if host == "legacy" else library(host).optimizers


def make(name, host, **arguments):
    """Our own optimizer of that name, even where the host has one too."""
    return tfa.create_optimizer(f"tfa_optreg>{name}", host=host, **arguments)


def variable(host, value, path="w", **more):
    value = value if isinstance(value, np.ndarray) else np.asarray(value, "float32")
    if host != "keras3":
        return tf.Variable(value, name=path, **more)
    layer, _, name = path.rpartition("/")
    with keras.name_scope(layer or "layer"):
        return keras.Variable(value, name=name, dtype=value.dtype.name, **more)


def variables(host, values, paths=None):
    return [
        variable(host, value, path)
        for value, path in zip(values, paths or "abcdefghij", strict=False)
    ]


def tensor(gradient):
    """An array as a tensor, and a pair (values, rows) as a sparse gradient."""
    if isinstance(gradient, tuple):
        return tf.IndexedSlices(
            tf.convert_to_tensor(gradient[0]), tf.convert_to_tensor(gradient[1])
        )
    if gradient is None or not isinstance(gradient, np.ndarray | list | float):
        return gradient
    gradient = gradient if isinstance(gradient, np.ndarray) else np.asarray(gradient, "float32")
    return tf.constant(gradient) if ON_TENSORFLOW else keras.ops.convert_to_tensor(gradient)


def step(optimizer, gradients, weights, **more):
    optimizer.apply_gradients(list(zip(map(tensor, gradients), weights, strict=True)), **more)


def values(weights):
    return [as_numpy(weight) for weight in weights]


def state(optimizer):
    found = optimizer.variables
    return values(found() if callable(found) else found)


def densified(gradient, shape):
    dense = np.zeros(shape, gradient[0].dtype)
    np.add.at(dense, gradient[1], gradient[0])
    return dense


def assert_same(actual, expected):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(one, other)


def assert_close(actual, expected, tolerance=1e-5):
    assert len(actual) == len(expected)
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, equal_nan=False)


def small_model(host, optimizer=None, **compile_arguments):
    """`optimizer` may be a function of the model."""
    model = models.small(library(host))
    if optimizer is not None:
        model.compile(
            optimizer(model) if callable(optimizer) else optimizer, "mse", **compile_arguments
        )
    return model


X, Y, fit = models.X, models.Y, models.fit


def run_python(*arguments, check=True, cwd=ROOT, timeout=600, **environment):
    """Runs Python in a fresh process. A single argument is a program's text."""
    arguments = (
        ["-c", textwrap.dedent(arguments[0])] if len(arguments) == 1 else list(map(str, arguments))
    )
    paths = [
        str(ROOT),
        str(ROOT / "tests/startup"),
        *environment.pop("PYTHONPATH", "").split(os.pathsep),
        *sys.path[1:],
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **environment}
    done = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=cwd,
        env=environment,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done


# Engines. Tests that ask for one, or ask which one ran, know the package's inside only from here.

_ENGINES = {"plain": "tfa_optreg.step.step.PlainEngine"}
if ON_TENSORFLOW:
    _ENGINES["loops"] = "tfa_optreg.backends.tensorflow.native.engine.LoopsEngine"
    _ENGINES["rows"] = "tfa_optreg.backends.tensorflow.sparse.RowsEngine"
    _ENGINES["xla"] = "tfa_optreg.backends.tensorflow.xla.XlaEngine"
if keras.backend.backend() == "torch":
    _ENGINES["fused"] = "tfa_optreg.backends.torch.engines.TorchFusedEngine"
if not ON_TENSORFLOW:  # There, XLA's engine stacks.
    _ENGINES["stacked"] = "tfa_optreg.step.stacks.StackedEngine"


class EnginesUsed(NamedTuple):
    """The names of the engines that ran any task, and of those that ran a rule's update."""

    at_all: set
    for_updates: set


def _is_update(job):
    name = getattr(job.task, "__name__", type(job.task).__name__)
    return "update" in name.lower()  # Also where metrics or an average are taken along.


@contextlib.contextmanager
def engines_used():
    """Gives an `EnginesUsed`, which fills up while the block runs."""
    used = EnginesUsed(set(), set())

    def watched(name, original):
        def run(self, job, *more):
            used.at_all.add(name)
            if _is_update(job):
                used.for_updates.add(name)
            return original(self, job, *more)

        return run

    with contextlib.ExitStack() as patches:
        for name, path in _ENGINES.items():
            engine = pkgutil.resolve_name(path)
            patches.enter_context(mock.patch.object(engine, "run", watched(name, engine.run)))
        yield used


@contextlib.contextmanager
def without(*names):
    """These engines, as far as this backend has them, accept nothing while the block runs."""
    with contextlib.ExitStack() as patches:
        for name in _ENGINES.keys() & names:
            engine = pkgutil.resolve_name(_ENGINES[name])
            patches.enter_context(mock.patch.object(engine, "accepts", lambda *_: False))
        yield


@contextlib.contextmanager
def by_xla(is_asked=True):
    """On TensorFlow, XLA takes the place of native loops, and must take some update."""
    if not (is_asked and ON_TENSORFLOW):
        yield
        return
    with without("loops"), engines_used() as used:
        yield
    assert "xla" in used.for_updates, used
