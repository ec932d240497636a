import copy
import importlib
import inspect
import pickle
import pydoc

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    NEW_HOSTS,
    assert_close,
    library,
    make,
    needs_tensorflow,
    space,
    step,
    values,
    variable,
)
from tfa_optreg import hosts
from tfa_optreg.hosts.facade import stepper_of

every_host = pytest.mark.parametrize("host", HOSTS)


@every_host
def test_classes_are_real_and_documented(host):
    cls = importlib.import_module(f"tfa_optreg.optimizers.{host}").NovoGrad
    assert issubclass(cls, hosts.load(host).base) and pickle.loads(pickle.dumps(cls)) is cls
    assert str(inspect.signature(cls)).startswith(
        "(learning_rate=0.001, beta_1=0.9, beta_2=0.999, epsilon=1e-07, weight_decay=0.0, "
        "grad_averaging=False, amsgrad=False, name='NovoGrad', *, variant='addons',"
    )
    assert (
        "grad_averaging=False" in pydoc.render_doc(cls)
        and "arxiv.org/abs/1905.11286" in cls.__doc__
    )


@every_host
def test_a_subclass_can_have_its_own_constructor(host):
    class Gentle(space(host).NovoGrad):
        def __init__(self, gentleness=10, **arguments):
            super().__init__(learning_rate=1 / gentleness, **arguments)

    weight = variable(host, [1.0])
    step(Gentle(4, name="gentle"), [[2.0]], [weight])
    assert_close(values([weight]), [[0.75]])


@every_host
def test_setting_an_argument_takes_effect_or_raises(host):
    optimizer, weight = space(host).SGDW(0, 1, momentum=0.5), variable(host, [0.0])
    optimizer.learning_rate, optimizer.clipvalue = 2, 1
    step(optimizer, [[3.0]], [weight])
    assert values([weight, optimizer.lr, optimizer.momentum, optimizer.clipvalue]) == [
        -2,
        2,
        0.5,
        1,
    ]
    with pytest.raises(ValueError, match="learning_rate"):
        optimizer.learning_rate = -1
    with pytest.raises(AttributeError, match="nesterov cannot be changed after the first step"):
        optimizer.nesterov = True
    optimizer.momentum = 0.25
    step(optimizer, [[0.0]], [weight])
    assert values([weight]) == [-2.5]


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_an_argument_that_needs_other_slots_cannot_be_set_once_built(host):
    optimizer = make("Adam", host)
    optimizer.build([variable(host, [0.0])])
    with pytest.raises(AttributeError, match="other state"):
        optimizer.amsgrad = True
    assert optimizer.amsgrad is False


