import importlib.util
import os

import pytest
from hypothesis import HealthCheck, settings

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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that fits or distributes takes the first host in the quick run.

    It takes the others in the slow one.
    """
    from tests.support import HOSTS

    for item in items:
        host = getattr(item, "callspec", None) and item.callspec.params.get("host")
        is_heavy = {"fit", "mirrored", "trained", "reloaded"} & {
            *item.function.__code__.co_names,
            *item.fixturenames,
        }
        if is_heavy and host in HOSTS[1:]:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def undo_registrations():
    import tfa_optreg as tfa

    with tfa.temporary_registrations():
        yield


@pytest.fixture(autouse=True)
def compile_only_where_asked(request, monkeypatch):
    """XLA would take most of a small test's time, so it is on only where a mark asks for it.

    Under the mark `xla`, native loops are off, or they would take its place.
    """
    is_as_shipped = "cluster" in request.keywords or "as_shipped" in request.keywords
    if is_as_shipped or not importlib.util.find_spec("tensorflow"):
        return
    if "xla" in request.keywords:
        monkeypatch.setattr("tfa_optreg.hosts.loops.op", lambda: None)
    else:
        monkeypatch.setattr("tfa_optreg.hosts.devices.xla_works", lambda _: False)


@pytest.fixture(scope="session")
def mirrored():
    """One strategy for the whole process: several give false errors from their collectives."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
