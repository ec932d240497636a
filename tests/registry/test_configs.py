"""Configs as people write them."""

import json
import re
import sys
from collections import UserDict, UserList

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, library, space
from tfa_optreg import cli
from tfa_optreg.hosts.base import classes_in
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
        ({"name": "adam", "amsgrad": "nope"}, "amsgrad", "must be true or false"),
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
    path = tmp_path / "optimizer.yml"
    path.write_text("name: yogi\nlearning_rate: 1e-3\noverrides:\n  '@head': {beta1: 5e-1}\n")
    expected = space(MAIN).Yogi(1e-3, overrides={"@head": {"beta1": 0.5}})
    assert create(path).get_config() == expected.get_config()


@pytest.mark.once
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


# Files


@pytest.fixture
def read(tmp_path):
    def read(content, suffix=".yaml"):
        path = tmp_path / f"optimizer{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return create(path)

    return read


@pytest.mark.once
def test_yaml_is_read_as_people_mean_it(read):
    assert read("name: lookahead\nsync_period: 010").sync_period == 10
    assert read("name: novograd\namsgrad: yes\njit_compile: off").get_config()["amsgrad"] is True
    assert read("name: yogi\nbeta1: .5 # \xe9".encode("utf-16")).get_config()["beta1"] == 0.5
    merging = "name: yogi\noverrides:\n  a: &a {beta1: .5, beta2: .5}\n  b: {<<: *a, beta2: .25}"
    assert read(merging).overrides[1] == ("b", {"beta1": 0.5, "beta2": 0.25})


def multiplied(level):
    """YAML in which each level has ten aliases of the one below."""
    lines = ["name: yogi", "a0: &a0 {b: c}"]
    for index in range(1, 12):
        aliases = ", ".join([f"*a{index - 1}"] * 10)
        lines.append(f"a{index}: &a{index} {level.replace('ALIASES', aliases)}")
    return "\n".join(lines)


BAD_FILES = {
    "twice": ("name: yogi\nbeta1: .1\nbeta1: .2", ".yaml", "'beta1' is given twice"),
    "twice, merging": ("<<: {name: yogi}\nbeta1: .1\nbeta1: .2", ".yaml", "'beta1' is given twice"),
    "twice, json": ('{"overrides": {"@head": {}, "@head": {}}}', ".json", "'@head' is given twice"),
    "twice, folded": ("name: yogi\nName: sgd", ".yaml", "name is given twice"),
    "code page": (b"# \xe9\nname: yogi", ".yaml", "UTF-8"),
    "code page, json": (b'{"name": "\xe9"}', ".json", "UTF-8"),
    "list as key": ("name: yogi\noverrides: {[a, b]: {}}", ".yaml", "write pairs"),
    "python tag": ("name: !!python/name:this.s", ".yaml", "cannot be read"),
    "aliases": (multiplied("[ALIASES]"), ".yaml", "50,000 values"),
    "merges": (multiplied("{<<: [ALIASES]}"), ".yaml", "50,000 values"),
    "cycle": ("&a {name: lookahead, optimizer: *a}", ".yaml", "at optimizer.*contain itself"),
    "deep": ("a: " + "[" * 1000, ".yaml", "32 levels"),
    "deep, json": ('{"a":' * 100_000, ".json", "32 levels"),
    "large": (" " * 1_000_001, ".json", "1,000,000 bytes"),
    "long value": (f"name: yogi\nbeta1: {'x' * 5000}", ".yaml", "at beta1: .* a number"),
    "huge repeat": ("name: yogi\nexclude_from_weight_decay: a{99999999999999}", ".yaml", "invalid"),
    "huge number": (f"name: adam\nlr: 1{'0' * 400}", ".yaml", "at learning_rate: .* a number"),
}


@pytest.mark.parametrize(("content", "suffix", "message"), BAD_FILES.values(), ids=BAD_FILES)
@pytest.mark.once
def test_a_bad_file_gets_a_short_refusal(read, content, suffix, message):
    with pytest.raises((TypeError, ValueError), match=message) as caught:
        read(content, suffix)
    assert len(str(caught.value)) < 2000


