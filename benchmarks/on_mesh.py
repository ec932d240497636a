"""What each of many devices holds, computes and sends, from the compiler's own counts.

Needs KERAS_BACKEND=jax. The devices are simulated, so nothing here is a time.
"""

import math
import re

import jax
import keras
from jax.sharding import NamedSharding, PartitionSpec

import tfa_optreg as tfa
from benchmarks.workloads import LARGE, report

jax.config.update("jax_num_cpu_devices", 64)

# What a device sends in a ring of n, for each byte of the operation's result, over (n - 1) / n.
_RING_FACTORS = {
    "all-reduce": lambda n: 2,
    "all-gather": lambda n: 1,
    "all-to-all": lambda n: 1,
    "reduce-scatter": lambda n: n,
    "collective-permute": lambda n: n / (n - 1),
}
_COLLECTIVE = re.compile(rf" = (.*?) ({'|'.join(_RING_FACTORS)})(?:-start)?\(")
_ARRAY = re.compile(r"[a-z]+(\d*)\[([\d,]*)\]")


def bytes_sent(compiled, devices):
    """By each device. It takes every operation to span all of them, and every branch to run."""
    total = 0
    for result, operation in _COLLECTIVE.findall(compiled.as_text()):
        for bits, sizes in _ARRAY.findall(result):
            numbers = math.prod(int(size) for size in sizes.split(",") if size)
            total += numbers * int(bits or 8) / 8 * _RING_FACTORS[operation](devices)
    return total * (devices - 1) / devices


def _abstract(variable):
    layout = variable._layout or NamedSharding(_mesh(), PartitionSpec())
    sharding = getattr(layout, "backend_layout", layout)
    return jax.ShapeDtypeStruct(variable.shape, variable.dtype, sharding=sharding)


def _mesh():
    return keras.distribution.distribution().device_mesh.backend_mesh


def _parallel(devices):
    return keras.distribution.DataParallel(devices=keras.distribution.list_devices()[:devices])


def _built(optimizer, shapes, divides_weights=False):
    """The weights and the state as shapes on the present mesh. Nothing is allocated."""
    mesh = keras.distribution.distribution().device_mesh
    with keras.StatelessScope(initialize_variables=False):
        weights = []
        for name, shape in shapes:
            axes = ["batch" if divides_weights else None, *[None] * (len(shape) - 1)]
            layout = keras.distribution.TensorLayout(axes, mesh)
            weights.append(keras.Variable("zeros", shape, "float32", name=name, layout=layout))
        optimizer.build(weights)
    return list(map(_abstract, weights)), list(map(_abstract, optimizer.variables))


def _compiled(optimizer, shapes, sums_gradients=False, divides_weights=False):
    """A step, and its state. With `sums_gradients`, each device begins with its own gradient."""
    weights, state = _built(optimizer, shapes, divides_weights)
    gradients = weights
    if sums_gradients:
        by_device = NamedSharding(_mesh(), PartitionSpec("batch"))
        gradients = [
            jax.ShapeDtypeStruct((_mesh().size, *each.shape), each.dtype, sharding=by_device)
            for each in weights
        ]

    def step(weights, state, gradients):
        summed = [gradient.sum(0) for gradient in gradients] if sums_gradients else gradients
        return optimizer.stateless_apply(state, summed, weights)

    return jax.jit(step, donate_argnums=(0, 1)).lower(weights, state, gradients).compile(), state


def _bytes_on_device(arrays):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in arrays)


def _counts(name, devices, shard_state):
    shapes = [("kernel" if len(shape) == 2 else "bias", shape) for shape in LARGE]
    with _parallel(devices).scope():
        optimizer = getattr(tfa.optimizers, name)(shard_state=shard_state)
        compiled, state = _compiled(optimizer, shapes, sums_gradients=True)
    # Once the state is donated, this is all that the results hold apart from the weights.
    weights = 4 * sum(map(math.prod, LARGE))
    held = compiled.memory_analysis().output_size_in_bytes - weights
    assert held >= _bytes_on_device(state)
    return (
        held / 2**20,
        compiled.cost_analysis()["flops"] / 1e9,
        bytes_sent(compiled, devices) / 2**20,
    )


def devices():
    _, muon_alone, _ = _counts("Muon", 1, False)
    for n in (2, 4, 8):
        whole, _, sent = _counts("Adam", n, False)
        held, _, sent_sharded = _counts("Adam", n, True)
        report(f"{n} devices, Adam's state: n * sharded / whole", n * held, whole, 1.1, "MB")
        report(f"{n} devices, sent with Adam: sharded / whole", sent_sharded, sent, 1.5, "MB")
        for shard_state, label in ((False, "whole"), (True, "sharded")):
            _, work, by_muon = _counts("Muon", n, shard_state)
            report(
                f"{n} devices, Muon, {label}: n * arithmetic / alone",
                n * work,
                muon_alone,
                1.3,
                "GF",
            )
            report(f"{n} devices, sent with Muon, {label} / Adam, whole", by_muon, sent, None, "MB")


def _llama_7b():
    width, hidden, words = 4096, 11008, 32000
    attention = [("kernel", (width, width))] * 4
    feed_forward = [("kernel", (width, hidden))] * 2 + [("kernel", (hidden, width))]
    block = attention + feed_forward + [("scale", (width,))] * 2
    tables = [("embeddings", (words, width)), ("output_embeddings", (width, words))]
    return block * 32 + tables + [("scale", (width,))]


def seven_billion():
    shapes = _llama_7b()
    print(f"GB on each of 64 devices, for {sum(math.prod(s) for _, s in shapes):,} weights:")
    cases = [
        ("Adam", {}, False),
        ("Adam", {"shard_state": True}, False),
        ("Adam", {"shard_state": True, "state_dtype": "int8"}, False),
        ("Muon", {}, False),
        ("Muon", {"shard_state": True}, False),
        ("Adam", {}, True),
    ]
    for name, arguments, divides_weights in cases:
        with _parallel(64).scope():
            optimizer = getattr(tfa.optimizers, name)(**arguments)
            weights, state = _built(optimizer, shapes, divides_weights)
        label = f"{name} {arguments or ''}{'with divided weights' if divides_weights else ''}"
        own, slots = (_bytes_on_device(arrays) / 2**30 for arrays in (weights, state))
        print(f"{label:<58}weights {own:6.2f}  gradients {own:6.2f}  state {slots:6.2f}")
