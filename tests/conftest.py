import gc
import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import sampling

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

if importlib.util.find_spec("tensorflow"):
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


def pytest_addoption(parser):
    group = parser.getgroup("grids", "sampling the tests that are marked `grid`")
    group.addoption("--whole", action="store_true", help="run every case of each grid")
    group.addoption("--seed", default="0", help="draw another sample")
    group.addoption("--at-most", type=int, metavar="N", help="run at most N cases of each grid")


@pytest.hookimpl(tryfirst=True)  # Before `-m` and `-k`, so that they do not change the sample.
def pytest_collection_modifyitems(config, items):
    if config.option.whole:
        return
    left_out = sampling.left_out(items, config.option.seed, config.option.at_most)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def pytest_collection_finish():
    """Spares each later collection of garbage a walk through all that the frameworks imported."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def undo_registrations():
    import tfa_optreg as tfa

    with tfa.temporary_registrations():
        yield


@pytest.fixture
def without_loops():
    """As on a machine that has no native loops, where XLA takes their place."""
    from tests import support

    with support.without("loops"):
        yield


@pytest.fixture
def by_xla():
    """Has XLA take the steps on TensorFlow, and fails the test unless it took one."""
    from tests import support

    with support.by_xla():
        yield


@pytest.fixture(scope="session")
def mirrored():
    """One strategy for the whole process: several give false errors from their collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
