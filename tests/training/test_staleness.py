"""Version 1 follows what happens to its model between `tfa.recipe` and the first step."""

import pytest

import tfa_optreg as tfa
from tests import support
from tests.fixtures.record_recipe import choices, version_1
from tests.support import HOSTS, NEW_HOSTS, assert_same, library
from tests.training.test_trained import X, Y, low_rank, net, nudge, with_table

keras = library(HOSTS[0])
STEPS = 8


def compiled(model, steps=STEPS, **arguments):
    model.compile(version_1(model, steps, **arguments), "mse")
    return model


def fit(model, epochs=1, **options):
    """Two steps an epoch. Returns the weights."""
    model.fit(X, Y, 16, epochs, shuffle=False, verbose=0, **options)
    return model.get_weights()


def trained(keras=keras):
    model = net(keras, seed=1)
    nudge(model)
    return model


def fine_tuning(model, steps=STEPS):
    return choices(version_1(model, steps, pretrained=model))


def step(optimizer, model):
    variables = model.trainable_variables
    support.step(optimizer, [0 * each + 1 for each in support.values(variables)], variables)


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
@pytest.mark.once
def test_weights_that_are_loaded_after_compile_train_as_if_loaded_before(host, tmp_path):
    keras, path = library(host), str(tmp_path / "trained.weights.h5")
    trained(keras).save_weights(path)
    model = compiled(net(keras))
    optimizer = model.optimizer
    model.load_weights(path)
    assert_same(fit(model), fit(compiled(trained(keras))))
    assert model.optimizer is optimizer and type(optimizer).__name__ == "Adam"


@pytest.mark.slow
@pytest.mark.once
def test_it_chooses_again_inside_a_loss_scale():
    model = net()
    optimizer = version_1(model, STEPS)
    model.compile(keras.mixed_precision.LossScaleOptimizer(optimizer), "mse")
    model.optimizer.build(model.trainable_variables)
    model.set_weights(trained().get_weights())
    model.train_on_batch(X, Y)
    assert choices(optimizer) == fine_tuning(model)
    assert support.as_numpy(optimizer.iterations) == 1


@support.slow_after_the_first(NEW_HOSTS)
def test_a_loop_of_ones_own_gets_the_rates_for_what_was_loaded(host):
    model = net(library(host))
    optimizer = version_1(model, STEPS)
    model.set_weights(trained(library(host)).get_weights())
    if keras.backend.backend() == "jax":
        optimizer.build(model.trainable_variables)
        weights = support.values(model.trainable_variables)
        with pytest.raises(ValueError, match=r"Call tfa.recipe after loading"):
            optimizer.stateless_apply(support.state(optimizer), weights, weights)
    step(optimizer, model)
    assert choices(optimizer) == fine_tuning(model)


