"""What each kind of selector chooses, before and after a reload, and those that choose nothing."""

import copy
import pickle

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, library, space, step, values
from tfa_optreg.transforms import Centralize

MAIN = HOSTS[0]
ALL = ["table", "gamma", "beta", "kernel", "bias", "last_kernel", "last_bias"]


def net(host):
    """Its names mislead."""
    keras = library(host)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(5, 4, name="head"),
            layers.BatchNormalization(name="bias_remover"),
            layers.Conv1D(4, 1, name="norm"),
            layers.Dense(2),
        ]
    )


def moving(model):
    weights = model.trainable_variables
    before = values(weights)
    step(model.optimizer, [np.ones_like(each) for each in before], weights)
    changed = [not np.array_equal(*pair) for pair in zip(before, values(weights), strict=True)]
    return [name for name, has_moved in zip(ALL, changed, strict=True) if has_moved]


def selectors(keras):
    return [
        ("@embeddings", "table"),
        (" @Norms ", "gamma beta"),
        ("@biases", "bias last_bias"),
        ("@matrices", "kernel last_kernel"),
        ("@head", "last_kernel last_bias"),
        (keras.layers.Conv1D, "kernel bias"),
        (lambda variable: len(variable.shape) == 3, "kernel"),
        (["@head", "gamma", keras.layers.Embedding], "table gamma last_kernel last_bias"),
    ]


def only(host, selector):
    return space(host).SGD(1.0, lr_multipliers=[(selector, 1), (".*", 0)])


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_kind_of_selector(host):
    for selector, expected in selectors(library(host)):
        model = net(host)
        model.compile(only(host, selector), "mse")
        assert moving(model) == expected.split()


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_each_kind_means_the_same_after_a_reload(host, tmp_path):
    path = str(tmp_path / ("model.h5" if host == "legacy" else "model.keras"))
    for selector, expected in selectors(library(host))[-4:]:
        model = net(host)
        model.compile(only(host, selector), "mse")
        model.save(path)
        reloaded = library(host).models.load_model(path)
        assert moving(reloaded) == expected.split()
        for twin in (copy.deepcopy(model.optimizer), pickle.loads(pickle.dumps(model.optimizer))):
            other = net(host)
            other.compile(twin, "mse")
            assert moving(other) == expected.split()


def test_a_class_is_not_confused_with_another_of_its_name():
    keras = library(MAIN)
    Dense = type("Dense", (keras.layers.Conv1D,), {})

    def build(optimizer):
        model = net(MAIN)
        model = keras.Sequential(
            [keras.Input((3,)), *model.layers[:2], Dense(4, 1), model.layers[3]]
        )
        model.compile(optimizer, "mse")
        return model

    original = build(only(MAIN, Dense))
    optimizer = original.optimizer
    assert moving(build(type(optimizer).from_config(optimizer.get_config()))) == ["kernel", "bias"]


@pytest.mark.parametrize("host", HOSTS)
def test_without_a_model_roles_follow_names_and_shapes_and_the_head_raises(host):
    paths = ["bn1/beta", "dense/bias", "dense/kernel", "words/embeddings"]
    start = [np.ones(shape, "float32") for shape in [2, 2, (2, 2), (2, 2)]]
    factors = {"@norms": 1, "@biases": 2, "@matrices": 3, "@embeddings": 4}
    weights = support.variables(host, start, paths)
    step(space(host).SGD(1.0, lr_multipliers=factors), start, weights)
    assert [float(each.mean()) for each in values(weights)] == [0, -1, -2, -3]
    for selector in ("@head", library(host).layers.Dense):
        with pytest.raises(ValueError, match="Only a model can tell"):
            step(only(host, selector), start, weights)


@pytest.mark.filterwarnings("ignore:The pattern '..' .* has no effect")
def test_an_optimizer_that_was_built_first_learns_the_roles_when_it_is_compiled():
    keras = library(MAIN)

    class RMSNorm(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=shape[-1:], initializer="ones")

        def call(self, x):
            return x * self.w

    model = keras.Sequential([keras.Input((2,)), RMSNorm(name="first")])
    optimizer = only(MAIN, "@norms")
    optimizer.build(model.trainable_variables)
    model.compile(optimizer, "mse")
    step(optimizer, [[1.0, 1.0]], model.trainable_variables)
    support.assert_same(model.get_weights(), [[0, 0]])