@every_host
def test_arguments_as_people_type_them(host):
    optimizer = space(host).NovoGrad(
        np.int64(1), np.float32(0.5), variant=" Paper ", amsgrad=np.True_, epsilon=None, name=None
    )
    config = optimizer.get_config()
    assert [
        config[key] for key in ("learning_rate", "beta_1", "variant", "amsgrad", "epsilon", "name")
    ] == [
        1,
        0.5,
        "paper",
        True,
        1e-7,
        "NovoGrad",
    ]
    for arguments, message in (
        ({"lr": 1, "learning_rate": 1}, "only one"),
        ({"learning_rate": "0.1"}, r"learning_rate must be a number >= 0.*'0.1'"),
        ({"beta_1": 1}, r"beta_1 must be a number in \[0, 1\).*beta_1=1"),
        ({"clipnorm": 1, "global_clipnorm": 1}, "not both"),
        ({"beta1": 0.9}, "Did you mean 'beta_1'"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            space(host).NovoGrad(**arguments)


@every_host
def test_an_optimizer_without_a_rate_refuses_one(host):
    with pytest.raises(TypeError, match="takes no argument 'learning_rate'"):
        space(host).COCOB(learning_rate=0.1)
    with pytest.raises(AttributeError, match="no learning rate"):
        space(host).COCOB().learning_rate = 0.1


@every_host
def test_novograd_seeds_its_norm_at_the_first_real_gradient(host):
    optimizer, weight = space(host).NovoGrad(1), variable(host, [0.0])
    for gradient in (0.0, 5.0):
        step(optimizer, [[gradient]], [weight])
    assert_close(values([weight]), [[-1]])


@needs_tensorflow
@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_minimize_and_decay_var_list(host):
    optimizer, (decayed, spared) = (
        space(host).SGDW(0.5, 1, exclude_from_weight_decay="a"),
        support.variables(host, [4.0, 4.0]),
    )
    optimizer.minimize(lambda: decayed + 2 * spared, [decayed, spared], decay_var_list=[decayed])
    assert values([decayed, spared]) == [1, 2]


@needs_tensorflow
def test_legacy_gradient_transformers_and_copies():
    optimizer = space("legacy").SGDW(
        0, 1, gradient_transformers=[lambda pairs: [(2 * g, v) for g, v in pairs]]
    )
    weight = variable("legacy", 0.0)
    step(copy.deepcopy(optimizer), [1.0], [weight])
    assert values([weight]) == [-2]


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_tampered_config_is_refused_and_runs_nothing(host, tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    trap = {"module": "trap", "class_name": "Trap", "config": {}, "registered_name": "Trap"}
    optimizer = space(host).Lookahead("novograd")
    inner = optimizer.get_config()["optimizer"]
    for change, message in (
        ({"colour": 1}, "no argument 'colour'"),
        ({"beta_1": "__import__('trap')"}, "beta_1 must be"),
        ({"beta_2": 7}, "beta_2 must be"),
        ({"learning_rate": trap}, "at optimizer.config.learning_rate.*no known schedule"),
        (
            {"learning_rate": {"class_name": "__lambda__", "config": {"value": ["", None, None]}}},
            "no known schedule",
        ),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            type(optimizer).from_config(
                optimizer.get_config() | {"optimizer": inner | {"config": inner["config"] | change}}
            )
    with pytest.raises(ValueError, match="no known optimizer"):
        type(optimizer).from_config(optimizer.get_config() | {"optimizer": trap})


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_schedules_reload(host):
    keras = library(host)

    def fading(x):
        return 1 / x

    for schedule in (
        space(host).CyclicalLearningRate(0.1, 1, 2, fading),
        space(host).ExponentialCyclicalLearningRate(0.1, 1, 2, gamma=0.9),
    ):
        config = space(host).NovoGrad(schedule).get_config()
        loaded = stepper_of(
            space(host).NovoGrad.from_config(config, {"fading": fading})
        ).given_rate()
        assert isinstance(loaded, keras.optimizers.schedules.LearningRateSchedule)
        assert values([loaded(6)]) == values([schedule(6)]) != [0.1]


@needs_tensorflow
@pytest.mark.slow
@pytest.mark.once
def test_without_tf_keras_the_error_names_the_command():
    if "keras3" not in HOSTS:
        pytest.skip("TensorFlow 2.15 has its own Keras 2")
    done = support.run_python(
        "import sys; sys.modules['tf_keras'] = None; "
        "import tfa_optreg; tfa_optreg.optimizers.keras2",
        check=False,
    )
    minor = ".".join(support.tf.__version__.split(".")[:2])
    assert f'pip install "tf-keras=={minor}.*"' in done.stderr


def test_the_default_namespace_is_tf_keras():
    assert tfa.optimizers.NovoGrad is space(HOSTS[0]).NovoGrad
    assert "Lookahead" in dir(tfa.optimizers)


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.filterwarnings("ignore:learning_rate has no get_config")
def test_what_programs_written_for_addons_read(host):
    optimizer, weight = (
        space(host).Lookahead(space(host).SGDW(0, lambda step: 1 + step, 0.5, decay=3)),
        variable(host, 0.0),
    )
    step(optimizer, [2.0], [weight])
    assert values(
        [optimizer._optimizer.get_slot(weight, "momentum"), optimizer._decayed_lr("float32")]
    ) == [-2, 0.5]
    assert_close(values(optimizer.variables()), values(optimizer.weights))


@support.needs_keras3
def test_groups_cannot_scale_the_loss():
    with pytest.raises(ValueError, match="loss_scale_factor"):
        space("keras3").MultiOptimizer([(make("Adam", "keras3", loss_scale_factor=2), [])])
