"""When each of a program's instructions runs. What needs a reduction must wait until that is done.

    a pass    goes through the whole variable, in chunks of rows that threads share out.
              A reduction across rows is known only in the next pass.
    a sweep   goes along one row, within a pass.
              A reduction within that row is known only in the next sweep.

Arrays are written in the last sweep of the last pass, so all before it can read their old values.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from tfa_optreg.step.native.program import Extent, Instruction, Program

_WITHIN_ROWS = (Extent.ELEMENT, Extent.COLUMN)


class Sweep(NamedTuple):
    """Each list holds indices of instructions, in the order in which they run.

    Attributes:
        before: What is computed once for the row, before the sweep.
        recalled: What an earlier sweep has computed, and kept for this one.
        computed: What is computed for each element.
        reductions: Those that take in each element.
    """

    before: list[int]
    recalled: list[int]
    computed: list[int]
    reductions: list[int]


class Pass(NamedTuple):
    """Each list holds indices of instructions, in the order in which they run.

    Attributes:
        scalars: What is computed once, before the rows.
        after_sweeps: What is then computed once for the row.
        reductions: Those across rows.
        stores: Those of the program's stores that are for each element or row.
    """

    scalars: list[int]
    sweeps: list[Sweep]
    after_sweeps: list[int]
    reductions: list[int]
    stores: list[tuple[int, int]]


def is_across_rows(instruction: Instruction) -> bool:
    return instruction.is_reduction and instruction.extent is not Extent.ROW


def is_within_row(instruction: Instruction) -> bool:
    return instruction.is_reduction and instruction.extent is Extent.ROW


def passes_of(program: Program) -> list[Pass]:
    instructions = program.instructions
    waits = _reductions_before(program, counted=is_across_rows)
    across = [index for index, each in enumerate(instructions) if is_across_rows(each)]
    has_rows = (Extent.ELEMENT, Extent.ROW)
    stores = [store for store in program.stores if instructions[store[1]].extent in has_rows]
    last = max([0, *(waits[index] for index in across), *(waits[value] for _, value in stores)])
    passes = []
    for number in range(last + 1):
        reductions = [index for index in across if waits[index] == number]
        passes.append(_pass(program, reductions, stores if number == last else []))
    return passes


def needed_for(program: Program, results: Iterable[int], known: Collection[int] = ()) -> list[int]:
    """The results and all they are computed from, back to what is known or a pass has given."""
    needed = set(results)
    for index in reversed(range(len(program.instructions))):
        instruction = program.instructions[index]
        has_no_inputs = index in known or is_across_rows(instruction)
        if index in needed and not has_no_inputs and instruction.operation != "size":
            needed.update(instruction.operands)
    return sorted(needed)


def with_extent(program: Program, indices: Iterable[int], *extents: Extent) -> list[int]:
    return [index for index in indices if program.instructions[index].extent in extents]


def _reductions_before(program: Program, counted: Callable[[Instruction], bool]) -> list[int]:
    """For each instruction, how many such reductions must be done in turn before it can begin."""
    waits: list[int] = []
    for instruction in program.instructions:
        wait = 0
        for index in instruction.operands:
            operand = program.instructions[index]
            if counted(operand):
                wait = max(wait, waits[index] + 1)
            elif not is_across_rows(operand):  # That one is known before any sweep begins.
                wait = max(wait, waits[index])
        waits.append(wait)
    return waits


def _pass(program: Program, reductions: list[int], stores: list[tuple[int, int]]) -> Pass:
    results = [_reduced(program, index) for index in reductions] + [value for _, value in stores]
    needed = needed_for(program, results)
    sweeps = _sweeps(program, needed, results, reductions)
    placed = {index for sweep in sweeps for index in sweep.before + sweep.reductions}
    for_rows = with_extent(program, needed, Extent.ROW)
    after_sweeps = [index for index in for_rows if index not in placed]
    scalars = with_extent(program, needed, Extent.WHOLE)
    return Pass(scalars, sweeps, after_sweeps, reductions, stores)


def _sweeps(
    program: Program, needed: list[int], results: list[int], across_rows: list[int]
) -> list[Sweep]:
    """A reduction within the row takes the first sweep that it can. The results take the last."""
    instructions = program.instructions
    first_possible = _reductions_before(program, counted=is_within_row)
    for_rows = with_extent(program, needed, Extent.ROW)
    within_row = [index for index in for_rows if is_within_row(instructions[index])]
    once_a_row = [index for index in for_rows if index not in within_row]
    for_elements = with_extent(program, results, Extent.ELEMENT)
    last = max([0, *(first_possible[index] for index in within_row + for_elements)])

    outside_sweeps = set(with_extent(program, needed, Extent.WHOLE, Extent.ROW))
    kept: set[int] = set()
    sweeps = []
    for number in range(last + 1):
        reductions = [index for index in within_row if first_possible[index] == number]
        wanted = [_reduced(program, index) for index in reductions]
        if number == last:
            wanted += for_elements
            reductions += with_extent(program, across_rows, Extent.COLUMN)
        sources = needed_for(program, wanted, known=outside_sweeps | kept)
        used = with_extent(program, sources, *_WITHIN_ROWS)
        sweep = Sweep(
            before=[index for index in once_a_row if first_possible[index] == number],
            recalled=[index for index in used if index in kept],
            computed=[index for index in used if index not in kept],
            reductions=reductions,
        )
        sweeps.append(sweep)
        if program.has_short_rows:  # Otherwise a later sweep computes them again.
            kept.update(index for index in used if _is_worth_keeping(instructions[index]))
    return sweeps


def _reduced(program: Program, reduction: int) -> int:
    return program.instructions[reduction].operands[0]


def _is_worth_keeping(instruction: Instruction) -> bool:
    return bool(instruction.operands) and instruction.dtype != "bool"
