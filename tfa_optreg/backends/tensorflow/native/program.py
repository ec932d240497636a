"""`Program`: what a task computes, without the shapes, so that one loop serves many variables.

A program sees its variable as a grid. Its rows are what the task reduces separately: a matrix's
rows, or the blocks of 8-bit state. A task that has no such thing may be cut into rows anywhere.
In a lazy step, each of the variable's rows is a whole number of the program's.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from tfa_optreg.backends.tensorflow.native.lanes import LANE_BY_LANE
from tfa_optreg.backends.tensorflow.native.symbols import (
    SCALAR,
    UNKNOWN_ROWS,
    Inexpressible,
    Node,
    Sizes,
    Span,
    Symbol,
    span_with,
    strides_of,
)
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.tasks import Inputs, Result, Task, perform

# Among the names of a task's arrays. The others are its slots' names.
WEIGHT = "/weight"
GRADIENT = "/gradient"

# A row of this length stays in the CPU's fastest cache.
SHORT_ROW = 1024


class Extent(enum.Enum):
    """What an array has one element for."""

    WHOLE = enum.auto()
    ROW = enum.auto()
    COLUMN = enum.auto()
    ELEMENT = enum.auto()


class Instruction(NamedTuple):
    """A `Node`, whose operands are indices of earlier instructions.

    Attributes:
        detail: As text, because NaN does not equal itself, and -0.0 equals 0.0.
    """

    operation: str
    operands: tuple[int, ...]
    dtype: str
    extent: Extent
    detail: str = ""

    @property
    def is_reduction(self) -> bool:
        return self.operation.startswith("reduce_")


@dataclasses.dataclass(frozen=True)
class Program:
    """Equal programs share their machine code.

    Attributes:
        stores: Pairs of an array's index and the instruction that gives its new value.
        sums: The instructions that give the task's sums.
        tables: In a lazy step, the indices of the variables of which it uses only some rows.
    """

    instructions: tuple[Instruction, ...]
    stores: tuple[tuple[int, int], ...]
    sums: tuple[int, ...]
    tables: tuple[int, ...]
    has_short_rows: bool

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # An eager step asks for it, for each variable.
        return hash(self.instructions)

    @functools.cached_property
    def dtypes(self) -> frozenset[str]:
        return frozenset(instruction.dtype for instruction in self.instructions)

    @functools.cached_property
    def has_slow_functions(self) -> bool:
        """Whether it calls the C library for each element."""
        for_elements = [each for each in self.instructions if each.extent is Extent.ELEMENT]
        return any(each.operation in LANE_BY_LANE for each in for_elements)


class ArraySpec(NamedTuple):
    """In a lazy step, an array that has rows has `UNKNOWN_ROWS` of them."""

    name: str
    dtype: str
    sizes: Sizes

    @property
    def is_table(self) -> bool:
        """Whether it is a variable of which only the gradient's rows are used."""
        return self.name != GRADIENT and self.sizes[:1] == (UNKNOWN_ROWS,)


class Signature(NamedTuple):
    """All that fixes what a task does for one variable. It keeps no variable alive."""

    task: Task
    formula: Formula
    number_names: tuple[str, ...]
    dtype: str
    sizes: Sizes
    arrays: tuple[ArraySpec, ...]


class Trace(NamedTuple):
    """A program, and how it fits one signature.

    Attributes:
        arrays: Those that the program reads or writes, in the order of its indices.
    """

    program: Program
    arrays: tuple[ArraySpec, ...]
    elements: int
    columns: int
    sum_names: tuple[str, ...]

    @property
    def variables(self) -> list[ArraySpec]:
        return [spec for spec in self.arrays if spec.name != GRADIENT]

    @property
    def gradient(self) -> ArraySpec | None:
        return next((spec for spec in self.arrays if spec.name == GRADIENT), None)


def trace(signature: Signature) -> Trace:
    """Performs the task on symbols. It raises `Inexpressible`, or whatever the task raises."""
    if 0 in signature.sizes:
        raise Inexpressible("its variable is empty")
    inputs = {
        spec.name: _input(spec, index, signature.sizes)
        for index, spec in enumerate(signature.arrays)
    }
    result = _performed(signature, inputs)
    changed = dict(result.slots) | ({} if result.weight is None else {WEIGHT: result.weight})
    stores = {inputs[name].node: _stored(value, inputs[name]) for name, value in changed.items()}
    sums = [_summed(value, signature.dtype) for value in result.sums.values()]

    nodes = _in_order([*stores.keys(), *stores.values(), *sums])
    used = [node for node in nodes if node.operation == "array"]
    arrays = tuple(signature.arrays[int(node.detail)] for node in used)
    elements = math.prod(signature.sizes)
    columns = _row_length(nodes, elements)
    listing = _Listing(nodes, used, elements)
    program = Program(
        instructions=tuple(listing.instructions),
        stores=tuple((used.index(old), listing.index_of[new]) for old, new in stores.items()),
        sums=tuple(listing.index_of[node] for node in sums),
        tables=tuple(index for index, spec in enumerate(arrays) if spec.is_table),
        has_short_rows=columns <= SHORT_ROW,
    )
    return Trace(program, arrays, elements, columns, tuple(result.sums))


