"""Files saved by a release open in every later one, on every backend."""

import json
import pickle
import shutil

import numpy as np
import pytest

from tests import support
from tests.fixtures import (
    models,
    record_format_2,
    record_format_2_pickles,
    record_format_2_soap,
    record_format_3,
    record_format_3_cases,
    record_format_3_objects,
    record_layouts,
)
from tests.fixtures import record_format_cases as cases
from tests.hosts import test_saving
from tests.support import KERAS_HOSTS, ON_TENSORFLOW, assert_close, needs_tensorflow, space


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("format")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-1.zip", path)
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-1-cases.zip", path / "cases")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-2.zip", path / "2")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-2-soap.zip", path / "soap")
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-3-cases.zip", path / "3")
    return path


def load(model, library, path):
    """The model with the file's state, and a checkpoint's status."""
    if path.endswith(".weights.h5"):
        model.load_weights(path)
    elif path.endswith((".keras", ".h5")):
        model = library.models.load_model(path)
    elif path.endswith(".checkpoint"):
        return model, support.tf.train.Checkpoint(
            weights=model.weights, optimizer=model.optimizer
        ).read(path)
    else:
        arrays = list(np.load(path).values())
        model.set_weights(arrays[: len(model.weights)])
        model.optimizer.set_weights(arrays[len(model.weights) :])
    return model, None


