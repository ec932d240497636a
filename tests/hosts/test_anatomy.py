"""Roles, axes, heads and depths, read from models of each kind."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import NEW_HOSTS, library
from tfa_optreg.parts.paths import path_of

every_keras = pytest.mark.parametrize("host", NEW_HOSTS)


def depths(model, *layers):
    anatomy = tfa.anatomy_of(model)
    return [{anatomy[weight].depth for weight in layer.weights} for layer in layers]


def one_level_each(layers):
    return [{depth} for depth in range(len(layers))]


def head(model):
    return {path_of(weight) for weight, each in tfa.anatomy_of(model).items() if each.is_in_head}


def paths(*layers):
    return {path_of(weight) for layer in layers for weight in layer.weights}


def matrices_by_level(model):
    found = [each.depth for each in tfa.anatomy_of(model).values() if each.role == "matrix"]
    return [found.count(depth) for depth in range(max(found) + 1)]


def block_class(keras):
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = keras.layers.LayerNormalization()
            self.attention = keras.layers.MultiHeadAttention(2, 2)
            self.up, self.down = keras.layers.Dense(8), keras.layers.Dense(4)

        def call(self, x):
            x = x + self.attention(self.norm(x), x)
            return x + self.down(self.up(x))

    return Block


# Roles and axes

KERNELS = {
    "Dense": ((3,), (5, 4), (0,), (1,), (), 1),
    "Conv2D": ((6, 3), (5, 5, 4), (0, 1, 2), (3,), (), 1),
    "Conv1DTranspose": ((6, 3), (5, 4), (0, 2), (1,), (), 1),
    "DepthwiseConv2D": ((3,), (5, 5, 4), (0, 1), (2, 3), (), 1),
    "EinsumDense": (("bei,eio->beo", (5, 6)), (5, 4), (1,), (2,), (0,), 1),
}


@every_keras
@pytest.mark.parametrize("kind", KERNELS)
def test_the_layer_tells_its_kernels_axes_whatever_its_name(host, kind):
    keras = library(host)
    arguments, shape, *axes = KERNELS[kind]
    layer = getattr(keras.layers, kind)(*arguments, name="embedding_norm")
    record = tfa.anatomy_of(keras.Sequential([keras.Input(shape), layer]))[layer.weights[0]]
    assert (record.role, *record.axes) == ("matrix", *axes)


@every_keras
def test_each_role(host):
    keras = library(host)
    layers = keras.layers
    table, norm = layers.Embedding(9, 4, name="a"), layers.BatchNormalization(name="b")
    attention, slope = layers.MultiHeadAttention(2, 3, name="c"), layers.PReLU(name="d")
    given = keras.Input((5,), dtype="int32")
    x = norm(table(given))
    anatomy = tfa.anatomy_of(keras.Model(given, slope(attention(x, x))))

    def roles(layer):
        return [anatomy[weight].role for weight in layer.weights]

    assert roles(table) == ["embedding"]
    assert roles(norm) == ["norm", "norm", "other", "other"]
    assert roles(slope) == ["other"]
    assert roles(attention) == ["matrix", "bias"] * 4
    assert [anatomy[weight].axes.inputs for weight in attention.weights[::2]] == [(0,)] * 3 + [
        (0, 1)
    ]
    assert anatomy[attention.weights[1]].axes is None
    assert len(anatomy) == 14 and "embedding" in repr(anatomy)


@support.needs_keras3
def test_lora_factors_are_adapters_at_their_layers_level():
    keras = library("keras3")
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.Dense(2)])
    before = tfa.anatomy_of(model)[model.layers[0].bias].depth
    model.layers[0].enable_lora(2)
    anatomy = tfa.anatomy_of(model)
    factors = [anatomy[model.layers[0].lora_kernel_a], anatomy[model.layers[0].lora_kernel_b]]
    assert [(each.role, each.depth) for each in factors] == [("adapter", before)] * 2


@every_keras
def test_a_weight_of_a_users_layer_is_judged_by_whole_words(host):
    keras = library(host)
    roles = {"decomposition": "matrix", "w_scale": "matrix", "pos_table": "embedding"}

    class Own(keras.layers.Layer):
        def build(self, shape):
            self.held = [self.add_weight(name=name, shape=(4, 4)) for name in roles]

        def call(self, x):
            return x

    anatomy = tfa.anatomy_of(keras.Sequential([keras.Input((4,)), Own()]))
    assert [each.role for each in anatomy.values()] == list(roles.values())


def own_layer(keras, shapes, use):
    """A layer with weights of these names and shapes, whose call is `use(x, *weights)`."""

    class Own(keras.layers.Layer):
        def build(self, shape):
            self.held = [self.add_weight(name=name, shape=shapes[name]) for name in shapes]

        def call(self, x):
            return use(x, *(weight * 1 for weight in self.held))

    return Own()


def operations(host):
    return library(host).ops if host == "keras3" else support.tf.experimental.numpy


USES = {
    "added": ("embedding", lambda ops, x, w: x + w),
    "joined": ("embedding", lambda ops, x, w: ops.concatenate([x, ops.stack([w, w])], 1)),
    "masking": ("embedding", lambda ops, x, w: ops.where(x > 0, x, w)),
    "looked up": ("embedding", lambda ops, x, w: ops.take(w, ops.argmax(x, -1), axis=0)),
    "given out": ("embedding", lambda ops, x, w: ops.stack([w, w])),
    "multiplied": ("matrix", lambda ops, x, w: ops.matmul(x, ops.transpose(w))),
    "in an einsum": ("matrix", lambda ops, x, w: ops.einsum("bti,io->bto", x, w)),
    "a factor": ("matrix", lambda ops, x, w: x + ops.matmul(w, w)),
}


@every_keras
@pytest.mark.parametrize("case", USES)
def test_a_weight_whose_name_says_nothing_is_judged_by_its_use(host, case):
    keras = library(host)
    role, use = USES[case]
    layer = own_layer(keras, {"thing": (4, 4)}, lambda x, w: use(operations(host), x, w))
    last = keras.layers.Dense(2)
    given = keras.Input((4, 4), batch_size=2)
    model = keras.Model(given, last(layer(given)))
    assert tfa.anatomy_of(model)[layer.weights[0]].role == role
    assert head(model) == paths(last)


@every_keras
def test_latents_that_pass_through_kernels_are_no_matrix_and_a_last_table_is_no_head(host):
    keras = library(host)

    class Pooling(keras.Model):
        def __init__(self):
            super().__init__()
            self.seeds = self.add_weight(name="seeds", shape=(3, 4))
            self.attention = keras.layers.MultiHeadAttention(2, 2)
            self.last = own_layer(keras, {"w": (4, 4)}, operations(host).matmul)
            self.offsets = self.add_weight(name="offsets", shape=(3, 4))

        def call(self, x):
            seeds = operations(host).stack([self.seeds * 1] * 2)
            return self.last(self.attention(seeds, x)) + self.offsets

    model = Pooling()
    model(np.zeros((2, 5, 4), "float32"))
    anatomy = tfa.anatomy_of(model)
    roles = [anatomy[each].role for each in (model.seeds, model.offsets, *model.last.weights)]
    assert roles == ["embedding", "embedding", "matrix"]
    assert head(model) == paths(model.last)


@every_keras
@pytest.mark.parametrize(
    ("shapes", "role"),
    [
        ({"object_queries": (4, 4)}, "embedding"),
        ({"query": (4, 4)}, "embedding"),
        ({"thing": (1, 4, 4)}, "embedding"),
        ({"query": (4, 4), "key": (4, 4)}, "matrix"),
        ({"w_latent": (4, 4)}, "matrix"),
    ],
)
def test_in_a_product_the_name_or_the_shape_tells_queries_from_a_matrix(host, shapes, role):
    keras = library(host)
    layer = own_layer(keras, shapes, lambda x, w, *_: operations(host).matmul(w, x))
    model = keras.Sequential([keras.Input((4, 4)), layer])
    assert tfa.anatomy_of(model)[layer.weights[0]].role == role


@every_keras
def test_a_trace_leaves_a_layer_the_loss_and_the_tensors_of_its_last_call(host):
    keras, ops = library(host), operations(host)

    def use(x, w):
        layer.scores = ops.matmul(x, w)
        layer.add_loss(ops.sum(layer.scores))
        return layer.scores

    layer = own_layer(keras, {"w": (4, 4)}, use)
    model = keras.Sequential([keras.Input((4,)), layer])
    scores = support.as_numpy(model(np.ones((3, 4), "float32")))
    tfa.anatomy_of(model)
    support.assert_close(support.values([layer.scores, *model.losses]), [scores, scores.sum()])


@pytest.mark.parametrize("host", support.HOSTS)
def test_without_a_model_muon_gives_tokens_adams_step(host):
    gradients = [np.random.RandomState(0).normal(size=shape) for shape in ((1, 4, 8), (4, 8))]
    gradients = [gradient.astype("float32") for gradient in gradients]
    names = ["vit/extra", "vit/mask_tokens"]
    weights = support.variables(host, [0 * gradient for gradient in gradients], names)
    support.step(support.make("Muon", host, nesterov=False), gradients, weights)
    support.assert_close(support.values(weights), [-0.001 * np.sign(each) for each in gradients])


# Heads and depths


@every_keras
@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called")
def test_a_subclass_is_read_in_the_order_of_its_call_and_not_of_its_making(host):
    keras = library(host)
    Block = block_class(keras)

    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.last, self.unused = keras.layers.Dense(2), keras.layers.Dense(2)
            self.final_norm = keras.layers.LayerNormalization()
            self.blocks = [Block() for _ in range(3)]
            self.first = keras.layers.Dense(4)

        def call(self, x):
            x = self.first(x)
            for block in self.blocks[::-1]:
                x = block(x)
            return self.last(self.final_norm(x))

    model = Net()
    model(np.zeros((2, 5, 3), "float32"))
    model.unused.build((None, 3))
    before = support.values(model.weights)
    levels = [model.first, *model.blocks[::-1], model.last]
    assert depths(model, *levels) == one_level_each(levels)
    assert depths(model, model.final_norm, model.unused) == [{3}, {None}]
    assert head(model) == paths(model.last)
    support.assert_same(support.values(model.weights), before)


@every_keras
def test_blocks_are_found_inside_stages_inside_a_backbone(host):
    keras = library(host)
    Block = block_class(keras)
    blocks = [Block() for _ in range(4)]
    stem, last = keras.layers.Dense(4), keras.layers.Dense(2)
    backbone = keras.Sequential([stem, keras.Sequential(blocks[:2]), keras.Sequential(blocks[2:])])
    model = keras.Sequential([keras.Input((5, 3)), backbone, last])
    model(np.zeros((2, 5, 3), "float32"))
    assert tfa.layerwise_decay(model, 0.5) == {
        level: 0.5 ** (5 - depth) for depth, level in enumerate([stem, *blocks, last])
    }


@every_keras
def test_each_output_has_a_head_and_a_plain_stack_has_a_level_for_each_layer(host):
    keras = library(host)
    first, second, left, right = (keras.layers.Dense(4) for _ in range(4))
    norm = keras.layers.BatchNormalization()
    given = keras.Input((3,))
    early = norm(first(given))
    model = keras.Model(given, [left(early), right(second(early))])
    assert head(model) == paths(left, right)
    assert depths(model, first, norm, second, left, right) == [{0}, {0}, {1}, {2}, {2}]


@every_keras
def test_a_tied_embedding_is_not_in_the_head(host):
    keras = library(host)
    einsum = keras.ops.einsum if host == "keras3" else support.tf.einsum

    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.table, self.hidden = keras.layers.Embedding(7, 4), keras.layers.Dense(4)

        def call(self, ids):
            return einsum("btd,vd->btv", self.hidden(self.table(ids)), self.table.embeddings)

    model = Tied()
    model(np.zeros((2, 5), "int32"))
    assert head(model) == set()
    assert depths(model, model.table, model.hidden) == [{0}, {1}]


@every_keras
def test_a_head_that_only_training_uses_is_found_and_no_statistic_moves(host):
    keras = library(host)

    class Projecting(keras.Model):
        def __init__(self):
            super().__init__()
            self.body, self.last = (
                keras.layers.Dense(4, bias_initializer="ones"),
                keras.layers.Dense(2),
            )
            self.norm = keras.layers.BatchNormalization()

        def call(self, x, training=False):
            x = self.norm(self.body(x), training=training)
            return self.last(x) if training else x

    model = Projecting()
    model(np.zeros((2, 3), "float32"), training=True)
    before = support.values(model.weights)
    assert head(model) == paths(model.last)
    support.assert_same(support.values(model.weights), before)


@every_keras
def test_a_u_nets_encoder_is_no_stem(host):
    keras = library(host)
    down, up = ([keras.layers.Conv1D(width, 1) for width in (2, 2, 3, 3)] for _ in range(2))
    bottom = [keras.layers.Conv1D(4, 1) for _ in range(3)]
    given = keras.Input((4, 1))
    outer = down[1](down[0](given))
    inner = down[3](down[2](outer))
    x = bottom[2](bottom[1](bottom[0](inner)))
    x = up[1](up[0](keras.layers.concatenate([x, inner])))
    x = up[3](up[2](keras.layers.concatenate([x, outer])))
    assert matrices_by_level(keras.Model(given, x)) == [1, 1, 1, 1, 3, 1, 1, 1, 1]


@every_keras
def test_a_call_that_cannot_be_traced_warns_that_the_order_is_a_guess(host):
    keras = library(host)

    class Once(keras.Model):
        def __init__(self):
            super().__init__()
            self.first, self.last = keras.layers.Dense(4), keras.layers.Dense(2)
            self.is_broken = False

        def call(self, x):
            assert not self.is_broken
            return self.last(self.first(x))

    model = Once()
    model(np.zeros((2, 3), "float32"))
    model.is_broken = True
    with pytest.warns(UserWarning, match="cannot be traced"):
        assert head(model) == paths(model.last)


def test_an_unbuilt_model_has_no_anatomy():
    keras = library(NEW_HOSTS[0])
    model = keras.Sequential([block_class(keras)(), keras.layers.Dense(2)])
    with pytest.raises(ValueError, match="no weights yet"):
        tfa.anatomy_of(model)


# Real architectures

RESNET50 = [1, 4, 3, 3, 4, 3, 3, 3, 4, 3, 3, 3, 3, 3, 4, 3, 3, 1]


@pytest.mark.slow
@pytest.mark.once
@every_keras
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("ResNet50", RESNET50),
        ("MobileNetV2", [3] * 17 + [1, 1]),  # The first block, of other layers, joins the stem.
        ("EfficientNetB0", [5] * 16 + [1, 1]),
    ],
)
@pytest.mark.grid
def test_keras_applications(host, name, expected):
    model = getattr(library(host).applications, name)(weights=None)
    assert matrices_by_level(model) == expected
    assert len(tfa.layerwise_decay(model, 0.9)) == len(expected)
    assert head(model) == paths(model.layers[-1])
    for weight, record in tfa.anatomy_of(model).items():
        assert (record.role == "norm") == path_of(weight).endswith(("gamma", "beta"))


SIZES = {"vocabulary_size": 50, "num_layers": 3, "hidden_dim": 16, "intermediate_dim": 32}


@pytest.mark.slow
@pytest.mark.once
@support.needs_keras3
def test_keras_hubs_models():
    """keras-hub follows Keras's releases late, so this needs the `finetune` extra."""
    hub = pytest.importorskip("keras_hub").models
    gpt2 = hub.GPT2CausalLM(hub.GPT2Backbone(num_heads=2, **SIZES), preprocessor=None)
    assert (matrices_by_level(gpt2), head(gpt2)) == ([0, 6, 6, 6], set())

    bert = hub.BertTextClassifier(hub.BertBackbone(num_heads=2, **SIZES), 3, preprocessor=None)
    assert matrices_by_level(bert) == [0, 6, 6, 6, 1, 1]
    assert head(bert) == {"logits/kernel", "logits/bias"}

    heads = {"num_query_heads": 4, "num_key_value_heads": 2}
    llama = hub.LlamaCausalLM(hub.LlamaBackbone(**heads, **SIZES), preprocessor=None)
    assert matrices_by_level(llama) == [0, 7, 7, 7, 1]
    assert head(llama) == {"token_embedding/reverse_embeddings"}

    mixtral = hub.MixtralBackbone(num_experts=4, top_k=2, **heads, **SIZES)
    experts = [each for weight, each in tfa.anatomy_of(mixtral).items() if "expert" in weight.name]
    assert [each.axes[:3] for each in experts] == [((1,), (2,), (0,))] * 9

    vit = hub.ViTBackbone((16, 16, 3), 4, num_layers=12, num_heads=2, hidden_dim=16, mlp_dim=32)
    vit = hub.ViTImageClassifier(vit, 3, preprocessor=None)
    assert matrices_by_level(vit) == [1, *[6] * 12, 1]

    stages = [[64, 8, 16, 16], [2, 2, 2, 2], [1, 2, 2, 2]]
    resnet = hub.ResNetImageClassifier(hub.ResNetBackbone([64], [7], *stages, "basic_block"), 3)
    assert matrices_by_level(resnet) == [1, 2, 2, 3, 2, 3, 2, 3, 2, 1]
