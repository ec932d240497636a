"""Importing the package harms no program.

A private name that is missing costs only its own feature.
"""

import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, ON_TENSORFLOW, keras, library, make, small_model, space, step
from tfa_optreg import private
from tfa_optreg.hosts import estimators, patches

MAIN = HOSTS[0]
ON_KERAS3 = MAIN == "keras3"


def trained(host, optimizer):
    """A model after one step, which is taken without the cost of tracing."""
    model = small_model(host, optimizer)
    step(
        model.optimizer,
        [np.ones(weight.shape, "float32") for weight in model.weights],
        model.weights,
    )
    return model


def load_weights(folder):
    model = trained(MAIN, space(MAIN).Adam())
    model.save_weights(f"{folder}/m.weights.h5")
    model.load_weights(f"{folder}/m.weights.h5")


def load_format_1(folder):
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-1.zip", folder)
    keras.models.load_model(f"{folder}/keras3-novograd.keras")


def wrap_stock(host):
    return lambda _: trained(
        host, space(host).Lookahead(support.stock(host).Adam())
    ).optimizer.get_weights()


def use_stock_averages(_):
    model = trained(MAIN, space(MAIN).Lookahead(support.stock(MAIN).Adam(use_ema=True)))
    model.optimizer.finalize_variable_values(model.weights)


def legacy_step(_):
    optimizer, weight = space("legacy").SGD(), support.variable("legacy", [1.0])
    support.tf.function(lambda: step(optimizer, [[1.0]], [weight]), autograph=False)()


def step_under(strategy):
    def use(_):
        with strategy.scope():
            optimizer, weight = space(MAIN).SGD(), support.variable(MAIN, [1.0])
        strategy.run(lambda: step(optimizer, [[1.0]], [weight]))

    return use


def export(folder):
    module = support.tf.Module()
    module.optimizer = trained(MAIN, space(MAIN).Adam()).optimizer
    support.tf.saved_model.save(module, str(folder))


def with_strategy(name, action):
    """Runs an action while TensorFlow seems to be under a strategy that needs a cluster."""

    def use(_):
        with pytest.MonkeyPatch.context() as patch:
            strategy = object.__new__(getattr(support.tf.distribute, name))
            patch.setattr(support.tf.distribute, "get_strategy", lambda: strategy)
            action(tfa.hosts.load(MAIN).backend)

    return use


def copies_on_a_server(backend):
    wrapper = private.find(support.tf, "python.distribute.ps_values.CachingVariable")
    backend.copies(wrapper(support.tf.Variable(1.0)))


