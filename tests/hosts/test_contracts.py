"""What Keras, tf-keras and other libraries expect of an optimizer."""

import numpy as np
import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    KERAS_HOSTS,
    NEW_HOSTS,
    X,
    Y,
    assert_close,
    assert_same,
    fit,
    library,
    small_model,
    space,
    values,
)

keras = support.keras


@support.needs_tensorflow
@pytest.mark.parametrize(
    ("host", "hook"),
    [
        ("keras2", "compute_gradients"),
        ("keras2", "aggregate_gradients"),
        ("legacy", "_compute_gradients"),
        ("legacy", "_get_gradients"),
        ("legacy", "_aggregate_gradients"),
        ("legacy", "_transform_unaggregated_gradients"),
        ("legacy", "_transform_gradients"),
        ("v1", "compute_gradients"),
    ],
)
def test_minimize_goes_through_the_hooks_in_which_horovod_averages(host, hook):
    base = space(host).SGD

    def doubled(self, *args, **kwargs):
        return [
            (2 * gradient, variable)
            for gradient, variable in getattr(base, hook)(self, *args, **kwargs)
        ]

    weight = support.variable(host, 0.0)
    type("SGD", (base,), {hook: doubled})(1.0).minimize(lambda: 3 * weight, var_list=[weight])
    assert values([weight]) == [-6]


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_a_subclass_s_variables_are_built_listed_and_saved(host):
    class Counting(space(host).Adam):
        def build(self, variables):
            super().build(variables)
            self.total = self.add_variable((), name="total")

    optimizers, weight = [Counting(), Counting()], support.variable(host, [1.0])
    for optimizer in optimizers:
        support.step(optimizer, [[1.0]], [weight])
    optimizers[0].total.assign(7.0)
    optimizers[1].set_weights(optimizers[0].get_weights())
    assert optimizers[1].variables[-1] is optimizers[1].total and values([optimizers[1].total]) == [
        7
    ]


@pytest.mark.parametrize("host", HOSTS)
def test_a_late_constraint_a_missing_gradient_and_an_overridden_step(host):
    optimizer, weights = space(host).SGD(1.0), support.variables(host, [[1.0], [1.0]])
    support.step(optimizer, [[0.0], [0.0]], weights)
    weights[0]._constraint = lambda value: tfa.ops.maximum(value, 0.0)
    if host == "v1":  # Its API leaves such variables out without a word.
        support.step(optimizer, [[3.0], None], weights)
    else:
        with pytest.warns(UserWarning, match="Gradients do not exist for.*b"):
            support.step(optimizer, [[3.0], None], weights)
    assert values(weights) == [0, 1]
    mixin = type("Mixin", (), {"update_step": lambda *_: None})
    for bases, members in [((), vars(mixin).copy()), ((mixin,), {})]:
        with pytest.raises(TypeError, match=r"update_step would never be called.*Rule"):
            type("Own", (*bases, space(host).SGD), members)


@support.needs_keras3
def test_float8_scales_take_the_cycle_s_maximum_and_nothing_else():
    scale, weight = keras.Variable([1.0]), keras.Variable([0.0])
    scale.overwrite_with_gradient = True
    inner = space("keras3").Adam(
        gradient_accumulation_steps=2, skip_nonfinite=True, use_ema=True, loss_scale_factor=8
    )
    optimizer = space("keras3").MovingAverage(inner)
    for value, expected in ((9.0, 1), (np.nan, 1), (4.0, 9), (2.0, 9), (3.0, 3)):
        support.step(optimizer, [[value], [1.0]], [scale, weight])
        assert values([scale]) == [expected]
    (
        optimizer.finalize_variable_values([scale, weight]),
        optimizer.assign_average_vars([scale, weight]),
    )
    assert values([scale]) == [3]


