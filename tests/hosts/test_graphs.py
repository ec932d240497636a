"""TensorFlow 1 graphs and Estimators."""

import numpy as np
import pytest
from sklearn.datasets import load_digits

import tfa_optreg as tfa
from tests import support
from tests.support import NEW_HOSTS, assert_close, assert_same, make, space, step, values
from tfa_optreg.hosts.facade import stepper_of

tf = pytest.importorskip("tensorflow")
v1 = tf.compat.v1
needs_estimator = pytest.mark.skipif(
    not tf.__version__.startswith("2.15."), reason="Estimator ended with TensorFlow 2.15"
)


@pytest.fixture
def session():
    with tf.Graph().as_default(), v1.Session() as session:
        yield session


def test_two_optimizers_train_a_convolutional_net(session):
    digits = load_digits()
    images, labels = (
        tf.constant(digits.images[:, :, :, None] / 16, "float32"),
        tf.constant(digits.target),
    )
    kernel = v1.get_variable("kernel", (3, 3, 1, 8), initializer=v1.glorot_uniform_initializer(0))
    head = v1.get_variable("head", (72, 10), initializer=v1.glorot_uniform_initializer(1))
    logits = tf.reshape(tf.nn.relu(tf.nn.conv2d(images, kernel, 2, "VALID")), (-1, 72)) @ head
    loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)[:1400])
    count, marker = v1.train.create_global_step(), tf.Variable(0)
    first, second = (
        space("v1").NovoGrad(0.05, name="first"),
        space("v1").NovoGrad(0.1, name="second"),
    )
    with tf.name_scope("training"), tf.control_dependencies([marker.assign_add(1)]):
        ops = [
            first.minimize(loss, count, [kernel]),
            second.apply_gradients(second.compute_gradients(loss, [head])),
        ]
    assert [op.name for op in ops] == ["training/first", "training/second"]
    assert first.get_slot_names() == ["m", "v"] and first.get_slot(head, "m") is None
    assert second.get_slot(head, "v").name == "head/second/v:0"
    session.run(v1.variables_initializer([kernel, head, count, marker]))
    session.run(v1.variables_initializer(first.variables() + second.variables()))
    for _ in range(100):
        session.run(ops)
    assert session.run([count, marker]) == [100, 100]
    assert np.mean(session.run(logits).argmax(1)[1400:] == digits.target[1400:]) > 0.85


TABLE = np.random.RandomState(0).normal(size=(5, 2)).astype("float32")
ROWS = [[0, 3, 0], [1, 1, 4], [2, 0, 3], [4, 4, 4]]


def graph_run(optimizer, batches, resource=True, restore=None, save=None):
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable("table", initializer=TABLE, use_resource=resource)
        scale = v1.get_variable("scale", initializer=[1.0, 2.0], use_resource=resource)
        rows = v1.placeholder("int32", [None])
        loss = tf.reduce_sum(tf.square(tf.gather(table, rows) * scale))
        train = optimizer.apply_gradients(
            zip(tf.gradients(loss, [table, scale]), [table, scale], strict=True)
        )
        session.run(v1.global_variables_initializer())
        if restore:
            v1.train.Saver().restore(session, restore)
        for batch in batches:
            session.run(train, {rows: batch})
        if save:
            v1.train.Saver().save(session, save)
        return session.run([table, scale])


def eager_run(optimizer):
    weights = table, scale = support.variables("v1", [TABLE, [1.0, 2.0]], ["table", "scale"])
    for batch in ROWS:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(tf.gather(table, batch) * scale))
        step(optimizer, tape.gradient(loss, weights), weights)
    return values(weights)


@pytest.mark.parametrize(
    ("host", "name", "resource"),
    [("v1", name, resource) for name in ("NovoGrad", "MADGRAD") for resource in (True, False)]
    + [("v1", "Prodigy", True), ("legacy", "NovoGrad", True), ("legacy", "Ranger", True)],
)
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:learning_rate has no get_config")
def test_a_graph_equals_eager_and_resumes_from_a_saver(host, name, resource, tmp_path):
    def optimizer():
        more = {"sync_period": 3} if name == "Ranger" else {}
        return make(
            name,
            host,
            lr=lambda step: 0.1 / (1 + step),
            global_clipnorm=3,
            lr_multipliers={"scale": 2},
            skip_nonfinite=True,
            **more,
        )

    unbroken, path = graph_run(optimizer(), ROWS, resource), str(tmp_path / "c")
    assert_close(unbroken, eager_run(optimizer()))
    graph_run(optimizer(), ROWS[:2], resource, save=path)
    assert_same(graph_run(optimizer(), ROWS[2:], resource, restore=path), unbroken)


def test_one_instance_in_a_second_graph():
    optimizer = make("NovoGrad", "v1")
    assert_same(graph_run(optimizer, ROWS), graph_run(optimizer, ROWS))
    legacy = make("NovoGrad", "legacy")
    graph_run(legacy, ROWS)
    with pytest.raises(RuntimeError, match="another graph"):
        graph_run(legacy, ROWS)


def test_a_placeholder_rate(session):
    weight, rate = tf.Variable(1.0), v1.placeholder("float32", [])
    train = space("v1").SGDW(0, rate).minimize(2 * weight)
    session.run(v1.global_variables_initializer())
    session.run(train, {rate: 0.25})
    assert session.run(weight) == 0.5


@pytest.mark.parametrize("host", NEW_HOSTS)
def test_newer_hosts_raise_in_a_graph(host):
    optimizer = space(host).NovoGrad()
    with tf.Graph().as_default():
        for use in (space(host).NovoGrad, lambda: step(optimizer, [1.0], [tf.Variable(1.0)])):
            with pytest.raises(RuntimeError, match=r"tfa_optreg\.optimizers\.legacy\.NovoGrad"):
                use()