@pytest.mark.parametrize(
    ("host", "route"),
    [
        pytest.param(host, route, marks=[pytest.mark.slow] * (host != KERAS_HOSTS[0]))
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
    if route != ".checkpoint":
        assert not model.optimizer.get_config().get("stochastic_rounding")


@needs_tensorflow
def test_a_released_v1_checkpoint_resumes(folder):
    from tests.hosts.test_graphs import ROWS, graph_run

    resumed = graph_run(space("v1").NovoGrad(0.1), ROWS[2:], restore=f"{folder}/v1")
    assert_close(resumed[:1], [np.load(folder / "expected.npz")["v1"]])


@needs_tensorflow
def test_every_rule_keeps_its_config_keys_and_slots(folder):
    for name, saved in json.loads((folder / "layouts.json").read_text()).items():
        optimizer = (
            support.library("keras2")
            .utils.get_registered_object(f"tfa_optreg>{name}")
            .from_config(saved["config"])
        )
        optimizer.build(support.small_model("keras2").trainable_variables[1:3])
        assert [variable.name for variable in optimizer.variables][: len(saved["state"])] == saved[
            "state"
        ]


@pytest.mark.parametrize(
    ("host", "case", "route"),
    [
        pytest.param(
            host,
            case,
            route,
            marks=[pytest.mark.slow] * (route != ".checkpoint" or host != KERAS_HOSTS[0]),
        )
        for host in KERAS_HOSTS
        for case in cases.CASES
        for route in cases.routes(case, host)
        if ON_TENSORFLOW or route != ".checkpoint"
        # Keras itself cannot resume its own optimizers by these routes.
        if (case, route) != ("extended_stock", ".weights.h5")
        and (host, case, route) != ("keras3", "extended_stock", ".h5")
    ],
)
@pytest.mark.slow
@pytest.mark.filterwarnings(
    "ignore:Loading the state of Muon. 3 variables have none", "ignore:learning_rate is a callable"
)
def test_a_released_case_resumes(host, case, route, folder):
    library, path = support.library(host), f"{folder}/cases/{host}-{case}{route}"
    if (host, case, route, library.__name__) == ("keras2", "muon", ".keras", "keras"):
        pytest.skip("Keras 2.15 cannot open a Functional model that tf-keras saved")
    model, status = load(cases.compiled(case, host, library), library, path)
    if (
        case == "muon"
    ):  # Its step on attention has been corrected since, and a bias now needs Adam's slots.
        saved = list(np.load(f"{folder}/cases/{host}-muon.npz").values())[len(model.weights) :]
        momentum = support.as_numpy(model.optimizer.get_slot(model.weights[1], "m"))
        assert any(np.array_equal(momentum, array) for array in saved) and momentum.any()
        assert (
            np.isfinite(models.fit(model).history["loss"]).all()
            and support.as_numpy(model.optimizer.iterations) == 8
        )
        return
    models.fit(model, 2)
    assert_close(
        [models.flat(model)], [np.load(folder / "cases/expected.npz")[f"{host}-{case}"]], 1e-4
    )
    if route == ".checkpoint" and case != "extended_stock":
        status.assert_consumed()


@pytest.mark.parametrize(
    ("host", "case", "route"),
    [
        pytest.param(
            host, case, route, marks=[pytest.mark.slow] * (route != ".h5" or host != KERAS_HOSTS[0])
        )
        for host in KERAS_HOSTS
        for case in record_format_2.CASES
        for route in record_format_2.routes(case, host)
        if ON_TENSORFLOW or route != ".checkpoint"
    ],
)
def test_a_file_of_format_2_resumes(host, case, route, folder):
    library = support.library(host)
    model, _ = load(
        record_format_2.compiled(case, host, library), library, f"{folder}/2/{host}-{case}{route}"
    )
    if (host, route) == ("legacy", ".npz"):
        model.optimizer.beta_1 = 0.5  # A legacy list holds no argument but the rate.
    models.fit(model)
    # A last bit that differs between versions can turn a rounding the other way.
    tolerance = 1e-5 if case == "groups" else 3e-4
    assert_close(
        [models.flat(model)], [np.load(folder / "2/expected.npz")[f"{host}-{case}"]], tolerance
    )


@pytest.mark.parametrize(
    ("host", "case", "route"),
    [
        pytest.param(
            host, case, route, marks=[pytest.mark.slow] * (route != ".h5" or host != KERAS_HOSTS[0])
        )
        for host in KERAS_HOSTS
        for case in record_format_2_soap.CASES
        for route in record_format_2.routes(case, host)
        if ON_TENSORFLOW or route != ".checkpoint"
    ],
)
def test_soap_s_packed_momentum_of_format_2_loads_whole(host, case, route, folder):
    library = support.library(host)
    model, _ = load(
        record_format_2_soap.compiled(case, host, library),
        library,
        f"{folder}/soap/{host}-{case}{route}",
    )
    build = model.optimizer._create_all_weights if host == "legacy" else model.optimizer.build
    build(model.trainable_variables)
    m, v = (
        support.as_numpy(model.optimizer.get_slot(model.get_layer("middle").kernel, name))
        for name in "mv"
    )
    saved_m, saved_v = np.load(folder / "soap/expected.npz")[f"{host}-{case}"]
    np.testing.assert_array_equal(m, saved_m)
    np.testing.assert_array_equal(v, saved_v)
    assert m.any() and v.any()


@pytest.mark.parametrize("host", support.HOSTS)
def test_a_released_pickle_resumes_and_a_new_one_has_its_names(host, tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-2-pickles.zip", tmp_path)
    optimizer = pickle.loads((tmp_path / f"{host}.pickle").read_bytes())
    recorded = np.load(tmp_path / f"{host}.npz")
    variables = support.variables(host, recorded["before"])
    assert_close(record_format_2_pickles.step(optimizer, variables), list(recorded["after"]))
    assert b"tfa_optreg.hosts.facade" in pickle.dumps(optimizer)


@pytest.mark.once
@support.needs_keras3
def test_other_released_pickles_open_before_the_package_is_imported():
    support.run_python(f"""
        import pathlib, pickle
        stored = pickle.loads(pathlib.Path({str(record_format_3_objects.PATH)!r}).read_bytes())
        import tfa_optreg as tfa

        assert stored["anatomy"] == tfa.Anatomy("matrix", None)
        assert isinstance(stored["result"], tfa.LbfgsResult) and stored["result"].loss == 0
        assert len(stored["range_test"].rates) == 20
        assert stored["rule"] == tfa.rules.LAMB(0.5, exclude_from_weight_decay=["bias", "@norms"])
        assert stored["transform"] == tfa.transforms.Cautious(
            only=["@matrices", ["dense", "kernel"]]
        )
        assert abs(float(stored["schedule"](5)) - 0.1) < 1e-7
        assert stored["extension"] is tfa.optimizers.DecoupledWeightDecayExtension
        assert stored["steered"].overrides[0][1] == {{"beta_1": 0.5}}
    """)


@support.needs_keras3
def test_a_file_of_format_3_resumes(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-3.zip", tmp_path)
    model = record_format_3.compiled()
    model.load_weights(tmp_path / "model.weights.h5")
    assert_close([record_format_3.train(model, [3])], [np.load(tmp_path / "expected.npy")])


def format_3_files():
    """Keras 2 misnames the class inside a loss scaler, so that `.h5` never opened."""
    for host in KERAS_HOSTS:
        for case in record_format_3_cases.CASES:
            has_every_route = case in record_format_3_cases.BY_EVERY_ROUTE
            for route in record_format_3_cases.routes(case, host) + [".pickle"] * has_every_route:
                is_quick = (host, case, route) == (KERAS_HOSTS[0], "overridden_rate", ".h5")
                never_opened = (host, case, route) == ("keras2", "scaled", ".h5")
                if (ON_TENSORFLOW or route != ".checkpoint") and not never_opened:
                    yield pytest.param(host, case, route, marks=[pytest.mark.slow] * (not is_quick))


@pytest.mark.parametrize(("host", "case", "route"), list(format_3_files()))
@pytest.mark.filterwarnings(
    "ignore:(Entry 0|The pattern 'absent').* matches no variable",
    "ignore:When the optimizer's config was saved, 'stem'",
)
def test_a_case_of_format_3_resumes_with_the_meaning_that_it_had(host, case, route, folder):
    library, path = support.library(host), folder / f"3/{host}-{case}{route}"
    if (host, case, library.__name__) == ("keras2", "scaled", "keras"):
        pytest.skip("Keras 2.15 cannot import the loss scaler that tf-keras saved")
    model = None
    if case in record_format_3_cases.BY_EVERY_ROUTE:
        model = record_format_3_cases.compiled(case, host, library)
    if route == ".pickle":
        weights, optimizer = pickle.loads(path.read_bytes())
        model.set_weights(weights)
        model.compile(optimizer, "mean_squared_error")
    else:
        model, _ = load(model, library, str(path))
    models.fit(model)
    expected = np.load(folder / "3/expected.npz")[f"{host}-{case}"]
    # Each backend rounds float16 products in its own way.
    tolerance = 2e-3 if case == "float16" else 1e-4
    assert_close([record_format_3_cases.flat(model)], [expected], tolerance)
    if case == "float16":
        assert not model.optimizer.stochastic_rounding


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.slow
def test_a_recipe_without_a_version_resumes_the_run_that_version_1_began(host, folder):
    model = record_format_3_cases.compiled("recipe", host, support.library(host))
    model.load_weights(str(folder / f"3/{host}-recipe.keras"))
    models.fit(model)
    expected = np.load(folder / "3/expected.npz")[f"{host}-recipe"]
    assert_close([record_format_3_cases.flat(model)], [expected], 1e-4)


@pytest.mark.parametrize("name", support.RULES)
def test_every_rule_has_a_record_of_its_format_and_keeps_to_it(name):
    recorded, present = (
        json.loads(record_layouts.FILE.read_text())[name],
        record_layouts.layout(name),
    )
    config = recorded.pop("config")
    # Only Keras 3 has loss_scale_factor.
    assert config.keys() - {"loss_scale_factor"} <= present.pop("config").keys()
    if name == "SOAP":  # Its record is of format 2, which packed the momentum too.
        whole = [array for array in recorded["float32"] if not array.startswith("v ")]
        recorded |= {
            "bfloat16": [*whole, "v@bfloat16 int16[16, 64]"],
            "int8": whole + recorded["int8"][-2:],
        }
    assert present == recorded
