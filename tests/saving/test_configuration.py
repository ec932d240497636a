"""A load restores an argument only where the run was configured alike."""

import shutil

import numpy as np
import pytest

from tests import support
from tests.fixtures import record_format_3_cases
from tests.support import HOSTS, KERAS_HOSTS, NEW_HOSTS, as_numpy, fit, small_model, space

MAIN = HOSTS[0]


def move_of(optimizer, weight):
    """The rate of plain SGD's next step."""
    before = as_numpy(weight)
    support.step(optimizer, [[1.0]], [weight])
    return float((before - as_numpy(weight))[0])


def saved_after_steps(optimizer, weight, steps=2, then_rate=None):
    for _ in range(steps):
        move_of(optimizer, weight)
    if then_rate is not None:
        optimizer.learning_rate = then_rate
    return optimizer.get_weights()


def falling(host, peak, steps):
    return support.library(host).optimizers.schedules.PolynomialDecay(peak, steps, 0.0)


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize(("given", "expected"), [(0.5, 0.25), (0.25, 0.25), (0.01, 0.01), (2, 2)])
def test_a_lowered_rate_comes_back_only_into_the_same_program(host, is_built, given, expected):
    weight = support.variable(host, [1.0])
    state = saved_after_steps(space(host).SGD(0.5), weight, then_rate=0.25)
    optimizer = space(host).SGD(given)
    if is_built:
        support.step(optimizer, [[0.0]], [weight])
    optimizer.set_weights(state)
    assert move_of(optimizer, weight) == pytest.approx(expected, rel=1e-4)
    assert as_numpy(optimizer.iterations) == 3


@pytest.mark.parametrize("host", KERAS_HOSTS)
@pytest.mark.parametrize(("given", "expected"), [(0.5, 0.25), (0.125, 0.125)])
def test_so_it_is_for_a_stock_optimizer_inside_a_wrapper(host, given, expected):
    weight = support.variable(host, [1.0])
    wrapped = [space(host).MovingAverage(support.stock(host).SGD(rate)) for rate in (0.5, given)]
    wrapped[1].set_weights(saved_after_steps(wrapped[0], weight, then_rate=0.25))
    assert move_of(wrapped[1], weight) == expected


def test_each_argument_is_judged_by_itself():
    weight = support.variable(MAIN, [1.0])
    first, second = space(MAIN).Adam(0.5), space(MAIN).Adam(0.5, beta_2=0.75)
    move_of(first, weight)
    first.beta_1, first.beta_2 = 0.25, 0.5
    second.set_weights(first.get_weights())
    move_of(second, weight)
    assert (float(second.beta_1), float(second.beta_2)) == (0.25, 0.75)


def test_the_first_program_resumes_a_run_that_went_through_a_config():
    weight = support.variable(MAIN, [1.0])
    first = space(MAIN).SGD(0.5)
    state = saved_after_steps(first, weight, then_rate=0.25)
    second = type(first).from_config(first.get_config())
    second.set_weights(state)
    third = space(MAIN).SGD(0.5)
    third.set_weights(saved_after_steps(second, weight, then_rate=0.125))
    assert move_of(third, weight) == 0.125


@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize(("peak", "expected"), [(1.0, [0.5, 0.25]), (0.5, [0.5, 0.375])])
def test_the_same_schedule_goes_on_and_another_begins(host, peak, expected):
    weight = support.variable(host, [1.0])
    state = saved_after_steps(space(host).SGD(falling(host, 1.0, 4)), weight)
    optimizer = space(host).SGD(falling(host, peak, 4))
    optimizer.set_weights(state)
    assert move_of(optimizer, weight) == expected[0]

    resumed = space(host).SGD(falling(host, peak, 4))
    resumed.set_weights(optimizer.get_weights())
    assert move_of(resumed, weight) == expected[1]
    resumed.reset_state()
    assert move_of(resumed, weight) == peak


@support.slow_after_the_first(KERAS_HOSTS)
def test_a_file_does_not_overrule_compile(host, tmp_path):
    path = str(tmp_path / ("checkpoint" if host == "legacy" else "model.weights.h5"))
    trained = small_model(host, space(host).Adam(0.01))
    fit(trained)
    trained.save_weights(path)
    model = small_model(host, space(host).Adam(1e-5))
    model.load_weights(path)
    fit(model)
    assert as_numpy(model.optimizer.learning_rate) == np.float32(1e-5)
    assert as_numpy(model.optimizer.iterations) == 8


def test_a_file_without_signatures_does_not_raise_the_compiled_rate(tmp_path):
    shutil.unpack_archive(support.ROOT / "tests/fixtures/format-3-cases.zip", tmp_path)
    model = record_format_3_cases.built("lowered", support.library(MAIN))
    model.compile(space(MAIN).Adam(1e-4), "mse")
    with pytest.warns(UserWarning, match="0.005 is above the compiled 0.0001"):
        model.load_weights(str(tmp_path / f"{MAIN}-lowered.weights.h5"))
    assert as_numpy(model.optimizer.learning_rate) == np.float32(1e-4)