def test_groups_take_roles():
    ours = space(MAIN)
    model = net(MAIN)
    model.compile(ours.MultiOptimizer([(ours.SGD(1.0), ["@head", "@norms"])], default=ours.SGD(0)))
    twin = net(MAIN)
    twin.compile(ours.MultiOptimizer.from_config(model.optimizer.get_config()))
    assert moving(model) == moving(twin) == ["gamma", "beta", "last_kernel", "last_bias"]


def test_addons_helper_takes_roles():
    bias = support.variable(MAIN, [1.0], "dense/bias")
    is_matched = tfa.optimizers.utils.is_variable_matched_by_regexes
    assert is_matched(bias, "@biases") and not is_matched(bias, "@norms")


def test_a_mistyped_role_raises_and_one_that_matches_nothing_warns():
    with pytest.raises(ValueError, match="Did you mean '@norms'"):
        only(MAIN, "@norm")
    model = net(MAIN)
    model.compile(only(MAIN, ["@head", "@adapters"]), "mse")
    with pytest.warns(UserWarning, match="'@adapters' in lr_multipliers matches no variable"):
        moving(model)


def test_an_optimizer_that_was_built_with_the_wrong_slots_mends_them_when_it_is_compiled():
    keras = library(MAIN)

    class MyEmbedding(keras.layers.Layer):
        def build(self, shape):
            self.w = self.add_weight(name="w", shape=(2, 2), initializer="zeros")

        def call(self, x):
            return x @ self.w

    model = keras.Sequential([keras.Input((2,)), MyEmbedding(name="first")])
    optimizer = space(MAIN).Muon(1.0, nesterov=False)
    optimizer.build(model.trainable_variables)
    with pytest.warns(UserWarning, match="wrong slots for .*first/w"):
        model.compile(optimizer, "mse")
    step(optimizer, [[[1.0, -2.0], [3.0, 4.0]]], model.trainable_variables)
    support.assert_close(model.get_weights(), [[[-1, 1], [-1, -1]]])  # Adam's first step.


def test_a_variable_can_be_a_level():
    model = net(MAIN)
    levels = [model.weights[0], [model.weights[-1], "unused"], "/"]
    multipliers = tfa.layerwise_decay(levels, 0.5)
    assert list(multipliers.values()) == [0.25, 0.5, 1]


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_addons_extension_of_a_stock_class_takes_what_needs_no_model(host):
    extended = tfa.optimizers.extend_with_decoupled_weight_decay(support.stock(host).SGD)
    with pytest.raises(ValueError, match="does not know its model"):
        extended(0.5, exclude_from_weight_decay="@head")
    weights = support.variables(host, [[1.0]] * 3, ["a/kernel", "a/bias", "b/kernel"])
    optimizer = extended(0.5, exclude_from_weight_decay=["@biases", weights[2]])
    step(extended.from_config(optimizer.get_config()), [[0.0]] * 3, weights)
    support.assert_same(values(weights), [[0.5], [1], [1]])


@pytest.mark.filterwarnings("ignore:The pattern '..' .* has no effect")
def test_an_optimizer_knows_all_models_that_were_compiled_with_it():
    keras = library(MAIN)
    parts = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]) for _ in range(2)]
    optimizer = only(MAIN, keras.layers.Dense)
    for part in parts:
        part.compile(optimizer)
    biases = [part.layers[0].bias for part in parts]
    step(optimizer, [[1.0, 1.0]] * 2, biases)
    support.assert_same(values(biases), [[-1, -1]] * 2)


@pytest.mark.parametrize("host", support.NEW_HOSTS)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.filterwarnings("ignore:The pattern '..' .* has no effect")
def test_the_head_moves_on_when_a_layer_is_added(host, in_place):
    keras = library(host)
    old, new = keras.layers.Dense(2), keras.layers.Dense(2)
    model = keras.Sequential([keras.Input((2,)), old])
    optimizer = only(host, "@head")
    model.compile(optimizer, "mse")
    step(optimizer, [[1.0, 1.0]], [old.bias])
    if in_place:
        model.add(new)
    else:
        model = keras.Sequential([model, new])
    model.compile(optimizer, "mse")
    model(np.zeros((1, 2), "float32"))
    step(optimizer, [[1.0, 1.0]] * 2, [old.bias, new.bias])
    support.assert_same(values([old.bias, new.bias]), [[-1, -1]] * 2)


def test_a_role_inside_a_pattern_raises():
    with pytest.raises(ValueError, match="Give a list"):
        only(MAIN, "bias|@norms")


# Nested models


