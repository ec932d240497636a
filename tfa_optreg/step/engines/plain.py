"""The plain engine: the task as it is written, one operation at a time, in any framework."""

from collections.abc import Sequence

from tfa_optreg.ops import Array
from tfa_optreg.step.engines.base import Engine, Job
from tfa_optreg.step.operand import Operand
from tfa_optreg.step.perform import perform
from tfa_optreg.step.tasks import Inputs, Sums


class PlainEngine(Engine):
    def accepts(self, job: Job, operand: Operand) -> bool:
        return True

    def run(self, job: Job, operands: Sequence[Operand]) -> list[Sums]:
        backend = job.backend
        sums = []
        # Packed slots are unpacked for one variable after another. In a graph they could otherwise
        # all be float32 at once.
        previous_packed: list[Array] = []
        for operand in operands:
            is_packed = bool(operand.formula.packings)
            with backend.beside(operand), backend.after(previous_packed if is_packed else []):
                sums.append(run_one(job, operand))
            if is_packed:
                previous_packed = backend.once_written(operand)
        return sums


def run_one(job: Job, operand: Operand) -> Sums:
    backend = job.backend
    weight = backend.read(operand.variable) if operand.reads_weight else None
    branching_slots = operand.formula.branching_slots()
    state = {}
    for name, slot in operand.slots.items():
        state[name] = backend.scalar(slot) if name in branching_slots else backend.read(slot)
    inputs = Inputs(weight, backend.values_of(operand.gradient), state, job.arrays)
    result = perform(job.task, operand.formula, inputs, backend.bits_dtype(operand))
    backend.write_result(operand, result, inputs)
    return result.sums