@pytest.mark.parametrize("host", NEW_HOSTS)
@pytest.mark.parametrize("has_config", [False, True])
def test_groups_that_were_saved_at_a_rate_of_zero_keep_their_proportions(host, has_config):
    def groups():
        ours = space(host)
        return ours.MultiOptimizer([(ours.SGD(0.5), "a$")], default=ours.SGD(0.125))

    weights = support.variables(host, [[1.0], [2.0]])
    first = groups()
    support.step(first, [[1.0], [1.0]], weights)
    first.learning_rate = 0.0
    second = type(first).from_config(first.get_config()) if has_config else groups()
    second.set_weights(first.get_weights())
    second.learning_rate = 1.0
    before = support.values(weights)
    support.step(second, [[1.0], [1.0]], weights)
    support.assert_same(support.values(weights), [before[0] - 1, before[1] - 0.25])


@pytest.mark.slow
@support.slow_after_the_first(KERAS_HOSTS)
def test_an_h5_resumes_under_a_loss_scale(host, tmp_path):
    library, ours = support.library(host), space(host)
    scaler = library.mixed_precision.LossScaleOptimizer
    model = small_model(host)
    model.compile(scaler(ours.Lookahead(ours.Adam(0.05), 3)), "mean_squared_error")
    fit(model)
    model.save(str(tmp_path / "model.h5"))
    loaded = library.models.load_model(str(tmp_path / "model.h5"))
    for each in (model, loaded):
        fit(each)
    support.assert_same(loaded.get_weights(), model.get_weights())
    support.assert_same(support.state(loaded.optimizer), support.state(model.optimizer))


@support.needs_keras3
@pytest.mark.parametrize(
    ("name", "arguments"), [("Adagrad", {}), ("RMSprop", {"momentum": 0.5}), ("Ftrl", {})]
)
def test_a_file_from_the_stock_class_that_a_name_once_gave_resumes(name, arguments, tmp_path):
    def train(model):
        weights = model.trainable_variables
        support.step(model.optimizer, [np.sin(5 * each) for each in model.get_weights()], weights)
        return model.get_weights()

    stock, ours = (
        small_model("keras3", getattr(classes, name)(0.1, **arguments))
        for classes in (support.stock("keras3"), space("keras3"))
    )
    train(stock)
    stock.save_weights(tmp_path / "stock.weights.h5")
    ours.load_weights(tmp_path / "stock.weights.h5")
    support.assert_close(train(ours), train(stock))


@pytest.mark.filterwarnings("ignore:.*cannot be saved")
@pytest.mark.parametrize("kind", ["stock", "total_steps", "function", "no config"])
def test_every_kind_of_schedule_begins_anew_where_it_differs(kind):
    class Bare:
        def __init__(self, steps):
            self.steps = steps

        def __call__(self, step):
            return 1 - step / self.steps

    def made(steps):
        ours = space(MAIN)
        if kind == "stock":
            return ours.MovingAverage(support.stock(MAIN).SGD(falling(MAIN, 1.0, steps)))
        if kind == "total_steps":
            return ours.RectifiedAdam(1.0, total_steps=steps, warmup_proportion=1 / steps)
        functions = {2: lambda step: 1 - step / 2, 4: lambda step: 1 - step / 4}
        return ours.SGD(functions[steps] if kind == "function" else Bare(steps))

    weight = support.variable(MAIN, [1.0])
    optimizer = made(4)
    optimizer.set_weights(saved_after_steps(made(2), weight))
    assert move_of(optimizer, weight) == pytest.approx(1.0)


@support.slow_after_the_first(NEW_HOSTS)
def test_a_rate_that_is_set_just_before_load_weights_is_kept(host, tmp_path):
    path = str(tmp_path / "best.weights.h5")
    model = small_model(host, space(host).Adam(0.5))
    fit(model)
    model.save_weights(path)
    model.optimizer.learning_rate = 0.125
    model.load_weights(path)
    assert as_numpy(model.optimizer.learning_rate) == 0.125


@pytest.mark.parametrize("element", ["x", None, 1j])
@pytest.mark.parametrize("route", ["list", "file"])
def test_an_array_that_holds_no_real_numbers_changes_nothing(element, route):
    weight, optimizer = support.variable(MAIN, [1.0]), space(MAIN).Adam()
    damaged = saved_after_steps(optimizer, weight)
    damaged[3] = np.full(damaged[3].shape, element)
    move_of(optimizer, weight)
    before = support.state(optimizer)
    with pytest.raises(RuntimeError, match="where real numbers belong"):
        if route == "list":
            optimizer.set_weights(damaged)
        else:
            optimizer.load_own_variables({str(at): each for at, each in enumerate(damaged)})
    support.assert_same(support.state(optimizer), before)