def nest(host, name="backbone"):
    """Dense layers without biases: `stem` and `deep` are in the backbone, `deep` in its stage."""
    keras = library(host)

    def around(layers, name=None):
        x = given = keras.Input((2,))
        for layer in layers:
            x = layer(x)
        return keras.Model(given, x, name=name)

    stem, deep, head = (keras.layers.Dense(2, use_bias=False, name=each) for each in NESTED)
    stage = around([around([deep])], "stage_1")
    return around([around([stem, stage], name), head], "outer")


NESTED = ["stem", "deep", "head"]


def moved(model):
    weights = model.trainable_variables
    before = values(weights)
    step(model.optimizer, [np.ones_like(each) for each in before], weights)
    pairs = zip(NESTED, before, values(weights), strict=True)
    return " ".join(name for name, old, new in pairs if not np.array_equal(old, new))


def with_selector(host, selector, name="backbone"):
    model = nest(host, name)
    model.compile(only(host, selector), "mse")
    return model


@pytest.mark.parametrize("host", support.NEW_HOSTS)
def test_a_pattern_names_a_nested_model(host):
    model = nest(host)
    for pattern, expected in [
        ("backbone", "stem deep"),
        ("(?i)^BACKBONE/", "stem deep"),
        ("back|backbone", "stem deep"),
        ("backbone/stem", "stem"),
        ("stage", "deep"),
        (r"stage_\d/deep/kernel$", "deep"),
        ("backbone/stage_1/deep", "deep"),
        ("backbone/(?!stem)", "deep"),
        ("^(?!backbone)", "head"),
        ("^(?!stem).*", "deep head"),
    ]:
        model.compile(only(host, pattern), "mse")
        assert moved(model) == expected, pattern


@pytest.mark.parametrize("host", support.NEW_HOSTS)
def test_no_outermost_or_automatic_name_counts_and_no_part_of_a_name(host):
    model = nest(host, "densenet121")
    for pattern in ("outer", "functional", "model", "dense"):
        model.compile(only(host, pattern), "mse")
        with pytest.raises(ValueError, match=r"nested models are .'densenet121', 'stage_1'"):
            moved(model)


def test_a_nested_model_is_known_by_the_name_of_its_own_class():
    keras = library(MAIN)
    Encoder = type("Encoder", (keras.Model,), {})
    inner = nest(MAIN)
    encoder = Encoder(inner.inputs[0], inner.layers[1](inner.inputs[0]))
    model = keras.Sequential([keras.Input((2,)), encoder, inner.layers[2]], name="outer")
    model.compile(only(MAIN, "encoder"), "mse")
    assert moved(model) == "stem deep"


def test_a_nested_model_s_name_serves_every_argument_even_after_a_build():
    ours = space(MAIN)
    model = nest(MAIN)
    built = only(MAIN, "backbone")
    built.build(model.trainable_variables)
    for optimizer in (built, ours.MultiOptimizer([(ours.SGD(), "backbone")], default=ours.SGD(0))):
        model.compile(optimizer, "mse")
        assert moved(model) == "stem deep"
    model.compile(ours.Muon(exclude_layers="stage", transforms=Centralize(only="backbone/stem")))
    assert moved(model) == "deep head"
    assert model.optimizer.get_slot(model.weights[1], "v") is not None


@pytest.mark.parametrize("host", KERAS_HOSTS)
def test_a_nested_model_s_name_means_the_same_after_a_reload(host, tmp_path):
    path = str(tmp_path / ("model.h5" if host == "legacy" else "model.keras"))
    model = with_selector(host, "backbone/stage_1")
    moved(model)
    model.save(path)
    assert moved(library(host).models.load_model(path)) == "deep"
    renamed = nest(host, "trunk")
    renamed.compile(pickle.loads(pickle.dumps(model.optimizer)), "mse")
    assert moved(renamed) == "deep"


@pytest.mark.parametrize("is_format_1", [False, True])
def test_a_released_config_s_patterns_choose_what_they_chose_and_are_not_refused(is_format_1):
    model = nest(MAIN)
    model.compile(space(MAIN).SGD(lr_multipliers={"backbone": 0, "haed": 0, "head": 0}), "mse")
    lacking = {"nested_paths", "selectors_checked"}
    if is_format_1:
        lacking |= {"variable_paths", "paths_in_model_order", "state_dtype"}
    config = {
        key: value for key, value in model.optimizer.get_config().items() if key not in lacking
    }
    model.compile(space(MAIN).SGD.from_config(config), "mse")
    with pytest.warns(UserWarning) as caught:
        assert moved(model) == "stem deep"
    assert any("keeps that meaning" in str(each.message) for each in caught)
    model.compile(space(MAIN).SGD.from_config(model.optimizer.get_config()), "mse")
    with pytest.warns(UserWarning, match="matches no variable"):
        assert moved(model) == "stem deep"