def uses():
    """For each private name, a use of the feature that needs it."""
    h5_module = tfa.hosts.keras(MAIN).h5_module
    found = {
        "saving.saving_lib._load_state": load_weights,
        f"{h5_module}.save_optimizer_weights_to_hdf5_group": lambda _: patches._patch_h5(
            tfa.hosts.keras(MAIN)
        ),
        f"{h5_module}.save_attributes_to_hdf5_group": lambda f: small_model(MAIN, "Yogi").save(
            f"{f}/m.h5"
        ),
        "_flatten_layers": lambda _: trained(MAIN, space(MAIN).Muon()),
        "_learning_rate": wrap_stock(MAIN),
        "_var_key": wrap_stock(MAIN),
        "_model_variables_moving_average": use_stock_averages,
        "_save_model": lambda folder: tfa.callbacks.AverageModelCheckpoint(
            False, f"{folder}/m.keras"
        ),
        "_apply_weight_decay": lambda _: space(MAIN).extend_with_decoupled_weight_decay(
            support.stock(MAIN).SGD
        )(0.1),
    }
    if ON_KERAS3:
        found["optimizers.ALL_OBJECTS_DICT"] = lambda _: tfa.hosts.keras(MAIN).name_table()
        found["_h5_entry_group"] = load_format_1
        found["_trainable_variables_indices"] = wrap_stock(MAIN)
    if not ON_TENSORFLOW:
        return found | {
            "backend.common.stateless_scope.in_stateless_scope": lambda _: (
                trained(MAIN, "Yogi").optimizer.lr
            )
        }
    found |= dict.fromkeys(private.NEEDED["A legacy optimizer"], legacy_step)
    found |= dict.fromkeys(
        private.NEEDED["Saving an optimizer in a tf.train.Checkpoint or a SavedModel"], export
    )
    found |= dict.fromkeys(
        ("_create_all_weights", "_slots", "optimizers.legacy.optimizer_v2._var_key"),
        wrap_stock("legacy"),
    )
    servers = with_strategy("ParameterServerStrategy", copies_on_a_server)
    workers = with_strategy(
        "MultiWorkerMirroredStrategy", lambda backend: backend.filling(0, (), "int8")
    )
    return found | {
        **dict.fromkeys(private.NEEDED["Training with parameter servers"], servers),
        **dict.fromkeys(ESSENTIAL, lambda _: trained(MAIN, "Yogi")),
        "_variable_creator_scope": workers,
        "_index_dict": wrap_stock("keras2"),
        private.LEGACY_LOSS_SCALER: lambda _: patches._patch_wrappers(tfa.hosts.keras("keras2")),
        "optimizers.convert_to_legacy_optimizer": lambda _: estimators.stock_legacy_twin(
            library("keras2").optimizers.SGD()
        ),
        "python.eager.context.eager_mode": lambda _: estimators.stock_legacy_twin(
            library("keras2").optimizers.SGD()
        ),
        "python.distribute.values_util.get_current_replica_id_as_int": step_under(
            support.tf.distribute.OneDeviceStrategy("CPU:0")
        ),
    }


ESSENTIAL = (
    "python.distribute.distribute_utils.value_container",
    "python.ops.control_flow_util.GraphOrParentsInXlaContext",
)
USES = uses()

# These have tests of their own below, or belong to the other Keras or the other backends.
ELSEWHERE = {
    "_trainable_variables",
    "__internal__.tracking.Trackable",
    "python.framework.config.is_op_determinism_enabled",
    *private.NEEDED["Running a step as a native loop"],
    "backend.common.stateless_scope.in_stateless_scope",
    "saving.legacy.hdf5_format.save_optimizer_weights_to_hdf5_group",
    "saving.legacy.hdf5_format.save_attributes_to_hdf5_group",
}


@pytest.fixture
def rename(monkeypatch):
    """Makes a name missing for us, while its library goes on working."""
    lookup = private.lookup

    def renamed(missing):
        monkeypatch.setattr(
            private,
            "lookup",
            lambda owner, name: lookup(owner, name + "_renamed" * (name == missing)),
        )
        private.optional.cache_clear()

    space(MAIN).SGD()  # The patches are made once, and must not be made without the name.
    yield renamed
    private.optional.cache_clear()


@pytest.mark.parametrize("name", USES)
def test_a_missing_name_fails_its_own_feature_and_names_the_version(name, rename, tmp_path):
    rename(name)
    with pytest.raises(
        Exception,
        match=rf"on (Keras|TensorFlow) \d+\.\d+.*lacks the private name {re.escape(name)}\.",
    ):
        USES[name](tmp_path)
    if name not in ESSENTIAL and "stateless" not in name:
        weight = support.variable(MAIN, [1.0])
        step(make("NovoGrad", MAIN, lr=0.5), [[1.0]], [weight])
        assert support.values([weight])[0] == pytest.approx(0.5)


@support.needs_tensorflow
@support.needs_keras3
def test_every_needed_name_has_a_test():
    assert {name for names in private.NEEDED.values() for name in names} == USES.keys() | ELSEWHERE


