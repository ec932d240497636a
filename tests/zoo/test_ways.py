"""Each faster way of stepping against the plain rule."""

import itertools
import pkgutil
from unittest import mock

import pytest

from tests import support
from tests.support import needs_loops, needs_tensorflow
from tests.zoo import cases, exhibits, specimens, ways
from tests.zoo.cases import Case, dealt, with_own_options, with_shared_pairs
from tests.zoo.exhibits import BACKEND
from tests.zoo.outcomes import assert_moved_alike, assert_same_state, outcome
from tfa_optreg import rules

needs_fused = pytest.mark.skipif(BACKEND != "torch", reason="needs the PyTorch backend")
needs_jax = pytest.mark.skipif(BACKEND != "jax", reason="needs the JAX backend")

# Options and layers are dealt at random, so a selector may find nothing of its own.
pytestmark = pytest.mark.filterwarnings(
    "ignore:This AdamW takes",
    "ignore:The (pattern|role) .* matches no variable",
    "ignore:(The pattern|Entry) .* has no effect",
    "ignore:(AdaptiveClip|Centralize|KeepNorm) acts on no variable",
)

HAS_KERAS3 = "keras3" in support.HOSTS  # The older TensorFlow gets fewer cases.
FUSED_RULES = ["Adam", "AdamW", "LazyAdam", "LAMB"]
STORED_FORMS = ["bfloat16", "int8"] if HAS_KERAS3 else ["int8"]
BY_ROW_RULES = ["SGD", "Adagrad", "RowwiseAdagrad"]
COMPILED_RULES = [
    "Adam",
    "LAMB",
    "SGD",
    "NovoGrad",
    "Adagrad",
    "RMSprop",
    "Adafactor",
    "AdaBelief",
    "SM3",
    "Nadam",
]
# These multiply matrices, or reduce each axis of a convolution's kernel apart.
PARTLY_IN_LOOPS = ["Muon", "NorMuon", "Shampoo", "Adafactor", "SM3"]


def listed(quick=(), slow=()):
    """Decorates a test with its cases."""
    parameters = [pytest.param(case, id=case.name) for case in quick]
    parameters += [pytest.param(case, id=case.name, marks=pytest.mark.slow) for case in slow]
    return pytest.mark.parametrize("case", parameters)


def allowed_shares(plain):
    """State in few bits is rounded at random.

    A row draws other numbers at another place in a sparse gradient.
    """
    state_dtype = plain.optimizer.get_config().get("state_dtype")
    dense = {None: 1e-4, "bfloat16": 1e-3, "int8": 5e-3}[state_dtype]
    by_row = {None: 1e-4, "bfloat16": 1e-2, "int8": 1e-1}[state_dtype]
    return [
        by_row if specimens.is_sparse(gradient) else dense for gradient in plain.sample.passes[0]
    ]


def compared(case, way):
    """Checks the way against the plain rule, and gives the engines that took its updates."""
    fast = outcome(case, way)
    plain = outcome(case, ways.plainly, jit_compile=False)
    assert_moved_alike(plain.sample, fast.weights, plain.weights, allowed_shares(plain))
    if not plain.optimizer.get_config().get("state_dtype"):
        assert_same_state(fast.optimizer, plain.optimizer)
    assert plain.engines <= {"plain", "rows"}
    return fast.engines


def fused_cases():
    plans = with_own_options(FUSED_RULES, seed=1) + with_shared_pairs(FUSED_RULES, seed=1)
    # A lazy table alone might never reach a fused kernel.
    return dealt(plans, seed=1, share=2, always=["LayerNormalization"])


@needs_fused
@listed(
    quick=[
        Case("Adam", ("cautious", "schedule"), ("SimpleRNN", "Embedding")),
        Case("Adam", ("amsgrad", "lr_multipliers"), ("SimpleRNN", "Embedding")),
        Case("LAMB", ("cautious", "exclusions"), ("Dense", "SimpleRNN")),
        Case("AdamW", ("exclusions", "global_clipnorm"), ("Dense", "SimpleRNN")),
    ],
    slow=fused_cases(),
)
def test_fused_kernels(case):
    engines = compared(case, ways.eagerly)
    assert ("fused" in engines) == ("cautious" not in case.options)


def with_periods():
    """A period beside each shared option."""
    options = [option for option in cases.SHARED_OPTIONS if option != "lazy"]
    turns = itertools.cycle(["Muon", "NorMuon"])
    return [(next(turns), ("period", option)) for option in options]


def loop_cases():
    """Every pair of options, and every rule but SOAP, none of whose steps is a loop."""
    every_rule = [rule.__name__ for rule in rules.BUILT_IN]
    whole_only = [name for name in every_rule if not getattr(rules, name).supports_lazy]
    plans = with_own_options(every_rule, seed=2)
    plans += with_shared_pairs(every_rule, seed=2, count=None if HAS_KERAS3 else 70)
    plans = [(rule, pair) for rule, pair in plans if rule not in whole_only or "lazy" not in pair]
    plans = [("Adam" if rule == "SOAP" else rule, pair) for rule, pair in plans]
    plans += with_periods()
    found = dealt(plans, seed=2, share=2, always=["Dense"])
    in_graph = (("jit_compile", "native"),)
    found = [case._replace(more=in_graph * (index % 2)) for index, case in enumerate(found)]
    decaying = {"weight_decay", "late_decay", "exclusions", "overrides"}  # AdagradDA refuses them.
    return [case for case in found if case.rule != "AdagradDA" or decaying.isdisjoint(case.options)]