def _performed(signature: Signature, inputs: Mapping[str, Symbol]) -> Result:
    numbers = {
        name: Symbol(Node("number", (), signature.dtype, SCALAR, index), ())
        for index, name in enumerate(signature.number_names)
    }
    state = {name: symbol for name, symbol in inputs.items() if name not in (WEIGHT, GRADIENT)}
    stored = Inputs(inputs.get(WEIGHT), inputs.get(GRADIENT), state, numbers)
    return perform(signature.task, signature.formula, stored)


def _input(spec: ArraySpec, index: int, variable: Sizes) -> Symbol:
    if spec.dtype == "bool":
        raise Inexpressible("it is given flags, which have a byte each in memory but a bit in LLVM")
    span = _likely_span(spec.sizes, variable)
    return Symbol(Node("array", (), spec.dtype, span, index), spec.sizes)


def _likely_span(sizes: Sizes, variable: Sizes) -> Span:
    """A wrong guess does no harm: the first operation that it does not suit is inexpressible."""
    length = math.prod(sizes)
    is_one_for_each_column = sizes == variable[-1:]
    if length == 1 or is_one_for_each_column:
        return Span(length, 1)
    if len(sizes) == len(variable) and all(map(_broadcasts, sizes, variable)):
        strides = strides_of(variable, 1)
        return span_with(sizes, [{axis: strides[axis] for axis in strides_of(sizes, 1)}])
    return Span(length, math.prod(variable) // length)


def _broadcasts(size: int, to: int) -> bool:
    return size in (1, to)


def _stored(value: object, old: Symbol) -> Node:
    if not isinstance(value, Symbol) or value.dtype != old.dtype:
        raise Inexpressible("it returns an array of another type than it was given")
    if value.node.span != old.node.span:
        raise Inexpressible("it returns elements in another order than it was given them")
    return value.node


def _summed(value: object, dtype: str) -> Node:
    if not isinstance(value, Symbol) or value.sizes or value.dtype != dtype:
        raise Inexpressible(f"one of its sums is no {dtype} scalar")
    return value.node


def _in_order(results: Iterable[Node]) -> list[Node]:
    """All nodes that the results need, each after its operands."""
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered:
            for operand in node.operands:
                visit(operand)
            ordered[node] = None

    for result in results:
        visit(result)
    return list(ordered)


def _row_length(nodes: Iterable[Node], elements: int) -> int:
    """Loops index an array by its extent alone, so this also keeps them within their arrays.

    It raises unless every span is that of the whole, the rows, the columns or the elements.
    """
    spans = {node.span for node in nodes} - {SCALAR, Span(elements, 1)}
    if not spans:
        is_lazy = elements % UNKNOWN_ROWS == 0
        return elements // UNKNOWN_ROWS if is_lazy else SHORT_ROW
    length, stride = min(spans)
    columns = length if stride == 1 else stride
    is_cut = columns > 0 and elements % columns == 0 and columns % UNKNOWN_ROWS != 0
    if not is_cut or not spans <= {Span(columns, 1), Span(elements // columns, columns)}:
        raise Inexpressible("its arrays do not divide into one grid's rows and columns")
    return columns


class _Listing:
    """The nodes as instructions. Nodes that compute the same become one instruction."""

    def __init__(self, nodes: list[Node], arrays: list[Node], elements: int) -> None:
        self._arrays = arrays
        self._elements = elements
        self.instructions: dict[Instruction, int] = {}
        self.index_of: dict[Node, int] = {}
        for node in nodes:
            self.index_of[node] = self._add(self._instruction(node))

    def _add(self, instruction: Instruction) -> int:
        return self.instructions.setdefault(instruction, len(self.instructions))

    def _instruction(self, node: Node) -> Instruction:
        operands = tuple(self.index_of[operand] for operand in node.operands)
        detail = self._arrays.index(node) if node.operation == "array" else node.detail
        extent = self._extent(node)
        text = repr(detail + 0 if isinstance(detail, bool) else detail)
        instruction = Instruction(node.operation, operands, node.dtype, extent, text)
        if not instruction.is_reduction:
            return instruction
        reduced = self._extent(node.operands[0])
        if reduced is Extent.COLUMN:
            raise Inexpressible("it reduces what it has for each column")
        if reduced is Extent.ELEMENT and extent is Extent.WHOLE:
            # Each row is reduced first, and then the rows' results are.
            within_rows = self._add(instruction._replace(extent=Extent.ROW))
            return instruction._replace(operands=(within_rows,))
        return instruction

    def _extent(self, node: Node) -> Extent:
        if node.span == SCALAR:
            return Extent.WHOLE
        if node.span.length == self._elements:
            return Extent.ELEMENT
        return Extent.COLUMN if node.span.stride == 1 else Extent.ROW


# When each of a program's instructions runs. What needs a reduction must wait until that is done.
#
#     a pass    goes through the whole variable, in chunks of rows that threads share out.
#               A reduction across rows is known only in the next pass.
#     a sweep   goes along one row, within a pass.
#               A reduction within that row is known only in the next sweep.
#
# Arrays are written in the last sweep of the last pass, so all before it can read their old values.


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


def _is_within_row(instruction: Instruction) -> bool:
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
    first_possible = _reductions_before(program, counted=_is_within_row)
    for_rows = with_extent(program, needed, Extent.ROW)
    within_row = [index for index in for_rows if _is_within_row(instructions[index])]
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