# Selectors that choose nothing


def assert_refused(optimizer, weights, message):
    before = values(weights)
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            step(optimizer, [np.ones_like(each) for each in before], weights)
    support.assert_same(values(weights), before)


@pytest.mark.parametrize("host", HOSTS)
def test_a_pattern_that_chooses_nothing_raises_without_a_model(host):
    weights = support.variables(host, [[1.0], [1.0]], ["a/kernel", "b/kernel"])
    optimizer = space(host).SGD(1.0, lr_multipliers={"b/": 0.5})
    assert_refused(optimizer, weights[:1], "'b/' in lr_multipliers matches no.*optimizer.build")
    step(optimizer, [[1.0], [1.0]], weights)
    support.assert_same(values(weights), [[0], [0.5]])


@support.slow_after_the_first(KERAS_HOSTS)
def test_fit_is_refused_until_the_selector_is_mended(host):
    model = support.small_model(host, space(host).SGD(lr_multipliers={"haed": 2}))
    before = model.get_weights()
    for _ in range(2):
        with pytest.raises(ValueError, match="'haed' in lr_multipliers"):
            support.fit(model)
    support.assert_same(model.get_weights(), before)
    model.optimizer.lr_multipliers = {"head": 2}
    support.fit(model)
    assert not np.array_equal(model.get_weights()[-1], before[-1])


def test_each_argument_refuses_a_selector_that_chooses_nothing():
    ours, layers = space(MAIN), library(MAIN).layers
    model, twin = net(MAIN), net(MAIN)
    rate = {"learning_rate": 1}
    for optimizer in [
        ours.Adam(overrides={"haed": rate}),
        ours.Adam(overrides=[(["haed", "tale"], rate)]),
        ours.Adam(overrides=[([], rate)]),
        ours.Adam(overrides={layers.Conv2D: rate}),
        ours.Adam(overrides={lambda variable: False: rate}),
        ours.Adam(overrides={twin.layers[0]: rate}),
        ours.Adam(overrides=[(twin.weights[0], rate)]),
        ours.Adam(exclude_from_weight_decay=["bais"]),
        ours.Adam(transforms=Centralize(only="kernal")),
        ours.Adam(transforms=Centralize(only="gamma")),
        ours.Muon(exclude_layers="haed"),
        ours.Muon(input_axes={"haed": 0}),
        ours.Muon(output_splits={"qkv": 3}),
        ours.Lookahead(ours.SGD(), overrides={"haed": {"slow_step_size": 1}}),
        ours.MultiOptimizer([(ours.SGD(), "haed")], default=ours.SGD()),
        ours.MultiOptimizer([(ours.SGD(), "haed"), (ours.SGD(), model)]),
        ours.MultiOptimizer([(ours.SGD(), "head")], default=ours.SGD(), overrides={"haed": rate}),
        ours.MultiOptimizer([(ours.SGD(), "head")], default=ours.SGD(overrides={"head": rate})),
    ]:
        model.compile(optimizer, "mse")
        assert_refused(optimizer, model.trainable_variables, "matches (no|only)")


@pytest.mark.filterwarnings("ignore")
def test_what_may_choose_nothing():
    ours, keras = space(MAIN), library(MAIN)
    model = nest(MAIN)
    model.get_layer("head").trainable = False
    weights = model.trainable_variables
    rate = {"learning_rate": 1}
    for optimizer in [
        ours.SGD(overrides={"@norms": rate, "head": rate, ("stem", "haed"): rate}),
        ours.SGD(lr_multipliers=dict.fromkeys(model.layers, 0.5)),
        ours.SGD(lr_multipliers=[(support.variable(MAIN, 1.0, "temperature"), 0.5)]),
        ours.SGD(exclude_from_weight_decay=["LayerNorm", "layer_norm", "bias"]),
        ours.AdamW(1e-4, 1e-3, exclude_from_weight_decay=["var1"]),
        ours.MultiOptimizer([(ours.SGD(), "stem")], default=ours.SGD(), overrides={"deep": rate}),
        ours.MultiOptimizer([(ours.SGD(), "head")], default=ours.SGD()),
        ours.MultiOptimizer([(ours.SGD(), model), (ours.SGD(), net(MAIN))]),
    ]:
        model.compile(optimizer, "mse")
        step(optimizer, [np.ones((2, 2), "float32")] * 2, weights)
        assert values([optimizer.iterations]) == [1]

    # The second model has no variables yet when the first takes its step.
    later = keras.Sequential([keras.layers.Dense(1, name="later", bias_initializer="zeros")])
    optimizer = ours.SGD(1.0, lr_multipliers={"later": 0.5})
    for each in (later, model):
        each.compile(optimizer, "mse")
    step(optimizer, [np.ones((2, 2), "float32")] * 2, weights)
    later(np.zeros((1, 1), "float32"))
    step(optimizer, [[1.0]], later.weights[1:])
    assert values(later.weights[1:]) == [-0.5]


