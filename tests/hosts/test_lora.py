"""LoRA through a file, in the cases that the zoo's plain resumes do not have."""

import h5py
import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.saving.test_loading import train, warned
from tests.support import assert_close, assert_same, keras, values

pytestmark = support.needs_keras3

X = np.random.RandomState(0).normal(size=(4, 8)).astype("float32")
REDRAWN = "drawn anew"


def net(optimizer=None, seed=0, **arguments):
    keras.utils.set_random_seed(seed)
    layers = [keras.layers.Dense(8, use_bias=False, lora_rank=2, **arguments) for _ in range(2)]
    model = keras.Sequential([keras.Input((8,)), *layers])
    if optimizer is not None:
        model.compile(optimizer, "mse")
    return model


def saved(folder, optimizer=None, **arguments):
    model = net(optimizer or tfa.optimizers.Adam(0.1), **arguments)
    for layer in model.layers:
        layer.lora_kernel_b.assign(np.random.RandomState(1).normal(size=(2, 8)))
    if optimizer is None:
        train(model)
    else:
        model.optimizer.build(model.trainable_variables)
    model.save_weights(path := f"{folder}/m.weights.h5")
    return model, path


def outputs(model):
    return [support.as_numpy(model(X)).astype("float32")]


def learns(model):
    return all(values([layer.lora_kernel_a])[0].any() for layer in model.layers)


@pytest.mark.parametrize("dtype", ["mixed_bfloat16", "bfloat16"])
def test_a_kernel_that_keras_rounds_as_it_merges_comes_back_exactly(dtype, tmp_path):
    source, path = saved(tmp_path, dtype=dtype)
    target = net(tfa.optimizers.Adam(0.1), seed=1, dtype=dtype)
    with warned():
        target.load_weights(path)
    assert_same(train(target), train(source))


def test_factors_come_back_through_keras_s_wrapper_and_under_another_alpha(tmp_path):
    def scaled():
        return keras.optimizers.LossScaleOptimizer(tfa.optimizers.Adam(0.1))

    source, path = saved(tmp_path, scaled())
    target = net(scaled(), seed=1, lora_alpha=8)
    target.load_weights(path)
    assert_same(values(target.trainable_weights), values(source.trainable_weights))
    assert_close(outputs(target), outputs(source))


def test_stock_keras_reads_the_merged_weights(tmp_path):
    source, path = saved(tmp_path)
    plain = keras.Sequential(
        [keras.Input((8,)), *(keras.layers.Dense(8, use_bias=False) for _ in range(2))]
    )
    plain.load_weights(path)
    assert_close(outputs(plain), outputs(source))


def test_a_file_without_factors_has_the_first_drawn_anew(tmp_path):
    source, path = saved(tmp_path)
    with h5py.File(path, "a") as file:
        for key in [key for key in file["optimizer/vars"] if key.startswith("lora")]:
            del file["optimizer/vars"][key]
    target = net(tfa.optimizers.Adam(0.1), seed=1)
    with warned("start fresh", REDRAWN):
        target.load_weights(path)
    assert learns(target)
    assert_close(outputs(target), outputs(source))


def test_weights_that_are_loaded_before_compiling_have_it_drawn_anew_only_for_our_optimizers(
    tmp_path,
):
    source, path = saved(tmp_path)
    target = net(seed=1)
    target.load_weights(path)
    target.compile("adam", "mse")
    assert not learns(target)
    with warned(REDRAWN):
        target.compile("Novograd", "mse")
    assert learns(target)
    assert_close(outputs(target), outputs(source))


def test_a_quantized_kernel_has_it_drawn_anew(tmp_path):
    def quantized():
        model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, use_bias=False)])
        model.quantize("int8")
        model.layers[0].enable_lora(2)
        return model

    source, target, stock = quantized(), quantized(), quantized()
    for model in (source, target):
        model.compile(tfa.optimizers.Adam(0.1), "mse")
    train(source)
    source.save_weights(path := f"{tmp_path}/m.weights.h5")
    with warned("start fresh", REDRAWN):
        target.load_weights(path)
    stock.load_weights(path)
    assert learns(target)
    assert_same(outputs(target), outputs(stock))


@pytest.mark.filterwarnings("ignore:Both LoRA factors")
def test_a_damaged_file_gives_no_factor_back(tmp_path):
    _, path = saved(tmp_path)
    with h5py.File(path, "a") as file:
        del file["optimizer/vars/2"]
        file["optimizer/vars/2"] = np.zeros(3)
    target = net(tfa.optimizers.Adam(0.1), seed=1)
    with pytest.raises(Exception, match="damaged"):
        target.load_weights(path)
    assert not any(values([layer.lora_kernel_b])[0].any() for layer in target.layers)