@pytest.mark.skipif(
    not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs Keras's own MultiOptimizer"
)
@pytest.mark.slow
def test_keras_s_multi_optimizer_and_state_trees_hold_two_of_one_class(tmp_path):
    def build():
        groups = keras.optimizers.OptimizerMap(
            space("keras3").Adam(0.01), {".*head.*": space("keras3").Adam(0.1)}
        )
        return small_model("keras3", keras.optimizers.MultiOptimizer(groups))

    model, restored = build(), build()
    fit(model), fit(restored, 2)
    restored.set_state_tree(model.get_state_tree("numpy_array"))
    model.save(tmp_path / "m.keras")
    loaded = keras.models.load_model(tmp_path / "m.keras")
    for each in (model, restored, loaded):
        fit(each)
    assert_same(restored.get_weights() + loaded.get_weights(), model.get_weights() * 2)


@support.needs_tensorflow
@support.needs_keras3
@pytest.mark.parametrize(("model", "optimizer"), [("keras3", "keras2"), ("keras2", "keras3")])
def test_a_class_of_the_other_keras_says_which_to_use(model, optimizer):
    with pytest.raises(ValueError, match=rf"tfa_optreg\.optimizers\.{model}\.LAMB"):
        small_model(model, space(optimizer).LAMB())


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.slow
def test_custom_objects_reach_a_schedule_and_a_model_needs_no_input_layer(host, tmp_path):
    class Own(library(host).optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01

        def get_config(self):
            return {}

    model = library(host).Sequential(
        [library(host).layers.Embedding(12, 1), library(host).layers.Flatten()]
    )
    model.compile(space(host).Lookahead(space(host).MADGRAD(Own()), 2), "mse")
    fit(model)
    model.save(tmp_path / "m.keras")
    loaded = library(host).models.load_model(tmp_path / "m.keras", custom_objects={"Own": Own})
    fit(model), fit(loaded)
    assert_same(loaded.get_weights(), model.get_weights())


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_the_name_momentum_is_saved_as_the_host_s_own_sgd(host):
    saved = library(host).utils.serialize_keras_object(tfa.create_optimizer("momentum", host=host))
    loaded = library(host).utils.deserialize_keras_object(saved)
    assert type(loaded) is type(support.stock(host).SGD()) and loaded.momentum == 0.9


# The same programs with Keras's Adam and with ours.


def sequential(lib):
    return lib.Sequential(
        [lib.layers.Rescaling(0.1), lib.layers.Dense(3, "tanh"), lib.layers.Dense(1)]
    )


def functional(lib):
    x, shared = (
        lib.Input((2,)),
        lib.layers.Dense(2, "tanh", kernel_constraint=lib.constraints.MaxNorm(0.5)),
    )
    return lib.Model(
        x, lib.layers.Dense(1)(lib.layers.BatchNormalization(center=False)(shared(shared(0.1 * x))))
    )


def subclassed(lib):
    class Own(lib.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.body = sequential(lib)

        def call(self, x):
            return self.body(x)

    return Own()


def with_callbacks(lib, model, folder):
    callbacks = [
        lib.callbacks.LearningRateScheduler(lambda epoch, rate: 0.9 * float(rate)),
        lib.callbacks.ReduceLROnPlateau(patience=1, min_delta=1e9),
        lib.callbacks.EarlyStopping(patience=2, min_delta=1e9, restore_best_weights=True),
        lib.callbacks.ModelCheckpoint(f"{folder}/c.weights.h5", save_weights_only=True),
        lib.callbacks.BackupAndRestore(f"{folder}/backup"),
        lib.callbacks.CSVLogger(f"{folder}/log.csv"),
    ]
    fit(model, 4, validation_data=(X, Y), callbacks=callbacks)
    return model


def through_a_file(lib, model, folder):
    fit(model)
    model.save(f"{folder}/m.keras")
    model = lib.models.load_model(f"{folder}/m.keras", custom_objects={"Own": type(model)})
    fit(model)
    return model


def back_to_earlier_weights(lib, model, folder):
    fit(model)
    model.save_weights(f"{folder}/m.weights.h5")
    fit(model)
    model.load_weights(f"{folder}/m.weights.h5")
    model.train_on_batch(X, Y)
    return model


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize(
    ("build", "program"),
    [
        pytest.param(
            build,
            program,
            marks=support.SLOW_ONCE * ((build, program) != (functional, with_callbacks)),
        )
        for build in (sequential, functional, subclassed)
        for program in (with_callbacks, through_a_file, back_to_earlier_weights)
    ],
)
@pytest.mark.grid
def test_a_program_ends_as_with_keras_s_adam(host, build, program, tmp_path):
    """The known differences are listed in docs/migrating.md. None of them is in these programs."""
    results = []
    for source in (support.stock(host), space(host)):
        model = build(library(host))
        model(X.astype("float32"))
        model.set_weights(
            [np.cos(np.arange(w.size) + w.size).reshape(w.shape) ** 2 for w in model.get_weights()]
        )
        model.compile(source.Adam(0.02, weight_decay=0.1, clipnorm=1.0), "mean_squared_error")
        (folder := tmp_path / str(len(results))).mkdir()
        model = program(library(host), model, folder)
        results.append(
            model.get_weights()
            + values([model.optimizer.iterations, model.optimizer.learning_rate])
        )
    assert_close(*results, 1e-4)


# Averaged weights


@support.slow_after_the_first(KERAS_HOSTS)
@pytest.mark.parametrize(
    ("kind", "order"), [("wrapper", 1), pytest.param("free", -1, marks=support.SLOW_ONCE)]
)
@pytest.mark.grid
def test_early_stopping_ends_on_the_weights_that_it_judged(host, kind, order):
    ours, held = space(host), (X, 0.3 * Y)
    optimizer = (
        ours.MovingAverage(ours.Adam(0.2), 0.8)
        if kind == "wrapper"
        else ours.ScheduleFreeAdamW(0.2)
    )
    model, stopping = (
        small_model(host, optimizer),
        library(host).callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    )
    averaged = (
        tfa.callbacks.keras3 if host == "keras3" else tfa.callbacks.keras2
    ).AveragedEvaluation()
    losses = fit(model, 20, validation_data=held, callbacks=[averaged, stopping][::order]).history[
        "val_loss"
    ]
    assert len(losses) < 20 and model.evaluate(*held, verbose=0) == pytest.approx(min(losses), 1e-5)


@support.slow_after_the_first(NEW_HOSTS)
def test_a_schedule_free_fit_respects_constraints_and_frozen_layers(host):
    lib = library(host)
    layer = lib.layers.Dense(1, use_bias=False, kernel_constraint=lib.constraints.MaxNorm(1.0))
    model = lib.Sequential(
        [lib.Input((2,)), lib.layers.Dense(2, kernel_initializer="identity"), layer]
    )
    model.compile(space(host).ScheduleFreeSGD(0.05, use_ema=True, ema_momentum=0.5), "mse")
    x = np.random.RandomState(0).normal(size=(32, 2))
    model.fit(x, x @ [[2.0], [-2.0]], batch_size=4, verbose=0)
    model.layers[0].set_weights([np.eye(2), np.zeros(2)])
    model.layers[0].trainable = False
    model.compile(model.optimizer, "mse")
    model.fit(x, x @ [[2.0], [-2.0]], batch_size=4, epochs=10, verbose=0)
    assert_same(model.get_weights()[:1], [np.eye(2)])
    assert (
        np.linalg.norm(model.get_weights()[2]) < 1.001
        and model.evaluate(x, x @ [[2.0], [-2.0]], verbose=0) < 6
    )


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.filterwarnings("ignore:This SWA has trained none")
def test_every_optimizer_of_a_model_counts_and_two_calls_may_take_turns(host):
    model = small_model(host)
    model.pair = [
        space(host).SWA(space(host).SGD(1.0), average_period=2),
        support.stock(host).SGD(1.0),
    ]
    first, second = (layer.bias for layer in model.layers[2:])
    before = values([first, second])
    for weight in [first, second] * 3:
        support.step(model.pair[0], [np.ones(weight.shape, "float32")], [weight])
    with tfa.optimizers.averaged_weights(model):
        assert_close(values([first, second]), [value - 2 for value in before])


@support.needs_keras3
def test_keras_s_swap_callback_raises_without_averages():
    with pytest.raises(ValueError, match="use_ema"):
        fit(
            small_model("keras3", "Novograd"),
            validation_data=(X, Y),
            callbacks=[keras.callbacks.SwapEMAWeights()],
        )
