"""Configs as people write them."""

import json
import re
import sys

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, library, space
from tfa_optreg import cli
from tfa_optreg.hosts.keras_host import classes_in
from tfa_optreg.registry.schedules import SCHEDULES

MAIN = HOSTS[0]
RATE = {"name": "warmup_stable_decay", "peak": "3e-4", "warmup_steps": 100}
RATE |= {"stable_steps": 0, "decay_steps": "900"}
INNER = {"name": "novograd", "weight_decay": "1e-2", "learning_rate": RATE}
CONFIG = {"name": "lookahead", "optimizer": INNER}


def create(config, host=MAIN, **more):
    return tfa.create_optimizer(config, host=host, **more)


def in_keras_form(value):
    if not isinstance(value, dict):
        return value
    arguments = {key: in_keras_form(part) for key, part in value.items()}
    return {"class_name": arguments.pop("name"), "config": arguments}


def by_hand(host):
    ours = space(host)
    rate = ours.WarmupStableDecay(3e-4, 100, 0, 900)
    return ours.Lookahead(ours.NovoGrad(rate, weight_decay=0.01))


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize("form", [dict, in_keras_form])
def test_both_forms_at_any_depth(host, form):
    config = form(CONFIG)
    before = json.dumps(config)
    assert create(config, host).get_config() == by_hand(host).get_config()
    assert json.dumps(config) == before


def test_keras_takes_folded_names_inside_keras_form():
    config = in_keras_form(CONFIG) | {"class_name": "tfa_optreg>Lookahead"}
    assert library(MAIN).optimizers.get(config).get_config() == by_hand(MAIN).get_config()


@pytest.mark.parametrize("host", HOSTS)
def test_keys_fold_and_strings_spell_numbers_and_flags(host):
    config = {"Name": " Ada-Belief", "Learning-Rate": " 1E-2 ", "beta1": ".5", "amsgrad": "True"}
    optimizer = create(config | {"clipnorm": "None", "exclude_from_weight_decay": "12"}, host)
    assert float(support.as_numpy(optimizer.beta_1)) == 0.5
    assert float(support.as_numpy(optimizer.learning_rate)) == pytest.approx(0.01)
    assert (optimizer.amsgrad, optimizer.clipnorm) == (True, None)
    assert tuple(optimizer.exclude_from_weight_decay) == ("12",)


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_every_schedule_has_a_name(host):
    namespace = library(host).optimizers.schedules
    stock = classes_in(namespace, namespace.LearningRateSchedule)
    for name in [*stock, *(maths.__name__ for maths in SCHEDULES)]:
        snake_case = re.sub("(?<=.)([A-Z])", r"_\1", name).lower()
        with pytest.raises(TypeError, match=f"at learning_rate: {name}.*(missing|required)"):
            create({"name": "yogi", "learning_rate": {"name": snake_case}}, host)


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_keras_own_optimizers_wrappers_and_schedules(host):
    rate = {"name": "piecewise_constant_decay", "boundaries": ["10"], "values": ["1e-1", "1e-2"]}
    config = {"name": "loss_scale_optimizer", "inner_optimizer": {"name": "ADAM", "beta_1": "8e-1"}}
    config["inner_optimizer"]["learning_rate"] = rate
    inner = create(config, host).inner_optimizer
    assert isinstance(inner, support.stock(host).Adam)
    assert inner.get_config()["beta_1"] == pytest.approx(0.8)
    assert inner.get_config()["learning_rate"]["config"]["values"] == [0.1, 0.01]
    assert create({"name": "sgd", "lr": 1}, host).get_config()["learning_rate"] == 1


def test_groups_overrides_and_selectors():
    ours, keras = space(MAIN), library(MAIN)
    cosine = {"name": "cosine_decay", "initial_learning_rate": "1e-1", "decay_steps": 5}
    overrides = [[["@biases", {"layer_class": "embedding"}], {"Beta_1": "5e-1"}]]
    config = {
        "name": "multi_optimizer",
        "optimizers_and_layers": [{"optimizer": {"name": "yogi", "lr": "1e-1"}, "layers": "@head"}],
        "default": {"name": "adam", "overrides": overrides, "lr_multipliers": {"hidden": cosine}},
    }
    rest = ours.Adam(
        overrides={("@biases", keras.layers.Embedding): {"beta_1": 0.5}},
        lr_multipliers={"hidden": keras.optimizers.schedules.CosineDecay(0.1, 5)},
    )
    expected = ours.MultiOptimizer([(ours.Yogi(0.1), "@head")], default=rest)
    models = [support.small_model(MAIN, each) for each in (create(config), expected)]
    for model in models:
        support.fit(model)
    support.assert_same(*(model.get_weights() for model in models))


def test_a_users_schedule_has_a_name_once_it_is_registered(monkeypatch):
    keras = library(MAIN)

    class SteadyRate(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, value, label="a"):
            self.value, self.label = value, label

        def __call__(self, step):
            return self.value

        def get_config(self):
            return {"value": self.value, "label": self.label}

    monkeypatch.setitem(keras.utils.get_custom_objects(), "mine>SteadyRate", SteadyRate)
    config = {
        "name": "yogi",
        "learning_rate": {"name": "steady_rate", "value": "1e-1", "label": "1"},
    }
    for form in (dict, in_keras_form):
        saved = create(form(config)).get_config()["learning_rate"]
        assert saved["config"] == {"value": 0.1, "label": "1"}


def changed(**inner):
    return {"name": "lookahead", "optimizer": INNER | inner}