@pytest.mark.once
def test_a_dict_has_the_same_limits():
    cyclic = {"name": "lookahead"}
    cyclic["optimizer"] = cyclic
    with pytest.raises(ValueError, match="contain itself"):
        create(cyclic)
    for excluded in ([[["a"] * 100] * 100] * 100, ["a" * 1000] * 1001):
        with pytest.raises(ValueError, match=r"at exclude_from_weight_decay.*50,000 values"):
            create({"name": "yogi", "exclude_from_weight_decay": excluded})


# Other libraries' containers and words

WITH_LISTS = {
    "name": "adan",
    "learning_rate": {"name": "piecewise_constant_decay", "boundaries": [5], "values": [1, 0.1]},
    "transforms": ["cautious", {"name": "adaptive_clip", "clipping": 1, "only": ["a", "b"]}],
    "overrides": [[["@biases", {"layer_class": ["Dense"]}], {"weight_decay": 0.5}]],
}


def in_user_containers(value):
    if isinstance(value, dict):
        return UserDict({key: in_user_containers(part) for key, part in value.items()})
    return UserList(map(in_user_containers, value)) if isinstance(value, list) else value


def in_omegaconf(value):
    return pytest.importorskip("omegaconf").OmegaConf.create(value)


@pytest.mark.parametrize("convert", [in_user_containers, in_omegaconf])
@pytest.mark.once
def test_any_mapping_and_sequence_will_do(convert):
    def saved(optimizer):
        return json.dumps(optimizer.get_config())

    given = convert(WITH_LISTS)
    assert saved(create(given)) == saved(create(WITH_LISTS))
    assert saved(space(MAIN).Adan.from_config(given)) == saved(
        space(MAIN).Adan.from_config(WITH_LISTS)
    )
    # As Hydra's `instantiate` calls them.
    for make in (space(MAIN).Adan, lambda **arguments: create("adan", **arguments)):
        expected = make(transforms=WITH_LISTS["transforms"])
        assert saved(make(transforms=given["transforms"])) == saved(expected)


@pytest.mark.parametrize(
    ("config", "hint"),
    [
        ({"name": "adamw", "betas": [0.9, 0.95]}, "Did you mean 'beta_1' and 'beta_2'?"),
        ({"name": "yogi", "betas": [0.9, 0.95]}, "Did you mean 'beta1' and 'beta2'?"),
        ({"name": "adam", "eps": 1e-8}, "Did you mean 'epsilon'?"),
        ({"name": "adam", "b2": 0.9}, "Did you mean 'beta_2'?"),
        ({"name": "adam", "momentum": 0.9}, "Did you mean 'beta_1'?"),
        ({"name": "rmsprop", "alpha": 0.9}, "Did you mean 'rho'?"),
        ({"name": "lamb", "max_grad_norm": 1}, "Did you mean 'global_clipnorm'?"),
        ({"name": "novograd", "overrides": {"a": {"eps": 1}}}, "Did you mean 'epsilon'?"),
        ({"lr": 0.1, "type": "AdamW"}, "It has 'type'. Did you mean 'name'?"),
        ({"_target_": "torch.optim.Adam"}, "It has '_target_'. Did you mean 'name'?"),
        ({"name": "yogi", "lr": {"type": "cosine_decay"}}, "It has 'type'. Did you mean 'name'?"),
        ({"name": "yogi", "lr": {"name": "cosine_decay", "T_max": 9}}, "'decay_steps'?"),
    ],
)
@pytest.mark.once
def test_another_librarys_word_gets_ours_as_a_hint(config, hint):
    with pytest.raises((TypeError, ValueError), match=re.escape(hint)):
        create(config)


# Nothing is dropped or misread


def groups(*given, key="optimizers_and_layers"):
    return {"name": "multi_optimizer", key: list(given)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"class_name": "yogi", "beta1": 0.5}, "'beta1'.* beside 'class_name'"),
        (groups({"optimizer": "yogi", "layers": "a", "lr": 1}), "no argument 'lr'"),
        (groups({"optimizer": "yogi", "layer": "a"}, key="optimizer_specs"), "mean 'layers'"),
        ({"name": "lookahead", "decay": 0.1}, "decay has no effect"),
        ({"class_name": "tfa_optreg>SWA", "config": {"decay": 0.1}}, "decay has no effect"),
    ],
)
def test_no_key_is_dropped(config, message):
    with pytest.raises(TypeError, match=message):
        create(config)


