import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    KERAS_HOSTS,
    NEW_HOSTS,
    X,
    Y,
    assert_close,
    assert_same,
    fit,
    library,
    make,
    needs_tensorflow,
    small_model,
    space,
    step,
    stock,
    values,
    variable,
)
from tfa_optreg.hosts.facade import stepper_of

every_host = pytest.mark.parametrize("host", KERAS_HOSTS)


def callbacks(host):
    return tfa.callbacks.keras3 if host == "keras3" else tfa.callbacks.keras2


@every_host
def test_the_inner_optimizer_keeps_its_clipping_and_schedule(host):
    schedule = library(host).optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    optimizer, weight = (
        space(host).MovingAverage(
            space(host).Lookahead(stock(host).SGD(schedule, clipvalue=2.0), 2), 0.5
        ),
        variable(host, [0.0]),
    )
    for _ in range(3):
        step(optimizer, [[9.0]], [weight])
    assert values([weight, optimizer.get_slot(weight, "average"), optimizer.iterations]) == [
        -2,
        -1.625,
        3,
    ]


@every_host
def test_a_wrapper_passes_arguments_to_its_inner_optimizer(host):
    optimizer = space(host).Lookahead(" novo_grad ", clipnorm=1, lr=0.5)
    optimizer.beta_1 = 0.5
    assert values(
        [
            optimizer.optimizer.clipnorm,
            optimizer.optimizer.lr,
            optimizer.optimizer.beta_1,
            optimizer.beta_1,
        ]
    ) == [1, 0.5, 0.5, 0.5]
    with pytest.raises(TypeError, match="must be a name or"):
        space(host).Lookahead(stock(host).SGD)


@needs_tensorflow
@pytest.mark.filterwarnings(
    "ignore:An entry, <.*>, in group 0 matches no", "ignore:This AdamW takes"
)
def test_keras2_wrappers_take_the_legacy_optimizers_that_addons_required(tmp_path):
    def groups(model):
        return [
            (stock("legacy").Adam(0.05), model.layers[:3]),
            (space("keras2").AdamW(weight_decay=0.01), model.layers[3]),
        ]

    model = small_model(
        "keras2",
        lambda model: space("keras2").Lookahead(space("keras2").MultiOptimizer(groups(model)), 3),
    )
    fit(model)
    model.save(tmp_path / "m.keras")
    loaded = library("keras2").models.load_model(tmp_path / "m.keras")
    fit(loaded), fit(model)
    assert_same(loaded.get_weights(), model.get_weights())


@every_host
def test_lookahead_starts_from_weights_loaded_after_the_build(host):
    optimizer, weight = space(host).Lookahead(stock(host).SGD(1.0), 1), variable(host, [0.0])
    stepper_of(optimizer).build([weight])
    weight.assign([10.0])
    step(optimizer, [[2.0]], [weight])
    assert values([weight]) == [9]


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.filterwarnings("ignore:An entry, <.*flatten.*>, in group 1 matches no")
def test_callbacks_see_and_set_the_rate(host):
    keras = library(host)

    def optimizer(model):
        groups = [
            (make("Adam", host, lr=0.25), model.layers[0]),
            (space(host).SWA(stock(host).SGD(0.125)), model.layers[1:]),
        ]
        return space(host).Lookahead(space(host).MultiOptimizer(groups))

    model = small_model(host, optimizer)
    inners = [spec["optimizer"] for spec in model.optimizer.optimizer.optimizer_specs]
    fit(model, 2, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch: 0.5 * epoch)])
    assert values(inner.learning_rate for inner in inners) == [0.5, 0.25]
    fit(
        model,
        2,
        callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)],
    )
    assert values(inner.learning_rate for inner in inners) == [0.25, 0.125]


@needs_tensorflow
@support.slow_after_the_first(KERAS_HOSTS)
def test_tensorboard_logs_a_wrapped_schedule(host, tmp_path):
    pytest.importorskip("tensorboard")
    schedule = library(host).optimizers.schedules.ExponentialDecay(0.5, 4, 0.5)
    model = small_model(host, space(host).Lookahead(make("NovoGrad", host, lr=schedule)))
    fit(model, callbacks=[library(host).callbacks.TensorBoard(str(tmp_path), write_graph=False)])
    events = [
        e
        for path in tmp_path.rglob("*tfevents*")
        for e in support.tf.compat.v1.train.summary_iterator(str(path))
    ]
    assert [
        support.tf.make_ndarray(v.tensor)
        for e in events
        for v in e.summary.value
        if "learning_rate" in v.tag
    ] == [0.25]


