import functools

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, NEW_HOSTS, library, space, stock, values
from tfa_optreg.registry import _OPTIMIZER_CLS_NAMES, _OPTIMIZER_CLS_NAMES_V2

tf = pytest.importorskip("tensorflow")
MAIN = HOSTS[0]


def rate(optimizer):
    return pytest.approx(float(values([optimizer.learning_rate])[0]))


def test_the_tables():
    assert _OPTIMIZER_CLS_NAMES["SGD"] is tf.compat.v1.train.GradientDescentOptimizer
    assert _OPTIMIZER_CLS_NAMES_V2["Adam"] is tf.keras.optimizers.Adam
    for name in ("Adagrad", "Adam", "Ftrl"):
        assert _OPTIMIZER_CLS_NAMES[name] is getattr(tf.compat.v1.train, f"{name}Optimizer")
    for name in ("Adagrad", "Ftrl", "RMSprop"):
        owner = tfa.optimizers if MAIN == "keras3" else tf.keras.optimizers
        assert _OPTIMIZER_CLS_NAMES_V2[name] is getattr(owner, name)
    assert _OPTIMIZER_CLS_NAMES["Novograd"] is space("v1").NovoGrad
    assert dict(_OPTIMIZER_CLS_NAMES_V2)["NovoGrad"] is tfa.optimizers.NovoGrad
    assert _OPTIMIZER_CLS_NAMES_V2["momentum"](learning_rate=0.1).momentum == 0.9
    assert "Ranger" not in _OPTIMIZER_CLS_NAMES
    with pytest.raises(TypeError):
        _OPTIMIZER_CLS_NAMES["Mine"] = object


def test_every_listed_name_resolves():
    for name in _OPTIMIZER_CLS_NAMES:
        assert isinstance(tfa.get_optimizer_instance(name, 0.1), tf.compat.v1.train.Optimizer)
    for name in _OPTIMIZER_CLS_NAMES_V2:
        assert rate(tfa.get_optimizer_instance_v2(name, 0.25)) == (1 if name == "COCOB" else 0.25)


@pytest.mark.parametrize(
    ("resolve", "host"), [(tfa.get_optimizer_instance, "v1"), (tfa.get_optimizer_instance_v2, MAIN)]
)
def test_the_estimator_contract(resolve, host):
    made = resolve(" NOVO-grad ", 0)
    assert type(made) is space(host).NovoGrad and rate(made) == 0
    assert (
        resolve("Novograd", 0) is not made
        and resolve(made) is made
        and resolve(lambda: made) is made
    )
    assert type(resolve("COCOB")) is space(host).COCOB
    with pytest.raises(
        ValueError,
        match=r"^Unsupported optimizer name: Novagrad\. Did you mean 'NovoGrad'.*Adagrad",
    ):
        resolve("Novagrad", 0.1)
    for wrong in (None, 3, lambda: "adam"):
        with pytest.raises(ValueError, match=r"^The given object is not"):
            resolve(wrong)
    with pytest.raises(
        ValueError, match=rf"^The given object is not.*tfa_optreg\.optimizers\.{host}"
    ):
        resolve(space(MAIN if host == "v1" else "v1").NovoGrad())


def test_missing_rates():
    with pytest.raises(ValueError, match=r"^learning_rate must be specified"):
        tfa.get_optimizer_instance("Novograd")
    assert rate(tfa.get_optimizer_instance_v2("Novograd")) == 0.001
    assert rate(tfa.get_optimizer_instance_v2("ConditionalGradient")) == 0.05