def test_a_step_of_another_recipe_is_not_taken_for_a_load():
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(8)])
    first, second = version_1(model, STEPS), version_1(model, STEPS)
    for optimizer in (first, second):
        step(optimizer, model)
    assert choices(second) == choices(version_1(model, STEPS, pretrained=False))


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("began_trained", [False, True])
@pytest.mark.parametrize("is_built_alike", [False, True])
@pytest.mark.slow
@pytest.mark.grid
def test_a_run_resumes_with_the_choices_that_it_began_with(
    host, began_trained, is_built_alike, tmp_path
):
    def model_that(is_trained):
        model = net(library(host))
        nudge(*model.layers[:2] if is_trained else [])
        return compiled(model)

    path = str(tmp_path / "half.weights.h5")
    unbroken, resumed = model_that(began_trained), model_that(began_trained == is_built_alike)
    fit(unbroken)
    unbroken.save_weights(path)
    resumed.load_weights(path)
    assert_same(fit(resumed), fit(unbroken))


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.slow
def test_a_script_that_loads_after_compile_restarts_from_its_backup(host, tmp_path):
    keras = library(host)

    def interrupt(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def script(*callbacks):
        model = compiled(net(keras))
        model.set_weights(trained(keras).get_weights())
        backup = keras.callbacks.BackupAndRestore(str(tmp_path / "backup"))
        return fit(model, 3, callbacks=[backup, *callbacks])

    expected = script()
    with pytest.raises(InterruptedError):
        script(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    assert_same(script(), expected)


@pytest.mark.parametrize("epochs", [1, 4])
@pytest.mark.slow
@pytest.mark.once
def test_the_weights_of_a_run_of_another_length_are_pretrained(epochs, tmp_path):
    path = str(tmp_path / "earlier.weights.h5")
    earlier, model = compiled(net()), compiled(net(seed=1), steps=4)
    fit(earlier, epochs)
    earlier.save_weights(path)
    model.load_weights(path)
    fit(model)
    assert choices(model.optimizer) == fine_tuning(model, steps=4)


@pytest.mark.slow
@pytest.mark.once
def test_a_frozen_backbone_may_be_loaded_after_compile():
    model = net()
    backbone = model.layers[:2]
    for layer in backbone:
        layer.trainable = False
    compiled(model)
    for layer, source in zip(backbone, trained().layers, strict=False):
        layer.set_weights(source.get_weights())
    fit(model)
    assert choices(model.optimizer) == choices(version_1(model, STEPS, pretrained=backbone))


def test_an_explicit_pretrained_holds_through_a_load():
    model = net()
    optimizer = version_1(model, STEPS, pretrained=model.layers[0])
    before = choices(optimizer)
    model.set_weights(trained().get_weights())
    step(optimizer, model)
    assert choices(optimizer) == before


@pytest.mark.parametrize("obstacle", ["inside another", "have been set"])
def test_where_it_cannot_choose_again_it_raises_before_a_step(obstacle):
    model = net()
    optimizer = version_1(model, STEPS)
    if obstacle == "inside another":
        optimizer = tfa.optimizers.Lookahead(optimizer)
    else:
        optimizer.weight_decay = 0.5
    model.compile(optimizer, "mse")
    model.set_weights(trained().get_weights())
    with pytest.raises(ValueError, match=f"{obstacle}.*Call tfa.recipe after loading"):
        fit(model)
    assert_same(model.get_weights(), trained().get_weights())


@support.needs_keras3
@pytest.mark.slow
@pytest.mark.once
def test_lora_after_the_recipe_gets_its_rates_or_raises_once_the_run_has_begun():
    model = trained()
    optimizer = version_1(model, STEPS)
    model.layers[0].enable_lora(2)
    model.compile(optimizer, "mse")
    fit(model)
    assert choices(optimizer) == fine_tuning(model)
    model.layers[1].enable_lora(2)
    model.compile(optimizer, "mse")
    with pytest.raises(ValueError, match=r"has not seen.*lora_kernel_a"):
        fit(model)


@pytest.mark.slow
@pytest.mark.once
def test_a_given_table_that_is_thawed_in_the_run_raises():
    model, table = with_table(trainable=False)
    table.set_weights([low_rank(100, 16)])
    tokens = X[:, :2].argsort(1)
    compiled(model).train_on_batch(tokens, Y[:, :1])
    table.trainable = True
    model.compile(model.optimizer, "mse")
    with pytest.raises(ValueError, match=r"embeddings.*were frozen"):
        model.fit(tokens, Y[:, :1], verbose=0)


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="needs the JAX backend")
def test_a_compiled_loop_on_jax_steps_unless_weights_were_loaded_late():
    import jax

    def stateless_step(optimizer, model):
        optimizer.build(model.trainable_variables)
        state = [each.value for each in optimizer.variables]
        weights = [each.value for each in model.trainable_variables]
        return jax.jit(optimizer.stateless_apply)(state, weights, weights)

    model = net()
    optimizer = version_1(model, STEPS)
    model.set_weights(trained().get_weights())
    with pytest.raises(ValueError, match="Call tfa"):
        stateless_step(optimizer, model)
    [kernel, *_], _ = stateless_step(version_1(model, STEPS), model)
    assert (kernel != model.get_weights()[0]).any()


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(("steps", "arguments"), [(STEPS, {}), (99, {"learning_rate": 0.01})])
def test_a_finished_run_is_fine_tuned_and_not_resumed(steps, arguments, tmp_path):
    path = str(tmp_path / "finished.weights.h5")
    finished = compiled(net())
    fit(finished, STEPS // 2)
    finished.save_weights(path)
    model = compiled(net(), steps, **arguments)
    model.load_weights(path)
    fit(model)
    assert (type(finished.optimizer).__name__, type(model.optimizer).__name__) == ("Muon", "Adam")