@support.slow_after_the_first(KERAS_HOSTS)
def test_multi_optimizer_reports_variables_in_no_group_or_two(host):
    for groups, message in (
        ([slice(3)], "head/kernel is in no group"),
        ([slice(3), slice(2, 4)], r"hidden/kernel is in groups \[0, 1\]"),
    ):
        model = small_model(host)
        model.compile(
            space(host).MultiOptimizer([("sgd", model.layers[group]) for group in groups]), "mse"
        )
        with pytest.raises(ValueError, match=message):
            fit(model)
        assert_same(model.get_weights(), small_model(host).get_weights())


@every_host
def test_swapping_is_exact_and_leaves_other_variables_alone(host):
    optimizer, weight, fixed = (
        space(host).MovingAverage("sgd", 0.5),
        variable(host, [1e8, 0.1]),
        variable(host, [3.0], trainable=False),
    )
    assert not optimizer.has_shadow_copy
    optimizer.shadow_copy([weight, fixed])
    step(optimizer, [[1e9, 1.0]], [weight])
    trained, average = values([weight, optimizer.get_slot(weight, "average")])
    for expected in (average, trained):
        optimizer.swap_weights()
        assert_same(values([weight]), [expected])
    optimizer.assign_average_vars([weight, fixed])
    assert_same(values([weight, fixed]), [average, [3]])


@every_host
def test_num_updates_may_be_a_variable(host):
    updates, weight = variable(host, 0.0), variable(host, [0.0])
    optimizer = space(host).MovingAverage(stock(host).SGD(1.0), num_updates=updates)
    updates.assign(8.0)
    step(optimizer, [[2.0]], [weight])
    assert values([optimizer.get_slot(weight, "average")]) == [-1]


@every_host
def test_swa_before_its_first_snapshot_keeps_the_weights(host):
    optimizer, weight = (
        space(host).SWA(stock(host).SGD(1.0), start_averaging=5),
        variable(host, [5.0]),
    )
    step(optimizer, [[2.0]], [weight])
    optimizer.assign_average_vars([weight])
    assert values([weight]) == [3]


@every_host
def test_a_subclass_defines_its_own_average(host):
    class Lowest(space(host).AveragedOptimizerWrapper):
        def average_op(self, var, average_var, local_apply_state):
            average_var.assign(np.minimum(*values([var, average_var])))

    optimizer, weight = Lowest(stock(host).SGD(1.0)), variable(host, [0.0])
    for gradient in (2.0, -5.0):
        step(optimizer, [[gradient]], [weight])
    assert isinstance(space(host).SWA("sgd"), space(host).AveragedOptimizerWrapper)
    assert values([weight, optimizer.get_slot(weight, "average")]) == [3, -2]