def test_a_groups_keys_fold():
    (spec,) = create(groups({"Optimizer": "yogi", "LAYERS": "a"})).get_config()["optimizer_specs"]
    assert spec["selectors"] == ["a"]


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("form", [dict, in_keras_form])
def test_the_hosts_own_classes_refuse_what_ours_do(host, form):
    bad = [{"learning_rate": -0.1}, {"learning_rate": float("nan")}, {"epsilon": -1}]
    bad += [{"beta1": 90}, {"clipnorm": "1,5"}, {"clipvalue": "auto"}, {"weight_decay": True}]
    for arguments in bad:
        with pytest.raises((TypeError, ValueError), match="must be a number"):
            create(form({"name": "adam", **arguments}), host)
    with pytest.raises(ValueError, match="epsilon must be"):
        create("adam", host, epsilon=-1)


@support.needs_keras3
def test_keras_classes_without_an_equal_of_ours_are_checked_too():
    made = create({"name": "adam", "gradient_accumulation_steps": 4.0}, "keras3")
    assert type(made.gradient_accumulation_steps) is int
    with pytest.raises(TypeError, match="initial_scale must be a number"):
        create({"name": "loss_scale_optimizer", "inner_optimizer": "sgd", "initial_scale": True})


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_whole_numbers_as_a_schedules_rates(host):
    polynomial = {"name": "polynomial_decay", "initial_learning_rate": 0, "end_learning_rate": 0.1}
    exponential = {"name": "exponential_decay", "initial_learning_rate": 1, "decay_rate": 0.25}
    cosine = {"name": "cosine_decay", "initial_learning_rate": 1}
    for rate, expected in ((polynomial, 0.05), (exponential, 0.5), (cosine, 0.5)):
        for form in (dict, in_keras_form):
            config = form({"name": "yogi", "learning_rate": rate | {"decay_steps": 2}})
            saved = create(config, host).get_config()["learning_rate"]
            schedule = library(host).optimizers.schedules.deserialize(saved)
            assert float(support.as_numpy(schedule(1))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("key", "value"),
    [("boundaries", ["10k"]), ("boundaries", [9, 3]), ("values", [0.1, "0,01", 0]), ("values", 1)],
)
def test_a_bad_number_in_a_schedule_of_keras_is_named(key, value):
    rate = {"name": "piecewise_constant_decay", "boundaries": [3, 9], "values": [1, 1, 1]}
    with pytest.raises((TypeError, ValueError), match=f"at learning_rate.{key}: {key} must be"):
        create({"name": "yogi", "learning_rate": rate | {key: value}})


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_what_was_saved_of_keras_own_classes_loads_as_it_was(host):
    rate = library(host).optimizers.schedules.CosineDecay(0.1, 5, alpha=-0.5)
    inner = support.stock(host).Adagrad(rate, epsilon=0.0)
    config = space(host).Lookahead(inner).get_config()
    loaded = space(host).Lookahead.from_config(config)
    assert type(loaded.optimizer) is type(inner) and loaded.get_config() == config


def test_a_warm_up_that_keras_would_ignore_is_refused():
    rate = {"name": "cosine_decay", "initial_learning_rate": 0.1, "decay_steps": 9}
    with pytest.raises(ValueError, match="warmup_steps has no effect without warmup_target"):
        tfa.create_optimizer({"name": "novograd", "learning_rate": rate | {"warmup_steps": 3}})


@support.needs_keras3
def test_a_name_gives_our_class_where_weights_have_16_bits():
    precision = support.library("keras3").mixed_precision
    earlier = precision.global_policy()
    try:
        precision.set_global_policy("bfloat16")
        assert type(tfa.create_optimizer("adam")) is tfa.optimizers.Adam
        precision.set_global_policy("mixed_bfloat16")
        assert type(tfa.create_optimizer("adam")) is not tfa.optimizers.Adam
    finally:
        precision.set_global_policy(earlier)
