import importlib.util
import shutil

import numpy as np
import pytest

from tests import support
from tests.fixtures import models, record_addons
from tests.support import NEW_HOSTS, assert_close, library, needs_tensorflow, space

FILES = support.ROOT / "tests/fixtures/addons.zip"
NAMES = [
    "NovoGrad",
    "NovoGrad-amsgrad",
    "LAMB",
    "RectifiedAdam",
    "AdaBelief",
    "Yogi",
    "LazyAdam",
    "AdamW",
    "SGDW",
    "ProximalAdagrad",
]
NAMES += ["ConditionalGradient", "COCOB", "Lookahead", "Lookahead-Adamax", "MovingAverage", "SWA"]
NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * (name not in ("NovoGrad-amsgrad", "Lookahead")))
    for name in NAMES
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("addons")
    shutil.unpack_archive(FILES, path)
    return path


def assert_continues(model, folder, name):
    models.fit(model, 2)
    if hasattr(model.optimizer, "assign_average_vars"):
        model.optimizer.assign_average_vars(model.weights)
    assert_close([models.flat(model)], [np.load(folder / "expected.npz")[name]], 5e-5)


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("name", NAMES)
def test_an_h5_model_continues(host, name, folder):
    model = library(host).models.load_model(str(folder / f"{name}.h5"))
    assert type(model.optimizer).__module__.startswith("tfa_optreg")
    assert "Addons" not in str(library(host).optimizers.serialize(model.optimizer))
    assert_continues(model, folder, name)


@needs_tensorflow
@pytest.mark.parametrize("stepped", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_continues(name, stepped, folder):
    model = models.small(library("legacy"), with_table=False)
    model.compile(record_addons.optimizers(space("legacy"), support.stock("legacy"))[name], "mse")
    if stepped:
        models.fit(model, steps_per_epoch=1)
    status = support.tf.train.Checkpoint(weights=model.weights, optimizer=model.optimizer).read(
        str(folder / name)
    )
    assert_continues(model, folder, name)
    status.assert_consumed()


@needs_tensorflow
@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_checkpoint_in_another_host_points_to_legacy(host, folder):
    weights = models.small(library("legacy"), with_table=False).weights
    with pytest.raises(ValueError, match=r"tfa_optreg\.optimizers\.legacy\.NovoGrad"):
        support.tf.train.Checkpoint(weights=weights, optimizer=space(host).NovoGrad()).read(
            str(folder / "NovoGrad")
        )


@pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_addons"), reason="needs the real Addons"
)
@pytest.mark.parametrize(
    "imports", ["tfa_optreg, tensorflow_addons", "tensorflow_addons, tfa_optreg"]
)
def test_a_real_addons_keeps_its_names(imports):
    support.run_python(f"""
        import tensorflow as tf, {imports}
        tfa_optreg.register_optimizer("other")(lambda learning_rate, hparams: None)
        assert tf.keras.utils.get_registered_object(
            "Addons>NovoGrad"
        ) is tensorflow_addons.optimizers.NovoGrad
    """)
