"""One process of a test cluster: python -m tests.hosts.cluster_task FOLDER, with TF_CONFIG set."""

import functools
import json
import os
import sys

import numpy as np
import tensorflow as tf

import tfa_optreg as tfa
from tests.fixtures import models
from tfa_optreg import hosts

CASES = [
    ("keras2", "NovoGrad", {"global_clipnorm": 0.3}),
    ("keras2", "Prodigy", {"d0": 1e-2, "clipvalue": 0.1}),
    (
        "keras2",
        "Ranger",
        {"learning_rate": 0.1, "sync_period": 3, "clipnorm": 0.2, "gradient_accumulation_steps": 2},
    ),
    ("legacy", "Ranger", {"learning_rate": 0.1, "sync_period": 3, "skip_nonfinite": True}),
    ("keras2", "Muon", {"learning_rate": 0.05, "exclude_embeddings": False}),
    ("keras3", "NovoGrad", {"global_clipnorm": 0.3}),
    ("keras3", "NorMuon", {"learning_rate": 0.05, "skip_nonfinite": True}),
    ("keras3", "Ranger", {"learning_rate": 0.1, "sync_period": 3, "clipnorm": 0.2}),
]
# Sharding changes what a per-variable norm covers, so only elementwise rules can equal one device.
SHARDED_CASES = [
    (host, "LazyAdam", {"learning_rate": 0.05, "global_clipnorm": 0.3})
    for host in ("keras2", "legacy", "keras3")
]


def dataset(context=None):
    context = context or tf.distribute.InputContext()
    data = tf.data.Dataset.from_tensor_slices((models.X, models.Y)).batch(
        context.get_per_replica_batch_size(8)
    )
    return data.shard(context.num_input_pipelines, context.input_pipeline_id).repeat()


def train(strategy, case, coordinator=None, checkpoint=None):
    """Eight steps: by `fit` in Keras 2, and by a custom loop in Keras 3.

    Returns all weights as one vector.
    """
    host, name, arguments = case
    keras = hosts.load(host).library
    if host == "keras3":
        return custom_loop(
            strategy, lambda: tfa.create_optimizer(name, host=host, **arguments), coordinator
        )
    with strategy.scope():
        model = keras.Sequential(
            [
                keras.Input((2,), dtype="int32"),
                keras.layers.Embedding(12, 3),
                keras.layers.Flatten(),
                keras.layers.Dense(1),
            ]
        )
        for weight, value in zip(
            [model.layers[0].embeddings, model.layers[2].kernel], initial_values(), strict=True
        ):
            weight.assign(value)
        model.compile(tfa.create_optimizer(name, host=host, **arguments), "mse")
    data = (
        keras.utils.experimental.DatasetCreator(dataset)
        if coordinator
        else strategy.distribute_datasets_from_function(dataset)
    )
    model.fit(data, steps_per_epoch=4, verbose=0)
    if checkpoint:
        model.save_weights(checkpoint)
        model.fit(data, steps_per_epoch=4, verbose=0)
        model.load_weights(checkpoint).assert_consumed()
    model.fit(data, steps_per_epoch=4, verbose=0)
    return models.flat(model)


def initial_values():
    return [
        np.random.RandomState(0).normal(size=shape).astype("float32") for shape in ((12, 3), (6, 1))
    ]


def custom_loop(strategy, make_optimizer, coordinator):
    with strategy.scope():
        table, kernel = (tf.Variable(value) for value in initial_values())
        weights, optimizer = (
            [shard for v in (table, kernel) for shard in getattr(v, "variables", [v])],
            make_optimizer(),
        )
        optimizer.build(weights)

    def replica_step(x, y):
        with tf.GradientTape() as tape:
            loss = (
                tf.reduce_sum(
                    tf.square(tf.reshape(tf.nn.embedding_lookup(table, x), (-1, 6)) @ kernel - y)
                )
                / 8
            )
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step = tf.function(lambda batches: strategy.run(replica_step, next(batches)))
    batches = iter(
        coordinator.create_per_worker_dataset(lambda: dataset())
        if coordinator
        else strategy.distribute_datasets_from_function(dataset)
    )
    for _ in range(8):
        if coordinator:
            coordinator.schedule(step, args=(batches,))
            coordinator.join()
        else:
            step(batches)
    return np.concatenate([weight.numpy().ravel() for weight in weights])


def apply(optimizer, pairs):
    # A legacy optimizer returns an op, which a tf.function may not return.
    optimizer.apply_gradients(pairs)


def small_state(strategy):
    """Workers broadcast initial values, by an op that takes none of the types of small state."""
    gradient, results = np.random.RandomState(0).normal(size=(16, 64)).astype("float32"), []
    # The slots are made inside the first traced step, or before it.
    cases = [
        ("keras3", "Adam", False),
        ("keras3", "Lion", True),
        ("keras2", "Adagrad", False),
        ("legacy", "Ftrl", False),
    ]
    for host, name, builds_first in usable(cases):
        with strategy.scope():
            weight, optimizer = (
                tf.Variable(gradient),
                tfa.create_optimizer(name, host=host, state_dtype="int8"),
            )
            if builds_first:
                optimizer.build([weight])
        pairs = [(gradient / strategy.num_replicas_in_sync, weight)]
        step = tf.function(
            functools.partial(strategy.run, functools.partial(apply, optimizer, pairs))
        )
        step(), step()
        results.append(weight.numpy())
    return results


def usable(cases):
    return [case for case in cases if case[0] != "keras3" or hosts.default() == "keras3"]


def main(folder):
    config = json.loads(os.environ["TF_CONFIG"])
    resolver, task = tf.distribute.cluster_resolver.TFConfigClusterResolver(), config["task"]
    if "ps" not in config["cluster"]:
        strategy = tf.distribute.MultiWorkerMirroredStrategy()
        results = [train(strategy, case) for case in usable(CASES)] + small_state(strategy)
    elif task["type"] != "chief":
        tf.distribute.Server(resolver.cluster_spec(), task["type"], task["index"], "grpc").join()
    else:
        is_sharded = len(config["cluster"]["ps"]) > 1
        partitioner = (
            tf.distribute.experimental.partitioners.MinSizePartitioner(48, 2)
            if is_sharded
            else None
        )
        strategy = tf.distribute.ParameterServerStrategy(resolver, partitioner)
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
        with strategy.scope():
            assert hasattr(tf.Variable(initial_values()[0]), "variables") == is_sharded
        cases = enumerate(usable(SHARDED_CASES if is_sharded else CASES))
        results = [train(strategy, case, coordinator, f"{folder}/{index}") for index, case in cases]
    np.savez(f"{folder}/{task['type']}{task['index']}.npz", *results)


if __name__ == "__main__":
    main(sys.argv[1])