@pytest.mark.parametrize(
    ("config", "path", "message"),
    [
        ({"name": "lookahed"}, "name", "Did you mean 'Lookahead'"),
        (changed(name="novogrd"), "optimizer.name", "Did you mean 'NovoGrad'"),
        (changed(wieght_decay=1), "optimizer.wieght_decay", "Did you mean 'weight_decay'"),
        (changed(beta_1="high"), "optimizer.beta_1", "must be a number"),
        (changed(beta_1="__import__('os')"), "optimizer.beta_1", "must be a number"),
        (changed(beta_1=2), "optimizer.beta_1", "must be a number in"),
        (
            changed(learning_rate={"name": "cosin_decay"}),
            "optimizer.learning_rate.name",
            "'CosineDecay'",
        ),
        (changed(learning_rate=RATE | {"peek": 1}), "optimizer.learning_rate.peek", "'peak'"),
        (changed(overrides={"@head": {"bta_1": 0}}), "optimizer.overrides", "'beta_1'"),
        (changed(overrides=[["@head", {"beta_1": 2}]]), "optimizer.overrides", "'@head': beta_1"),
        (
            changed(exclude_from_weight_decay="@norm"),
            "optimizer.exclude_from_weight_decay",
            "'@norms'",
        ),
        (in_keras_form(changed(bta_1=0)), "config.optimizer.config.bta_1", "'beta_1'"),
        ({"name": "adam", "beta_3": 0.9}, "beta_3", "Did you mean 'beta_"),
        ({"name": "adam", "overides": []}, "overides", "Did you mean 'overrides'"),
        ({"name": "adam", "amsgrad": "no"}, "amsgrad", "must be true or false"),
        ({"name": "adam", "beta_1": "0,9"}, "beta_1", "must be a number"),
        ({"name": "lookahead", "optimizer": {"nmae": "adam"}}, "optimizer", "Did you mean 'name'"),
        (
            {"name": "multioptimizer", "optimizers_and_layers": [["yoghi", "a"]]},
            "optimizers_and_layers[0][0].name",
            "'Yogi'",
        ),
    ],
)
def test_an_error_gives_the_path_and_the_nearest_name(config, path, message):
    with pytest.raises((TypeError, ValueError)) as caught:
        create(config)
    assert str(caught.value).startswith(f"In the config, at {path}: ")
    assert message in str(caught.value)


def test_nothing_is_imported():
    for key, name in (("learning_rate", "CosineDecay"), ("optimizer", "Adam")):
        foreign = {"module": "this", "class_name": f"My{name}", "config": {}}
        with pytest.raises(ValueError, match="no known"):
            create({"name": "lookahead", key: foreign})
    assert "this" not in sys.modules


def test_files_and_further_arguments(tmp_path):
    path = tmp_path / "Config.JSON"
    path.write_text(json.dumps(CONFIG), encoding="utf-8-sig")
    for given in (path, str(path)):
        assert create(given).get_config() == by_hand(MAIN).get_config()
    assert create(path, sync_period=3).sync_period == 3
    assert create("look_ahead", optimizer="yogi").optimizer.name == "Yogi"
    path.write_text("{")
    with pytest.raises(ValueError, match="JSON cannot be read"):
        create(path)


def test_yaml(tmp_path):
    pytest.importorskip("yaml")
    path = tmp_path / "optimizer.yml"
    path.write_text("name: yogi\nlearning_rate: 1e-3\noverrides:\n  '@head': {beta1: 5e-1}\n")
    expected = space(MAIN).Yogi(1e-3, overrides={"@head": {"beta1": 0.5}})
    assert create(path).get_config() == expected.get_config()


def test_the_command_line_says_what_a_file_means(tmp_path):
    path = tmp_path / "config.json"
    excluded = [["@norms", "@biases"]]
    config = changed(overrides={"@head": {"beta_1": "5e-1"}}, exclude_from_weight_decay=excluded)
    path.write_text(json.dumps(config))
    lines = cli._answer(["show", str(path)], []).splitlines()
    assert lines[0] == "Lookahead (from tfa_optreg)"
    for line in (
        "  optimizer: NovoGrad (from tfa_optreg)",
        "      peak: 0.0003",
        "        beta_1: 0.5",
        f"    exclude_from_weight_decay: {excluded}",
    ):
        assert line in lines


@support.needs_keras3
def test_a_role_needs_our_muon_and_a_pattern_leaves_keras_own():
    for selector in ("@head", ["bias", {"layer_class": ["Dense", "Conv2D"]}]):
        with pytest.warns(UserWarning, match="needs tfa_optreg's Muon"):
            optimizer = create({"name": "muon", "exclude_layers": selector}, "keras3")
        assert isinstance(optimizer, space("keras3").Muon)
    stock = create({"name": "muon", "exclude_layers": "head"}, "keras3")
    assert isinstance(stock, support.stock("keras3").Muon)
    assert stock.exclude_layers == ["head"]


def test_an_outer_optimizers_overrides_need_our_classes_inside():
    overrides = [{"@biases": {"Beta-1": "5e-1"}}]
    groups = {"name": "multi_optimizer", "optimizers_and_layers": [], "default": {"name": "adam"}}
    wrapper = create({"name": "lookahead", "optimizer": groups, "overrides": overrides})
    expected = [("@biases", {"beta_1": 0.5})]
    assert wrapper.optimizer.optimizer_specs[0]["optimizer"].overrides == expected
    assert space(MAIN).Lookahead("adam", overrides=expected).optimizer.overrides == expected
