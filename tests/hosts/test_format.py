"""Files saved by a release open in every later one, on every backend."""

import json
import shutil

import numpy as np
import pytest

from tests import support
from tests.fixtures import models
from tests.hosts import test_saving
from tests.support import KERAS_HOSTS, ON_TENSORFLOW, assert_close, needs_tensorflow, space


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("format")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-1.zip", path)
    return path


@pytest.mark.parametrize(
    ("host", "route"),
    [
        (host, route)
        for host in KERAS_HOSTS
        for route in test_saving.ROUTES[host]
        if route in (".keras", ".h5") or (route == ".checkpoint" and ON_TENSORFLOW)
    ],
)
@pytest.mark.parametrize("kind", test_saving.OPTIMIZERS)
def test_a_released_file_resumes(host, route, kind, folder):
    if kind == "wrapped" and not ON_TENSORFLOW:
        pytest.skip("its embedding is trained lazily, which needs sparse gradients")
    model = test_saving.load(host, kind, f"{folder}/{host}-{kind}{route}")
    models.fit(model, 2)
    assert_close([models.flat(model)], [np.load(folder / "expected.npz")[f"{host}-{kind}"]], 1e-4)


@needs_tensorflow
def test_a_released_v1_checkpoint_resumes(folder):
    from tests.hosts.test_graphs import ROWS, graph_run

    resumed = graph_run(space("v1").NovoGrad(0.1), ROWS[2:], restore=f"{folder}/v1")
    assert_close(resumed[:1], [np.load(folder / "expected.npz")["v1"]])


@needs_tensorflow
def test_every_rule_keeps_its_config_keys_and_slots(folder):
    for name, saved in json.loads((folder / "layouts.json").read_text()).items():
        optimizer = (
            support.library("keras2").utils.get_registered_object(f"tfa_optreg>{name}").from_config(saved["config"])
        )
        optimizer.build(support.small_model("keras2").trainable_variables[1:3])
        assert [variable.name for variable in optimizer.variables] == saved["state"]