def test_names_give_legacy_optimizers_in_a_graph(session):
    assert type(tfa.get_optimizer_instance_v2("Novograd")) is space("legacy").NovoGrad
    assert type(support.library("keras2").optimizers.get("Novograd")) is space("legacy").NovoGrad


@pytest.mark.slow
def test_tensorflow_1_behaviour():
    support.run_python("""
        import tensorflow.compat.v1 as tf, tfa_optreg as tfa
        tf.disable_v2_behavior()
        table, matrix = tf.get_variable("embedding", (5, 2)), tf.get_variable("matrix", (2, 3))
        loss = tf.reduce_sum(tf.square(tf.gather(table, [1, 1, 3]) @ matrix))
        count = tf.train.create_global_step()
        for name in ("Novograd", "Muon", "SOAP"):
            train = tfa.get_optimizer_instance(name, 0.01).minimize(loss, count)
            with tf.Session() as session:
                session.run(tf.global_variables_initializer())
                before, *_ = [session.run(op) for op in (loss, train, train)]
                assert session.run(loss) < before and session.run(count) == 2
    """)


def estimator(optimizer, folder):
    column = tf.feature_column.embedding_column(
        tf.feature_column.categorical_column_with_identity("id", 10), 4
    )
    return tf.estimator.DNNRegressor(
        [8],
        [column],
        model_dir=str(folder),
        optimizer=optimizer,
        config=tf.estimator.RunConfig(tf_random_seed=0),
    )


def examples():
    return tf.data.Dataset.from_tensors(
        ({"id": support.X[:, :1]}, np.sin(support.X[:, :1]).astype("float32"))
    ).repeat()


@needs_estimator
@pytest.mark.parametrize(
    "optimizer", ["Novograd", "Ranger", lambda: tfa.get_optimizer_instance_v2("Novograd", 0.05)]
)
def test_a_canned_estimator_trains_and_resumes(optimizer, tmp_path):
    model = estimator(optimizer, tmp_path / "broken")
    early = model.train(examples, steps=5).evaluate(examples, steps=1)
    late = model.train(examples, steps=60).evaluate(examples, steps=1)
    assert late["global_step"] == 65 and late["loss"] < early["loss"]
    assert (
        estimator(optimizer, tmp_path / "whole")
        .train(examples, steps=65)
        .evaluate(examples, steps=1)
        == late
    )


@needs_estimator
@pytest.mark.parametrize("name", ["Novograd", "Ranger", "Adagrad"])
def test_what_the_resolver_gives_in_eager_code_trains_a_canned_estimator(name, tmp_path):
    optimizer = tfa.get_optimizer_instance_v2(name, 0.05)
    assert isinstance(optimizer, tf.keras.optimizers.Optimizer)
    results = [
        estimator(given, tmp_path / str(index))
        .train(examples, steps=10)
        .evaluate(examples, steps=1)["loss"]
        for index, given in enumerate(
            [optimizer, lambda: tfa.get_optimizer_instance_v2(name, 0.05)]
        )
    ]
    assert results[0] == results[1]


@needs_estimator
@pytest.mark.parametrize(
    "make_it", [lambda: tfa.optimizers.NovoGrad(), lambda: tfa.optimizers.NovoGrad]
)
def test_an_estimator_points_keras2_users_to_legacy(make_it, tmp_path):
    with pytest.raises(
        (ValueError, RuntimeError), match=r"tfa_optreg\.optimizers\.legacy\.NovoGrad"
    ):
        estimator(make_it(), tmp_path).train(examples, steps=1)


def test_two_optimizers_take_turns_on_one_reference_variable():
    with tf.Graph().as_default(), v1.Session() as session:
        weight = v1.get_variable("w", initializer=0.0, use_resource=False)
        first, second = (space("v1").SGD(rate) for rate in (1.0, 10.0))
        steps = [
            each.apply_gradients([(tf.constant(1.0), weight)]) for each in (first, second, first)
        ]
        session.run(v1.global_variables_initializer())
        for train in steps:
            session.run(train)
        assert session.run(weight) == -12.0


def test_a_skip_limit_that_a_built_graph_could_not_count_towards_is_refused():
    with tf.Graph().as_default():
        optimizer = space("legacy").SGD(skip_nonfinite=True)
        optimizer._create_all_weights([v1.get_variable("w", initializer=0.0, use_resource=True)])
        with pytest.raises(AttributeError, match="needs other state"):
            optimizer.max_consecutive_skips = 3


def test_keras_s_fit_in_a_graph_has_our_callbacks_around_the_user_s():
    keras, seen = support.library("legacy"), []
    with tf.Graph().as_default():
        optimizer = tfa.optimizers.legacy.NovoGrad()
        model = support.small_model("legacy", optimizer)
        watch = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: seen.append(stepper_of(optimizer).is_in_fit)
        )
        model.fit(support.X, support.Y, verbose=0, callbacks=[watch])
    assert type(model).fit is not keras.Model.fit  # Keras has another class for graphs.
    assert seen == [True] and not stepper_of(optimizer).is_in_fit


def test_an_optimizer_of_a_graph_is_not_read_when_eager_code_restores_a_checkpoint(tmp_path):
    with tf.Graph().as_default():
        optimizer, weight = tfa.optimizers.legacy.Lookahead("sgd"), tf.Variable(1.0)
        optimizer.minimize(lambda: weight * weight, [weight])
    variable = tf.Variable(2.0)
    path = tf.train.Checkpoint(variable=variable).write(str(tmp_path / "c"))
    variable.assign(3.0)
    tf.train.Checkpoint(variable=variable).read(path)
    assert variable.numpy() == 2
