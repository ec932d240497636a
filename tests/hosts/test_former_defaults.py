"""A released run goes on with the defaults that it had, and a new run has the present ones."""

import shutil

import numpy as np
import pytest

from tests import support
from tests.support import assert_close, keras

if "keras3" not in support.HOSTS:
    pytest.skip("needs Keras 3", allow_module_level=True)

from tests.fixtures import record_former_defaults as recorded


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("former")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/former-defaults.zip", path)
    return path


def loaded(case, path):
    if path.suffix == ".keras":
        return keras.models.load_model(path)
    model = recorded.compiled(case)
    model.load_weights(path)
    return model


@pytest.mark.parametrize("route", recorded.ROUTES)
@pytest.mark.parametrize("case", recorded.CASES)
def test_a_released_run_goes_on_as_it_was_and_also_once_it_is_saved_again(
    case, route, folder, tmp_path
):
    model = loaded(case, folder / f"{case}{route}")
    recorded.train(model, [1])
    model.save(tmp_path / "again.keras")
    again = loaded(case, tmp_path / "again.keras")
    expected = np.load(folder / "expected.npz")[case]
    assert_close([recorded.train(model, [2]), recorded.train(again, [2])], [expected] * 2, 1e-4)


def test_a_new_run_keeps_the_present_defaults_through_a_file(tmp_path):
    model = recorded.compiled("clipped")
    recorded.train(model, [0])
    model.save(tmp_path / "new.keras")
    again = loaded("clipped", tmp_path / "new.keras")
    assert_close([recorded.train(again, [1])], [recorded.train(model, [1])])


def test_a_new_run_from_released_weights_has_the_present_defaults(folder):
    model = recorded.compiled("lars")
    model.add(keras.layers.Dense(2))
    model.compile(recorded.CASES["lars"](), "mse")
    with pytest.warns(UserWarning):
        model.load_weights(folder / "lars.weights.h5", skip_mismatch=True)
    recorded.train(model, [1])
    assert np.linalg.norm(support.as_numpy(model.layers[-1].bias)) == pytest.approx(0.001, rel=1e-3)


def test_format_1_shows_by_muon_s_slots_that_a_token_was_a_matrix():
    zeros = np.zeros((2, 2, 3), "float32")
    token, kernel = support.variables("keras3", zeros, ["vit/tokens", "dense/kernel"])
    optimizer = support.make("Muon", "keras3")
    optimizer.build([token, kernel])
    momentum = np.ones((2, 3), "float32")
    optimizer.set_weights([np.int64(5), np.float32(0.1), momentum, 2 * momentum])
    assert optimizer.get_slot_names() == ["m"]
    assert_close(support.values([optimizer.get_slot(token, "m")]), [momentum])