def test_a_config_is_refused_if_it_was_never_trained_with_or_is_for_another_model():
    model = with_selector(MAIN, "haed")
    model.compile(copy.deepcopy(model.optimizer), "mse")
    assert_refused(model.optimizer, model.trainable_variables, "'haed'")
    model.compile(only(MAIN, model.get_layer("backbone")), "mse")
    moved(model)
    keras = library(MAIN)
    other = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])
    other.compile(space(MAIN).SGD.from_config(model.optimizer.get_config()), "mse")
    assert_refused(other.optimizer, other.trainable_variables, "matches no variable")


@pytest.mark.filterwarnings("ignore")
def test_a_config_s_choice_reaches_a_variable_that_joins_later():
    weights = support.variables(MAIN, [[0.0], [0.0]], ["a/kernel", "b/kernel"])
    original = space(MAIN).SGD(1.0, lr_multipliers=[(weights[1], 0.5)])
    step(original, [[0.0], [0.0]], weights)
    optimizer = space(MAIN).SGD.from_config(original.get_config())
    for weight in weights:
        step(optimizer, [[1.0]], [weight])
    support.assert_same(values(weights), [[-1], [-0.5]])


def test_groups_that_were_formed_without_the_model_are_refused():
    ours, model = space(MAIN), nest(MAIN)
    optimizer = ours.MultiOptimizer([(ours.SGD(0), "backbone")], default=ours.SGD())
    optimizer.build(model.trainable_variables)
    model.compile(optimizer, "mse")
    assert_refused(optimizer, model.trainable_variables, "built before it knew its model")


def test_an_exception_behind_its_rule_is_refused():
    model = nest(MAIN)
    backbone = model.get_layer("backbone")
    for broad, narrow in [("backbone", "stem"), (backbone, backbone.get_layer("stem"))]:
        model.compile(space(MAIN).SGD(lr_multipliers={broad: 0.1, narrow: 0}), "mse")
        assert_refused(model.optimizer, model.trainable_variables, "Put the narrower one first")


def test_an_option_without_effect_is_refused_unless_a_file_has_it():
    cls = space(MAIN).AdagradDA
    for arguments in ({"weight_decay": 0.1}, {"overrides": {"a": {"weight_decay": 0.1}}}):
        with pytest.raises(ValueError, match="weight_decay has no effect on AdagradDA"):
            cls(**arguments)
    with pytest.warns(UserWarning, match="has no effect"):
        cls.from_config(cls().get_config() | {"weight_decay": 0.1})


@pytest.mark.filterwarnings("ignore:.*seems to be reused")
def test_a_schedule_does_not_carry_on_in_a_model_that_comes_later():
    ours = space(MAIN)
    optimizer = ours.SGD(ours.WarmUp(1.0, 5))
    first, second, late = nest(MAIN), nest(MAIN), nest(MAIN)
    for model in (first, second):
        model.compile(optimizer, "mse")
    moved(first), moved(second)
    with pytest.raises(ValueError, match="has trained another model"):
        late.compile(optimizer, "mse")  # On JAX, this builds it.
        moved(late)
    optimizer.reset_state()
    late.compile(optimizer, "mse")
    moved(late)
    assert values([optimizer.iterations]) == [1]


def test_an_unbuilt_model_has_no_levels():
    keras = library(MAIN)
    layers = [keras.layers.Dense(2), keras.layers.Dropout(0.1), keras.layers.Dense(2)]
    with pytest.raises(ValueError, match="not built"):
        tfa.layerwise_decay(keras.Sequential(layers), 0.5)


def test_a_list_that_is_typed_as_one_pattern_raises():
    optimizer = space(MAIN).Adam(weight_decay=0.1, exclude_from_weight_decay="bias, gamma")
    with pytest.raises(ValueError, match="'bias, gamma'"):
        support.fit(support.small_model(MAIN, optimizer))