AVERAGING = {
    "wrapper": lambda host: space(host).Lookahead(
        space(host).MovingAverage(make("Adam", host, lr=0.05), 0.8)
    ),
    "schedule-free": lambda host: make("ScheduleFreeAdamW", host, lr=0.05),
}


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("kind", AVERAGING)
@pytest.mark.slow
@pytest.mark.grid
def test_validation_with_averages_leaves_training_alone(host, kind):
    model, plain = (
        small_model(host, AVERAGING[kind](host)),
        small_model(host, AVERAGING[kind](host)),
    )
    validation = {"validation_data": (X, Y), "validation_batch_size": 32}
    losses = fit(model, 2, callbacks=[callbacks(host).AveragedEvaluation()], **validation).history[
        "val_loss"
    ]
    plain_loss = fit(plain, 2, **validation).history["val_loss"][-1]
    assert (losses[-1] == plain_loss) == (kind == "schedule-free")  # That needs no callback.
    assert_same(model.get_weights(), plain.get_weights())
    with pytest.raises(KeyError), tfa.optimizers.averaged_weights(model):
        assert model.evaluate(X, Y, verbose=0) == pytest.approx(losses[-1])
        raise KeyError
    assert_same(model.get_weights(), plain.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.slow
def test_an_exception_in_validation_or_prediction_restores_the_weights(host):
    class Failing(library(host).callbacks.Callback):
        def on_test_batch_end(self, batch, logs=None):
            raise KeyError

        on_predict_batch_end = on_test_batch_end

    model, plain = (small_model(host, AVERAGING["wrapper"](host)) for _ in range(2))
    averaged = callbacks(host).AveragedEvaluation()
    with pytest.raises(KeyError):
        fit(model, validation_data=(X, Y), callbacks=[averaged, Failing()])
    fit(plain)
    assert_same(model.get_weights(), plain.get_weights())
    with pytest.raises(KeyError):
        model.predict(X, callbacks=[averaged, Failing()], verbose=0)
    assert_same(model.get_weights(), plain.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_schedule_free_fit_ends_on_the_evaluation_weights_and_continues(host, tmp_path):
    model, unbroken = (small_model(host, AVERAGING["schedule-free"](host)) for _ in range(2))
    seen = []
    fit(
        unbroken,
        2,
        callbacks=[
            library(host).callbacks.LambdaCallback(
                on_epoch_end=lambda *_: seen.append(unbroken.get_weights())
            )
        ],
    )
    fit(model)
    assert_same(model.get_weights(), seen[0])
    with tfa.optimizers.averaged_weights(model):
        assert_same(model.get_weights(), seen[0])
    model.save(str(tmp_path / "m.h5"))
    loaded = library(host).models.load_model(str(tmp_path / "m.h5"))
    fit(model), fit(loaded)
    assert_same(loaded.get_weights(), model.get_weights())
    assert_same(model.get_weights(), unbroken.get_weights())


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("update", [False, True])
@pytest.mark.slow
@pytest.mark.grid
def test_average_model_checkpoint(host, update, tmp_path):
    model, saved = small_model(host, AVERAGING["wrapper"](host)), small_model(host)
    path = str(tmp_path / "m.weights.h5")
    fit(
        model,
        callbacks=[
            callbacks(host).AverageModelCheckpoint(
                update, path, save_weights_only=True, save_freq=4
            )
        ],
    )
    saved.load_weights(path)
    assert (saved.get_weights()[0] == model.get_weights()[0]).all() == update
    with tfa.optimizers.averaged_weights(model):
        assert_same(saved.get_weights(), model.get_weights())


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
def test_a_failed_checkpoint_leaves_the_trained_weights(host, tmp_path):
    model, plain = (small_model(host, AVERAGING["wrapper"](host)) for _ in range(2))
    (tmp_path / "file").touch()
    callback = callbacks(host).AverageModelCheckpoint(True, str(tmp_path / "file/m.keras"))
    with pytest.raises(Exception, match="file"):
        fit(model, callbacks=[callback])
    fit(plain)
    assert_same(model.get_weights(), plain.get_weights())
    with pytest.raises(TypeError, match="keeps no averaged weights"):
        fit(small_model(host, "adam"), callbacks=[callback])


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_fit_bn_reaches_nested_layers(host):
    keras, data = library(host), np.random.RandomState(0).normal(3, 2, (64, 2)).astype("float32")
    norm = keras.layers.BatchNormalization()
    model = keras.Sequential([keras.Input((2,)), keras.Sequential([norm]), keras.layers.Dense(1)])
    model.compile("novograd", "mse")
    before = values(model.trainable_weights)
    tfa.optimizers.utils.fit_bn(model, data, data[:, :1], 32, shuffle=False, verbose=0)
    assert_close(
        values([norm.moving_mean, norm.moving_variance]),
        [data.mean(0), data.reshape(2, 32, 2).var(1).mean(0)],
        1e-4,
    )
    assert_same(values([*model.trainable_weights, model.optimizer.iterations]), [*before, 0])
    assert norm.momentum == 0.99


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize("ours", [False, True])
@pytest.mark.slow
def test_decoupled_weight_decay_equals_adamw(host, ours, tmp_path):
    extended = space(host).extend_with_decoupled_weight_decay(
        (space(host) if ours else stock(host)).Adam
    )
    schedule = library(host).optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    results = []
    for cls in (extended, space(host).AdamW):
        model = support.models.small(library(host), with_table=False)
        model.compile(cls(schedule, 0.05, exclude_from_weight_decay="bias"), "mse")
        fit(model)
        path = str(tmp_path / ("m.h5" if host == "legacy" else "m.keras"))
        model.save(path)
        model = library(host).models.load_model(path)
        fit(model)
        results.append(model.get_weights())
    assert_close(*results, 1e-4)


@needs_tensorflow
@every_host
def test_the_decay_extension_as_a_mixin_takes_decay_var_list(host):
    class Decaying(space(host).DecoupledWeightDecayExtension, stock(host).SGD):
        def __init__(self, weight_decay, *args, **kwargs):
            super().__init__(weight_decay, *args, **kwargs)

    decayed, spared = support.variables(host, [4.0, 4.0])
    Decaying(0.5, learning_rate=0.5).minimize(
        lambda: 2 * decayed + 4 * spared, [decayed, spared], decay_var_list=[decayed]
    )
    assert values([decayed, spared]) == [1, 2]
