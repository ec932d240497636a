"""Version 1 of the recipe: what it chooses, and what overrides that."""

import json

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.fixtures import record_recipe
from tests.fixtures.record_recipe import choices, recommender, transformer, version_1
from tests.support import HOSTS, NEW_HOSTS, assert_close, assert_same, library

keras = library(HOSTS[0])
TOKENS = np.random.RandomState(0).randint(0, 50, (32, 6)).astype("int32")
TARGETS = np.sin(TOKENS[:, :1]).astype("float32")


def seeded(build, keras=keras, **arguments):
    keras.utils.set_random_seed(0)
    return build(keras, **arguments)


def fit(model, optimizer=None, epochs=2):
    """Four steps an epoch. Returns the weights."""
    if optimizer is not None:
        model.compile(optimizer, "mse")
    model.fit(TOKENS, TARGETS, batch_size=8, epochs=epochs, shuffle=False, verbose=0)
    return model.get_weights()


def first_moves(model, optimizer):
    """For each variable, the mean size of its first step on a gradient of ones and minus ones."""
    variables = model.trainable_variables
    for variable in variables:  # So that decay moves nothing.
        variable.assign(np.zeros(variable.shape, "float32"))
    signs = [np.random.RandomState(0).choice([-1.0, 1.0], each.shape) for each in variables]
    support.step(optimizer, [each.astype("float32") for each in signs], variables)
    moves = [np.abs(value).mean() for value in support.values(variables)]
    return lambda variable: moves[list(map(id, variables)).index(id(variable))]


def dense_layers(model):
    return [layer for layer in model.layers if isinstance(layer, keras.layers.Dense)]


# What it chooses


@support.needs_keras3
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", record_recipe.CASES)
def test_a_version_keeps_its_choices(case, version):
    recorded = json.loads(record_recipe.record_of(version).read_text(encoding="utf-8"))
    assert record_recipe.choices_for(keras, case, version) == recorded[case]


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
@pytest.mark.once
def test_it_trains_as_the_config_that_the_manual_describes(host):
    schedule = {"peak": 0.045, "warmup_steps": 10, "stable_steps": 96, "decay_steps": 144}
    config = {
        "name": "tfa_optreg>Muon",
        "learning_rate": {"name": "warmup_stable_decay", "initial": 45e-5, **schedule},
        "momentum": 0.83,
        "weight_decay": 0.1,
        "adam_beta_2": 0.99,
        "global_clipnorm": 1,
        "exclude_layers": "@head",
        "lr_multipliers": [[["@norms", "@biases"], 0.267], ["@embeddings", 4.44], ["@head", 0.417]],
    }
    model, twin = seeded(transformer, library(host)), seeded(transformer, library(host))
    expected = fit(twin, tfa.create_optimizer(config, host=host), epochs=3)
    assert_same(fit(model, version_1(model, 250), epochs=3), expected)


@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.slow
@pytest.mark.once
def test_no_name_changes_a_step(pretrained):
    model, misnamed = seeded(transformer), seeded(transformer, misleading_names=True)
    expected = fit(model, version_1(model, 8, pretrained=pretrained))
    assert_same(fit(misnamed, version_1(misnamed, 8, pretrained=pretrained)), expected)


def test_a_layer_norm_does_not_make_a_recommender_a_transformer():
    normed = recommender(keras, norm="LayerNormalization")
    assert type(version_1(normed, 100)).__name__ == "Adam"


@pytest.mark.slow
@pytest.mark.once
def test_steps_shrink_with_the_fan_in():
    moves = []
    for width in (32, 128):
        model = transformer(keras, width)
        move_of = first_moves(model, version_1(model, 10))
        widening, *_, head = dense_layers(model)
        table = model.layers[1].embeddings
        moves.append([move_of(each) for each in (widening.kernel, head.kernel, table)])
    assert_close([np.divide(*moves)], [[2, 4, 1]], tolerance=0.05)


@pytest.mark.parametrize(("build", "rule"), [(recommender, "Adam"), (transformer, "Muon")])
@support.needs_tensorflow
@pytest.mark.slow
@pytest.mark.once
def test_a_large_table_costs_only_its_batch(build, rule):
    model = build(keras, 100_000) if build is recommender else build(keras, 8, 100_000)
    optimizer = version_1(model, 100)
    assert type(optimizer).__name__ == rule
    earlier = fit(model, optimizer)[0]
    model.fit(TOKENS + 50, TARGETS, verbose=0)
    later = model.get_weights()[0]
    assert np.flatnonzero((earlier != later).any(1)).tolist() == np.unique(TOKENS + 50).tolist()