def test_default_rates_are_found_however_they_are_declared():
    def passing(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    class KeywordOnly(stock(MAIN).SGD):
        def __init__(self, *, learning_rate=0.5):
            super().__init__(learning_rate)

    class Inherited(KeywordOnly):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)

    class Decorated(stock(MAIN).SGD):
        @passing
        def __init__(self, learning_rate=0.5):
            super().__init__(learning_rate)

    class Required(stock(MAIN).SGD):
        def __init__(self, learning_rate, momentum=0.5):
            super().__init__(learning_rate, momentum)

    for cls, expected in ((KeywordOnly, 0.5), (Inherited, 0.5), (Decorated, 0.5), (Required, 0.05)):
        tfa.register_optimizer(cls)
        assert rate(tfa.get_optimizer_instance_v2(cls.__name__)) == expected
        assert rate(library(MAIN).optimizers.get(cls.__name__)) == expected


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_the_hosts_own_names_stay_its_own(host):
    for name, cls in (
        ("adam", "Adam"),
        ("Adam", "Adam"),
        ("ADAMW", "AdamW"),
        ("adam_w", "AdamW"),
        ("true_adam", "Adam"),
        ("ccsgd", "SGD"),
    ):
        assert type(library(host).optimizers.get(name)) is getattr(stock(host), cls)
        assert type(tfa.create_optimizer(name, host=host)) is getattr(stock(host), cls)
    assert type(library(host).optimizers.get("tfa_optreg>Adam")) is space(host).Adam
    assert type(library(host).optimizers.get("tfa_optreg>AdamW")) is space(host).AdamW
    assert type(tfa.create_optimizer("LAMB", host=host)) is getattr(
        stock(host), "Lamb", space(host).LAMB
    )
    for spelling in ("NovoGrad", "Novograd", "novograd", "novo_grad", "NOVOGRAD"):
        assert type(library(host).optimizers.get(spelling)) is space(host).NovoGrad


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_other_strings_that_equal_a_name_still_load_as_strings(host):
    assert library(host).utils.deserialize_keras_object({"label": "momentum"}) == {
        "label": "momentum"
    }


def test_create_optimizer_takes_every_form():
    cls, rule = tfa.optimizers.NovoGrad, support.RULES["NovoGrad"]
    config = library(MAIN).optimizers.serialize(cls(beta_1=0.5))
    forms = [
        "novograd",
        cls,
        rule,
        rule(beta_1=0.25),
        config,
        {"class_name": "novo_grad", "config": {}},
        functools.partial(cls, 0.5),
    ]
    for form in forms[:-1]:
        made = tfa.create_optimizer(form, 1, beta_1=0.5)
        assert (type(made), rate(made), made.beta_1) == (cls, 1, 0.5)
    assert rate(tfa.create_optimizer(forms[-1])) == 0.5
    assert (
        rate(tfa.create_optimizer(lambda rate, hparams: cls(rate * hparams), 0.5, hparams=4)) == 2
    )
    assert tfa.create_optimizer(made) is made
    assert rate(tfa.create_optimizer("sgd", lr=1)) == 1
    assert tfa.create_optimizer("ranger", sync_period=3, beta_1=0.5).optimizer.beta_1 == 0.5


@pytest.mark.parametrize("host", HOSTS)
def test_create_optimizer_drops_nothing(host):
    for name in ("novograd", "adam"):
        with pytest.raises(TypeError, match="Did you mean 'epsilon'"):
            tfa.create_optimizer(name, host=host, epsilom=1e-3)
    with pytest.raises(TypeError, match="already made"):
        tfa.create_optimizer(space(host).NovoGrad(), 0.1)
    ours = space(host).NovoGrad
    for given in ("novograd", "adam", {"name": "yogi"}, ours, ours(), lambda: ours()):
        with pytest.raises(TypeError, match="does not read hparams"):
            tfa.create_optimizer(given, host=host, hparams={"depth": 3})


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_what_keras_class_would_ignore_or_misread_gives_ours(host):
    schedule = library(host).optimizers.schedules.CosineDecay(0.1, 5)
    for arguments in ({"decay": 0.1}, {"weight_decay": schedule}, {"jit_compile": "native"}):
        assert type(tfa.create_optimizer("adam", host=host, **arguments)) is space(host).Adam
    with pytest.raises((TypeError, ValueError), match="decay"):
        tfa.create_optimizer(stock(host).Adam, decay=0.1)


