"""The op itself, given what no step of ours would give it. It must refuse, and change nothing."""

import concurrent.futures
from unittest import mock

import numpy as np
import pytest

from tests import support
from tests.support import HOSTS, make, step, values, variable

tf = pytest.importorskip("tensorflow")
pytestmark = support.needs_loops
MAIN = HOSTS[0]


class Recorded:
    """The arguments of the op in one step of SGD with momentum, to call it again with others."""

    def __init__(self, gradient, **arguments):
        from tfa_optreg.backends.tensorflow.native import availability

        self.op = availability.op()
        self.weight = variable(MAIN, np.zeros((4, 3), "float32"))
        self.optimizer = make("SGD", MAIN, lr=1.0, momentum=0.5, **arguments)
        with mock.patch.object(self.op, "with_key", side_effect=self.op.with_key) as called:
            step(self.optimizer, [gradient], [self.weight])
        names = ("key", "handles", "tensors", "dtype")
        self.arguments = dict(zip(names, called.call_args.args, strict=True))
        self.handles = self.arguments["handles"]
        self.tensors = self.arguments["tensors"]

    def call(self, **changed):
        self.op.with_key(**self.arguments | changed)

    def everything(self):
        return values([self.weight]) + support.state(self.optimizer)

    def assert_refused(self, message, **changed):
        before = self.everything()
        with pytest.raises(tf.errors.OpError, match=message):
            self.call(**changed)
        support.assert_same(self.everything(), before)
        self.call()  # No lock is left behind.
        assert (self.everything()[0] != before[0]).any()


@pytest.fixture
def dense():
    return Recorded(np.ones((4, 3), "float32"))


@pytest.fixture
def lazy():
    return Recorded((np.ones((2, 3), "float32"), [1, 3]), lazy_update=True)


def test_an_unknown_key(dense):
    dense.assert_refused("another process", key=12345)


def test_too_few_or_too_many_inputs(dense):
    dense.assert_refused("number of inputs", tensors=dense.tensors[:1])
    dense.assert_refused("number of inputs", tensors=dense.tensors * 2)
    dense.assert_refused(
        "number of variables", handles=dense.handles[1:], tensors=[*dense.tensors, tf.ones(1)]
    )


def test_tensors_of_another_size_or_type(dense):
    numbers, gradient = dense.tensors
    dense.assert_refused("another size", tensors=[numbers, gradient[1:]])
    dense.assert_refused("another size", tensors=[numbers[1:], gradient])
    dense.assert_refused("another type", tensors=[numbers, tf.cast(gradient, "float16")])
    dense.assert_refused("another type", tensors=[numbers, tf.as_string(gradient)])
    dense.assert_refused("sums of another type", dtype="float64")


@pytest.mark.parametrize("kind", ["dense", "lazy"])
def test_variables_that_do_not_fit(kind, request):
    recorded = request.getfixturevalue(kind)
    destroyed = tf.raw_ops.VarHandleOp(dtype="float32", shape=(4, 3), shared_name="never_made")
    misfits = [
        (tf.Variable(tf.zeros(5)).handle, "another (size|type)"),
        (tf.Variable(tf.zeros((4, 3), "int32")).handle, "another type"),
        (destroyed, "never_made|variable"),
    ]
    for position in range(len(recorded.handles)):
        for handle, message in misfits:
            handles = list(recorded.handles)
            handles[position] = handle
            recorded.assert_refused(message, handles=handles)


@pytest.mark.parametrize("row", [-1, 4, 2**32 + 1, -(2**63)])
def test_a_row_outside_the_variable(lazy, row):
    lazy.assert_refused("row outside", tensors=[*lazy.tensors[:2], tf.constant([1, row], "int64")])


def test_more_rows_than_values(lazy):
    rows = tf.constant([0, 1, 2], "int64")
    lazy.assert_refused("one row of values", tensors=[*lazy.tensors[:2], rows])


@pytest.mark.parametrize("kind", ["dense", "lazy"])
def test_an_earlier_read_keeps_its_values(kind, request):
    recorded = request.getfixturevalue(kind)
    read = tf.convert_to_tensor(recorded.weight)
    before = np.array(read)
    recorded.call()
    np.testing.assert_array_equal(read, before)
    assert (values([recorded.weight])[0] != before).any()


def test_a_gradient_that_is_the_weight_s_own_memory():
    weight = variable(MAIN, np.full(2000, 2.0, "float32"))
    step(make("LARS", MAIN, lr=0.5, trust_coeff=1.0), [tf.convert_to_tensor(weight)], [weight])
    assert values([weight])[0] == pytest.approx(1.0)


@pytest.mark.parametrize("is_lazy", [False, True])
def test_steps_from_several_threads_lose_no_update(is_lazy):
    weight = variable(MAIN, np.zeros((1024, 512), "float32"))
    optimizer = make("SGD", MAIN, lr=1.0, jit_compile="native")
    ones = tf.ones(weight.shape)
    gradient = tf.IndexedSlices(ones, tf.range(1024)) if is_lazy else ones
    optimizer.build([weight])
    take_step = tf.function(lambda: step(optimizer, [gradient], [weight])).get_concrete_function()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: take_step(), range(100)))
    assert (values([weight])[0] == -100).all()