def test_a_frozen_variable_has_its_rate_when_it_is_thawed():
    model = transformer(keras)
    model.layers[1].trainable = False
    optimizer = version_1(model, 10, learning_rate=0.045)
    model.layers[1].trainable = True
    assert first_moves(model, optimizer)(model.layers[1].embeddings) > 0.19


# Fine-tuning


def test_fine_tuning_is_gentler_towards_the_stem_and_bold_in_the_head():
    model = transformer(keras)
    move_of = first_moves(model, version_1(model, 10, pretrained=True, learning_rate=1e-4))
    stem = move_of(model.layers[1].embeddings)
    first, _, _, last, head = (move_of(layer.kernel) for layer in dense_layers(model))
    assert stem < first < last
    assert_close([np.divide([stem, last, head], 1e-4)], [[0.6, 1, 40]], tolerance=0.01)


def test_layers_outside_the_given_backbone_are_new():
    backbone = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8), keras.layers.Dense(8)])
    new = keras.layers.Dense(8)
    model = keras.Sequential([keras.Input((4,)), backbone, new, keras.layers.Dense(1)])
    move_of = first_moves(model, version_1(model, 10, pretrained=backbone))
    assert move_of(new.kernel) > 10 * move_of(backbone.layers[-1].kernel)


def test_a_head_that_predicts_words_is_pretrained():
    layers = [keras.layers.Dense(8), keras.layers.Dense(10_000)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    move_of = first_moves(model, version_1(model, 10, pretrained=True))
    assert move_of(layers[1].kernel) < 2 * move_of(layers[0].kernel)


def test_the_end_of_a_backbone_is_no_new_head():
    whole = transformer(keras)
    backbone = keras.Model(whole.input, whole.layers[-2].output)
    move_of = first_moves(backbone, version_1(backbone, 10, pretrained=True))
    *_, widening, last = dense_layers(backbone)
    assert move_of(last.kernel) == pytest.approx(move_of(widening.kernel), rel=0.01)


@support.needs_keras3
def test_lora_alone_says_that_a_model_is_pretrained():
    model = recommender(keras)
    dense_layers(model)[0].enable_lora(2)
    assert choices(version_1(model, 100)) == choices(version_1(model, 100, pretrained=True))


@support.needs_keras3
@pytest.mark.slow
def test_a_lora_run_resumes(tmp_path):
    def compiled():
        model = seeded(transformer)
        for layer in dense_layers(model)[:-1]:
            layer.enable_lora(2)
        model.compile(version_1(model, 16, pretrained=True, state_dtype="int8"), "mse")
        return model

    unbroken, resumed = compiled(), compiled()
    fit(unbroken)
    unbroken.save_weights(tmp_path / "half.weights.h5")
    resumed.load_weights(tmp_path / "half.weights.h5")
    fit(unbroken), fit(resumed)
    assert support.values([dense_layers(resumed)[0].lora_kernel_b])[0].any()
    assert_close([resumed.predict(TOKENS, verbose=0)], [unbroken.predict(TOKENS, verbose=0)], 1e-3)


# An ordinary optimizer


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("pretrained", [False, True])
@pytest.mark.slow
@pytest.mark.once
@pytest.mark.grid
def test_its_config_reproduces_it_on_another_copy_of_the_model(host, pretrained):
    model, twin = seeded(transformer, library(host)), seeded(transformer, library(host))
    optimizer = version_1(model, 8, pretrained=pretrained)
    text = json.dumps(library(host).optimizers.serialize(optimizer))
    remade = tfa.create_optimizer(json.loads(text), host=host)
    assert_same(fit(twin, remade), fit(model, optimizer))


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("build", [transformer, recommender])
@pytest.mark.slow
@pytest.mark.grid
def test_a_saved_model_resumes_exactly(host, build, tmp_path):
    model = seeded(build, library(host))
    fit(model, version_1(model, 16, state_dtype="bfloat16"))
    model.save(tmp_path / "half.keras")
    assert_same(fit(library(host).models.load_model(tmp_path / "half.keras")), fit(model))


def test_the_summary_needs_no_compile(capsys):
    model = transformer(keras)
    version_1(model, 250).summary()
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert any("embedding (50, 32) Muon's Adam 4.44" in row for row in rows)


def test_a_period_shows_in_the_summary_and_warns_in_a_short_run(capsys):
    model = seeded(transformer)
    version_1(model, 160, period=8).summary()
    assert "Muon, period 8" in capsys.readouterr().out
    with pytest.warns(UserWarning, match="only about 3 times in 100 steps"):
        version_1(model, 100, period=32)


def test_a_fit_that_ends_inside_the_warm_up_warns():
    model = recommender(keras)
    fit(model, version_1(model, 1000), epochs=1)
    with pytest.warns(UserWarning, match="ended at step 12, inside Adam's warm-up of 40"):
        fit(model)


# Arguments


def test_an_argument_replaces_the_recipes():
    model = transformer(keras)
    optimizer = version_1(model, 100, momentum=0.5, learning_rate=0.25, clipnorm=2)
    assert (optimizer.momentum, optimizer.clipnorm, optimizer.global_clipnorm) == (0.5, 2, None)
    assert support.as_numpy(optimizer.learning_rate) == 0.25


def test_rate_factor_scales_every_step():
    model = transformer(keras)
    moves = []
    for factor in (1, 0.5):
        move_of = first_moves(model, version_1(model, 10, rate_factor=factor))
        moves.append([move_of(variable) for variable in model.trainable_variables])
    assert_close([np.divide(*moves)], [np.full(len(moves[0]), 2)], tolerance=0.01)


@pytest.mark.parametrize(
    "arguments",
    [
        {"overrides": {"@head": {"lr": 0.02}}},
        {"overrides": {"@head": {"lr_multiplier": 2}}},
        {"lr_multipliers": {"@head": 2}},
    ],
)
def test_a_rate_for_a_selector_replaces_the_recipes_there_alone(arguments):
    model = transformer(keras)
    move_of = first_moves(model, version_1(model, 10, learning_rate=0.01, **arguments))
    plain = first_moves(model, version_1(model, 10, learning_rate=0.01))
    head, table = model.layers[-1].kernel, model.layers[1].embeddings
    assert move_of(head) == pytest.approx(2 * plain(table) / 4.44, rel=0.01)
    assert move_of(table) == plain(table)


def test_an_excluded_matrix_gets_a_rate_that_suits_adam():
    model = transformer(keras)
    layer, table = dense_layers(model)[0], model.layers[1].embeddings
    move_of = first_moves(model, version_1(model, 10, exclude_layers=layer))
    assert move_of(layer.kernel) / move_of(table) == pytest.approx(0.15 / 32 / 0.2, rel=0.01)


def test_an_argument_holds_for_large_tables_too():
    model = recommender(keras, 100_000)
    optimizer = version_1(model, 100, lazy_update=False, beta_1=0.5)
    earlier = fit(model, optimizer)[0]
    model.fit(TOKENS + 50, TARGETS, verbose=0)
    assert (model.get_weights()[0][:50] != earlier[:50]).any()  # Momentum moves absent rows.


def test_another_decay_reaches_the_head_and_spares_vectors():
    model = recommender(keras)
    variables = model.trainable_variables
    for variable in variables:
        variable.assign(np.ones(variable.shape, "float32"))
    optimizer = version_1(model, 100, learning_rate=0.1, weight_decay=0.5)
    support.step(optimizer, [np.zeros(each.shape, "float32") for each in variables], variables)
    means = [value.mean() for value in support.values(variables)]
    assert means[0] == pytest.approx(0.95)
    assert [mean < 1 for mean in means] == [len(each.shape) == 2 for each in variables]


def test_an_unset_flag_keeps_the_recipes_choice():
    model = recommender(keras)
    unset = dict.fromkeys(["learning_rate", "clipnorm", "exclude_layers", "host"])
    assert choices(version_1(model, 100, **unset)) == choices(version_1(model, 100))


def test_arguments_as_people_type_them():
    model = transformer(keras)
    typed = version_1(model, 1e3, pretrained=np.True_, version=1.0)
    assert choices(typed) == choices(version_1(model, np.int64(1000), pretrained=1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": 0}, "steps must be a whole number >= 1"),
        ({"steps": None}, "needs steps"),
        ({"version": 99}, r"version must be one of \[1, 2\]"),
        ({"rate_factor": -1}, "rate_factor must be a number > 0"),
        ({"rate_factor": 2, "lr": 0.1}, "Give only one"),
        ({"pretrained": "yes"}, "'yes' in pretrained matches no variable"),
        ({"pretrained": []}, "pretrained is empty"),
        ({"pretrained": 2}, "pretrained must be True or False"),
        ({"beta_2": 0.9}, "the recipe chooses Muon.*beta_2"),
        ({"model": "resnet"}, "model must be a Keras model"),
    ],
)
def test_a_bad_argument_raises(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        version_1(**{"model": transformer(keras), "steps": 10} | arguments)


def test_a_backbone_of_another_model_raises():
    with pytest.raises(ValueError, match="in pretrained matches no variable"):
        version_1(transformer(keras), 10, pretrained=recommender(keras))


def test_a_frozen_model_raises():
    model = recommender(keras)
    model.trainable = False
    with pytest.raises(ValueError, match="are frozen"):
        version_1(model, 10)


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_an_unbuilt_model_raises(host):
    keras = library(host)
    with pytest.raises(ValueError, match="Build it"):
        version_1(keras.Sequential([keras.layers.Dense(1)]), 10)