@support.needs_tensorflow
@pytest.mark.usefixtures("without_loops")
def test_steps_go_on_without_the_names_that_only_compiling_needs(rename):
    def moved():
        weight = support.variable(MAIN, np.ones((16, 64), "float32"))
        step(
            make("Lion", MAIN, lr=0.5, state_dtype="bfloat16"),
            [np.ones((16, 64), "float32")],
            [weight],
        )
        return 1 - support.values([weight])[0]

    rename("python.framework.config.is_op_determinism_enabled")
    with pytest.warns(UserWarning, match=f"not compiled.*TensorFlow {support.tf.__version__}"):
        assert moved() == pytest.approx(0.5)


def test_whatever_goes_wrong_in_publishing_is_logged_and_not_raised(monkeypatch, caplog):
    monkeypatch.setattr(library(MAIN).utils, "register_keras_serializable", None)
    with caplog.at_level(logging.WARNING):
        tfa.registry.publish.publish()
    assert f"Keras {keras.__version__}" in caplog.text


PATCHED = """
import tfa_optreg as tfa, keras, numpy as np
def patched():
    owners = [
        *keras.Model.__mro__, keras.callbacks.CallbackList, *keras.optimizers.Optimizer.__mro__
    ]
    owners += [
        module for name, module in sys.modules.items() if name.startswith("keras.src.saving")
    ]
    found = [
        member for owner in owners for member in vars(owner).values()
        if isinstance(member, types.FunctionType)
    ]
    names = {member.__name__ for member in found if "tfa_optreg" in member.__code__.co_filename}
    return names - {"compile", "compile_from_config", "fit"}  # These are patched at import.
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("adam", "mse")
assert tfa.optimizers.Adam and tfa.list_optimizers() and not patched()
"""


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize("first", ['"Novograd"', "tfa.optimizers.NovoGrad()"])
def test_keras_is_patched_only_by_the_first_optimizer_which_still_learns_its_model(first):
    support.run_python(f"""import sys, types{PATCHED}
model.compile({first}, "mse", jit_compile=False)
assert patched() and not model.optimizer.jit_compile
model.optimizer.summary()
""")


@support.needs_keras3
@pytest.mark.slow
@pytest.mark.once
def test_a_keras_that_has_renamed_its_private_names_still_imports_and_trains(tmp_path):
    names = """
        ALL_OBJECTS_DICT _load_state _h5_entry_group save_optimizer_weights_to_hdf5_group
        _flatten_layers _var_key _trainable_variables _trainable_variables_indices
        _learning_rate _iterations _variables _inner_optimizers _model_variables_moving_average
        _save_model _apply_weight_decay _use_weight_decay _path _layout _value
    """
    pattern = re.compile(rf"\b({'|'.join(names.split())})\b")
    copy = shutil.copytree(Path(keras.__file__).parent, tmp_path / "keras")
    for file in copy.rglob("*.py"):
        if pattern.search(text := file.read_text(encoding="utf-8")):
            file.write_text(pattern.sub(r"\1_renamed", text), encoding="utf-8")
    program = f"""
        import sys; sys.path.insert(0, {str(tmp_path)!r})
        import warnings, tfa_optreg as tfa, keras, numpy as np, pytest
        assert keras.__file__.startswith(sys.path[0])
        model, x = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]), np.ones((4, 2))
        model.compile("adam", "mse")
        model.fit(x, x[:, :1], verbose=0)
        model.compile(tfa.optimizers.NovoGrad(), "mse")
        if keras.backend.backend() != "jax":
            model.fit(x, x[:, :1], verbose=0)
        with pytest.raises(RuntimeError, match=f"stateless_apply .* Keras {{keras.__version__}}"):
            model.optimizer.stateless_apply([], [], [])
        model.save({str(tmp_path / "m.keras")!r})
        keras.models.load_model({str(tmp_path / "m.keras")!r}, compile=False)
        with pytest.raises(ValueError, match=f"Loading .* Keras {{keras.__version__}}"):
            keras.models.load_model({str(tmp_path / "m.keras")!r})
    """
    assert (
        f"by its name does not work with tfa_optreg on Keras {keras.__version__}"
        in support.run_python(program).stderr
    )
