"""Which engine runs a task for which operand."""

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from tfa_optreg.step.backends.base import Backend
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.engines.plain import PlainEngine
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.tasks import Sums

if TYPE_CHECKING:
    from tfa_optreg.step.backends.tensorflow import TensorFlowBackend
    from tfa_optreg.step.backends.torch import TorchBackend
    from tfa_optreg.step.engines.loops import LoopOp

# Where an optimizer keeps its compiled code, so that no cache can drop that while it lives.
CompiledCode: TypeAlias = dict[Hashable, object]


class Compilers(NamedTuple):
    """What may compile a step on TensorFlow.

    Attributes:
        loops: The op for native loops, if those may be used.
    """

    xla: bool = False
    loops: "LoopOp | None" = None


def choose(backend: Backend, compilers: Compilers, compiled_code: CompiledCode) -> Engine:
    """The engines for one step, the most preferred first. The plain one accepts anything.

    Each is imported here, because importing it imports its framework.
    """
    if backend.name == "tensorflow":
        from tfa_optreg.step.engines.loops import LoopsEngine
        from tfa_optreg.step.engines.rows import RowsEngine
        from tfa_optreg.step.engines.xla import XlaEngine

        backend = cast("TensorFlowBackend", backend)
        xla = XlaEngine(backend, compilers.xla, compiled_code)
        engines = [RowsEngine(backend), xla, PlainEngine()]
        if compilers.loops is not None:
            engines.insert(0, LoopsEngine(backend, compilers.loops, xla, compiled_code))
        return FirstThatAccepts(engines)
    if backend.name == "torch":
        from tfa_optreg.step.engines.torch_fused import TorchFusedEngine
        from tfa_optreg.step.engines.torch_stacked import TorchStackedEngine

        backend = cast("TorchBackend", backend)
        return FirstThatAccepts([TorchFusedEngine(backend), TorchStackedEngine(), PlainEngine()])
    return FirstThatAccepts([PlainEngine()])


class FirstThatAccepts(Engine):
    """Gives each operand to the first of several engines that accepts it."""

    def __init__(self, engines: Sequence[Engine]) -> None:
        self._engines = engines

    def accepts(self, job: Job, operand: Operand) -> bool:
        return any(engine.accepts(job, operand) for engine in self._engines)

    def gains_from_joining(self, job: Job, operand: Operand) -> bool:
        return any(engine.gains_from_joining(job, operand) for engine in self._engines)

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        operands_of: dict[Engine, list[Operand]] = {engine: [] for engine in self._engines}
        for operand in operands:
            chosen = next(engine for engine in self._engines if engine.accepts(job, operand))
            operands_of[chosen].append(operand)
        sums = []
        for engine, own in operands_of.items():
            if own:
                sums += engine.run(job, own)
        return sums