def test_an_option_of_ours_leaves_the_other_arguments_their_meaning():
    rmsprop = tfa.create_optimizer("rmsprop", 0.1, host="v1", decay=0.5, clipnorm=1)
    assert [rmsprop.get_config()[key] for key in ("rho", "decay", "epsilon")] == [0.5, 0, 1e-10]
    assert rate(tfa.create_optimizer("lion", host="keras2", skip_nonfinite=True)) == 1e-4
    wrapper = space(MAIN).Lookahead("tfa_optreg>AdamW", overrides={"a": {"beta_1": 0.5}})
    assert type(wrapper.optimizer) is space(MAIN).AdamW


@support.needs_keras3
@pytest.mark.parametrize("name", ["ScheduleFreeAdamW", "Adagrad", "RMSprop", "Ftrl"])
def test_only_compile_gives_a_broken_class_of_keras(name):
    ours = space("keras3")
    made = [
        tfa.create_optimizer(name, weight_decay=None),
        tfa.get_optimizer_instance_v2(name),
        ours.Lookahead(name).optimizer,
        ours.MultiOptimizer([(name, "a")]).optimizer_specs[0]["optimizer"],
        tfa.create_optimizer({"name": "swa", "optimizer": {"class_name": name}}).optimizer,
        tfa.create_optimizer(
            {"name": "LossScaleOptimizer", "inner_optimizer": name}
        ).inner_optimizer,
    ]
    assert {type(each) for each in made} == {getattr(ours, name)}
    in_compile = library("keras3").optimizers.get(name)
    assert type(in_compile) is getattr(stock("keras3"), name, getattr(ours, name))


@support.needs_keras3
def test_older_releases_of_keras(monkeypatch):
    monkeypatch.setattr("keras.__version__", "3.12.4")
    with pytest.warns(UserWarning, match="needs tfa_optreg's Muon"):
        assert type(tfa.create_optimizer("muon")) is space("keras3").Muon
    monkeypatch.setattr("keras.__version__", "3.1.1")
    with pytest.raises(RuntimeError, match=r"need Keras 3\.2 or later, but this is Keras 3\.1\.1"):
        tfa.create_optimizer("novograd")
    space("keras2").NovoGrad()


def test_listing():
    assert tfa.list_optimizers(" *ADAM ") == ["Adam", "LazyAdam", "Nadam", "RectifiedAdam"]
    assert tfa.list_optimizers("radam") == ["RectifiedAdam"]
    assert tfa.list_optimizers("schedule_free*", "V1") == ["ScheduleFreeAdamW", "ScheduleFreeSGD"]
    assert tfa.list_optimizers("ranger", host="v1") == []


@pytest.mark.parametrize(
    ("imports", "legacy"),
    [
        ("tfa_optreg, keras, tf_keras", ""),
        ("tf_keras, keras, tfa_optreg", "1"),
        ("keras, tfa_optreg, tf_keras", ""),
        ("tfa_optreg, tf_keras, keras", "1"),
        ("tfa_optreg.optimizers.keras2, keras, tf_keras", ""),
    ],
)
@support.needs_keras3
@pytest.mark.slow
@pytest.mark.once
def test_import_order(imports, legacy):
    program = f"""
        import {imports}
        import tensorflow as tf
        for library in (keras, tf_keras):
            model = library.Sequential()
            model.compile("Novograd")
            assert isinstance(model.optimizer, library.optimizers.Optimizer)
        assert issubclass(tfa_optreg.optimizers.NovoGrad, tf.keras.optimizers.Optimizer)
    """
    support.run_python(program, TF_USE_LEGACY_KERAS=legacy)


@pytest.mark.slow
def test_importing_loads_no_framework_and_tf_keras_is_left_alone():
    support.run_python("""
        import sys, tfa_optreg
        assert not {"tensorflow", "keras"} & set(sys.modules)
        import tensorflow as tf
        tf.keras.Sequential().compile("Novograd")
        tfa_optreg.optimizers.NovoGrad(), dir(tfa_optreg.optimizers)
        assert "tf_keras" not in sys.modules
    """)