@needs_loops
@listed(
    quick=[
        Case("Adam", ("int8", "weight_decay"), ("Conv2D", "stored_table")),
        Case("LAMB", ("cautious", "use_ema"), ("Embedding",), more=(("jit_compile", "native"),)),
        Case("RowwiseAdagrad", ("clipnorm", "accumulation"), ("Dense", "Embedding")),
        Case("NovoGrad", ("transforms", "not_lazy"), ("Dense", "Conv2D")),
    ],
    slow=loop_cases(),
)
@pytest.mark.grid
def test_native_loops(case):
    engines = compared(case, ways.eagerly_or_traced)
    assert "loops" in engines
    transforms_packed = "transforms" in case.options and "stored_table" in case.exhibits
    assert engines == {"loops"} or case.rule in PARTLY_IN_LOOPS or transforms_packed


def other_hosts_cases():
    plans = [("Adam", ("amsgrad", "exclusions")), ("NovoGrad", ("lazy", "lr_multipliers"))]
    hosts = enumerate(support.KERAS_HOSTS[1:])
    return [
        case
        for seed, host in hosts
        for case in dealt(plans, seed, share=1, always=["Dense"], host=host)
    ]


@needs_loops
@listed(slow=other_hosts_cases())
def test_native_loops_on_the_older_hosts(case):
    assert compared(case, ways.eagerly_or_traced) == {"loops"}


def stacked_cases():
    options = [option for option in cases.SHARED_OPTIONS if option != "lazy"]
    plans = with_shared_pairs(["Muon", "NorMuon"], seed=8, count=40, options=options)
    plans += with_periods()
    return dealt(plans, seed=8, share=3, always=["MultiHeadAttention"])


@pytest.mark.skipif(BACKEND != "torch", reason="needs the PyTorch backend")
@listed(
    quick=[Case("NorMuon", ("schedule", "clipnorm"), ("MultiHeadAttention", "Dense"))],
    slow=stacked_cases(),
)
def test_stacks_on_pytorch(case):
    with mock.patch("torch.vmap", side_effect=pkgutil.resolve_name("torch.vmap")) as vmap:
        engines = compared(case, ways.eagerly)
    is_stacked = "stacked" in engines and vmap.called
    assert is_stacked or {"transforms", "bfloat16", "int8"} & set(case.options)


def by_row_cases():
    # The sum of a cycle is dense unless the step is lazy.
    options = [
        option
        for option in cases.SHARED_OPTIONS
        if option not in ("lazy", "not_lazy", "accumulation")
    ]
    plans = with_shared_pairs(BY_ROW_RULES, seed=4, count=12 if HAS_KERAS3 else 6, options=options)
    found = dealt(
        plans, seed=4, share=1, among=["Dense", "tied", "stored_table"], always=["Embedding"]
    )
    return [case._replace(more=(("lazy_update", False),)) for case in found]


@needs_tensorflow
@listed(quick=[Case("SGD", ("weight_decay", "clipnorm"), ("Embedding",))], slow=by_row_cases())
def test_the_shortcut_by_rows(case):
    assert "rows" in compared(case, ways.by_rows)


def compiled_cases(seed, count, among=None):
    """`count` pairs of shared options, and two with one of the rule's own."""
    own = with_own_options(["Adam"], seed)
    return dealt(
        own + with_shared_pairs(COMPILED_RULES, seed, count),
        seed,
        share=1,
        among=among,
        always=["Dense"],
    )


@needs_tensorflow
@listed(
    quick=[Case("Adam", ("cautious", "clipvalue"), ("Dense", "Embedding"))],
    slow=compiled_cases(seed=5, count=5 if HAS_KERAS3 else 0),
)
def test_our_xla_kernels(case):
    assert "xla" in compared(case, ways.by_our_kernels)


@needs_tensorflow
@listed(
    quick=[Case("Adam", ("lazy", "global_clipnorm"), ("Dense", "Embedding"))],
    slow=compiled_cases(seed=6, count=5 if HAS_KERAS3 else 0),
)
def test_a_step_inside_xla(case):
    assert "xla" in compared(case, ways.inside_xla)


@needs_jax
@listed(
    quick=[Case("Adam", ("cautious", "accumulation"), ("Dense",))],
    slow=compiled_cases(seed=7, count=5, among=cases.FEW_SHAPES),
)
def test_jit_on_jax(case):
    assert compared(case, ways.under_jit) == {"plain"}


THRESHOLDS = [
    Case("Adam", ("int8",), ("smallest_stored", "shortest_row", "block")),
    Case(
        "SOAP",
        (),
        ("preconditioned",),
        more=(("max_precondition_dim", exhibits.LONGEST_PRECONDITIONED),),
    ),
    Case("Nadam", (), ("most_weights", "most_variables")),
]


@needs_tensorflow
@listed(slow=THRESHOLDS if HAS_KERAS3 else THRESHOLDS[1:2])
def test_both_sides_of_a_threshold_in_a_graph(case):
    assert "xla" in compared(case, ways.by_our_kernels)


@needs_fused
@listed(slow=[Case("Adam", (form,), THRESHOLDS[0].exhibits) for form in STORED_FORMS])
def test_stored_variables_beside_fused_ones(case):
    assert "fused" in compared(case, ways.eagerly)


@needs_loops
@listed(slow=[THRESHOLDS[0], Case("LAMB", (), ("most_in_an_op", "chunk"))])
def test_both_sides_of_a_threshold_in_native_loops(case):
    assert compared(case, ways.eagerly_or_traced) == {"loops"}
