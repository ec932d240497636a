"""What a summary opens with: the rate, the schedule, clipping, frozen weights and compiling."""

import math

from tfa_optreg import ops
from tfa_optreg.protocols import Variable, is_function
from tfa_optreg.step.varying import decayed_rate
from tfa_optreg.steppers import replicas
from tfa_optreg.steppers.base import Stepper
from tfa_optreg.steppers.node import Node
from tfa_optreg.steppers.summary import words


def lines(root: Stepper) -> list[str]:
    trainers = [node for node in root.tree() if not node.inners]
    found = [f'Optimizer: "{root.name}"']
    for trainer in trainers:
        whose = f" of {trainer.kind}" if len(trainers) > 1 else ""
        found.append(f"Learning rate{whose}: {_rate(trainer)}")
        found.append(f"Schedule{whose}: {_schedule(trainer)}")
    found += [f"Clipping: {_clipping(root)}", f"Frozen: {_frozen(root)}"]
    compiling = _compiling(root)
    return found if compiling is None else [*found, f"Compiling: {compiling}"]


def _compiling(root: Stepper) -> str | None:
    if getattr(root.surroundings.model(), "jit_compile", False):
        return "with the whole model, which has jit_compile=True"
    wish = replicas.joint_jit_compile(root)
    return root.runtime.compiling_in_words(root.state.variables(), wish)


def _rate(node: Node) -> str:
    given = node.given_rate()
    if given is None:
        return "none"
    in_words = words.of_value(next_rate(node), node.runtime)
    if is_function(given) or node.rate_decay():
        return f"{in_words} after {int(node.runtime.numpy(node.iterations))} steps"
    return in_words


def next_rate(node: Node) -> float:
    backend = node.runtime.backend()
    count = backend.read(node.iterations)
    rate = backend.read(node.next_rate(), "float32")
    return float(node.runtime.numpy(decayed_rate(rate, node.rate_decay(), count)))


def _schedule(node: Node) -> str:
    given = node.given_rate()
    parts = [words.of_schedule(given, node.runtime)] if is_function(given) else []
    if node.rate_schedule_arguments():
        parts.append(words.of_arguments(node.rate_schedule_arguments(), node.runtime))
    return ", ".join(parts) or "none"


def _clipping(root: Stepper) -> str:
    parts = []
    for node in root.tree():
        limits = {name: limit for name, limit in node.clipping_limits().items() if limit}
        if limits:
            whose = "" if node is root else f" in {node.kind}"
            parts.append(words.of_arguments(limits, node.runtime) + whose)
    return "; ".join(parts) or "none"


def _frozen(root: Stepper) -> str:
    """As Keras counts them, so batch norm's statistics are among them."""
    key = root.runtime.key
    trained = {key(record.variable) for record in root.state.trained()}
    others = [each for each in root.known_variables() if key(each) not in trained]
    return f"{weights_in(others):,} weights in {len(others)} variables" if others else "0 weights"


def weights_in(variables: list[Variable]) -> int:
    return sum(math.prod(ops.shape(variable)) for variable in variables)
