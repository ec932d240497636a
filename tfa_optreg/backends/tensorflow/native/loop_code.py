"""Writes a program's code. Each pass has two functions:

    chunk(work, index)   goes through some of the rows. Threads call it side by side.
    finish(work)         joins the chunks' partial results, always in the same order. After the
                         last pass it also writes what all chunks had to read: the arrays that
                         have no rows.

Chunks depend on the shape alone, so results do not depend on the number of threads.
"""

import copy
import functools

from tfa_optreg.backends.tensorflow.native import lanes
from tfa_optreg.backends.tensorflow.native.lanes import LANES, Memory, Value
from tfa_optreg.backends.tensorflow.native.program import (
    SHORT_ROW,
    Extent,
    Pass,
    Program,
    Sweep,
    is_across_rows,
    needed_for,
    passes_of,
    with_extent,
)
from tfa_optreg.backends.tensorflow.native.writing import (
    Module,
    Word,
    Work,
    divided_up,
    for_each,
    smaller,
    word,
)

Values = dict[int, Value]  # By the instructions' indices.

# How far a loop prefetches: along dense arrays, and among the rows of a lazy step.
_ELEMENTS_AHEAD = 128
_ROWS_AHEAD = 6


def module_for(program: Program) -> Module:
    module = Module()
    all_passes = passes_of(program)
    for number, this_pass in enumerate(all_passes):
        is_last = number == len(all_passes) - 1
        module.define(functools.partial(_chunk, program, this_pass), f"chunk{number}")
        module.define(functools.partial(_finish, program, this_pass, is_last), f"finish{number}")
    return module


def reductions_across_rows(program: Program, extent: Extent) -> list[int]:
    instructions = enumerate(program.instructions)
    across = [index for index, each in instructions if is_across_rows(each)]
    return with_extent(program, across, extent)


def _chunk(program: Program, this_pass: Pass, work: Word, index: Word) -> None:
    frame = _Frame(program, Work(work))
    partials = {each: frame.partial(each, index + 1) for each in this_pass.reductions}
    for reduction, partial in partials.items():
        frame.reset(reduction, partial)
    recalled = sorted({each for sweep in this_pass.sweeps for each in sweep.recalled})
    kept = {each: Memory.on_stack(SHORT_ROW, frame.dtype(each)) for each in recalled}
    scalars = frame.evaluated(this_pass.scalars, {})

    first_row = index * frame.work.rows_in_chunk
    row_count = divided_up(frame.elements, frame.columns)
    with for_each(smaller(first_row + frame.work.rows_in_chunk, row_count), first_row) as row:
        frame.prefetch_tables(smaller(row + _ROWS_AHEAD, row_count - 1))
        _Row(frame.with_tables_at(row), this_pass, row, partials, kept).write(scalars)


def _finish(program: Program, this_pass: Pass, is_last: bool, work: Word) -> None:
    frame = _Frame(program, Work(work))
    for reduction in this_pass.reductions:
        _join_partials(frame, reduction)
    if is_last:
        _write_results_without_rows(frame)


def _join_partials(frame: "_Frame", reduction: int) -> None:
    total = frame.partial(reduction, word(0))
    frame.reset(reduction, total)
    with for_each(frame.work.chunk_count) as chunk:
        part = frame.partial(reduction, chunk + 1)
        with for_each(frame.length(reduction)) as index:
            total.combine(index, frame.combining(reduction), part.load(index))


def _write_results_without_rows(frame: "_Frame") -> None:
    program = frame.program
    for_columns = frame.stores_with(program.stores, Extent.COLUMN)
    for_whole = frame.stores_with(program.stores, Extent.WHOLE)
    results = [value for _, value in for_columns + for_whole] + list(program.sums)
    needed = needed_for(program, results)
    scalars = frame.evaluated(with_extent(program, needed, Extent.WHOLE), {})
    if for_columns:
        with for_each(frame.columns) as column:
            in_column = with_extent(program, needed, Extent.COLUMN)
            values = frame.evaluated(in_column, scalars, {Extent.COLUMN: column})
            for array, value in for_columns:
                frame.arrays[array].store(column, values[value])
    for array, value in for_whole:
        frame.arrays[array].store(0, scalars[value])
    for position, value in enumerate(program.sums):
        Memory.at(frame.work.sums, frame.dtype(value)).store(position, scalars[value])


class _Frame:
    """A program with the memory that it works on, as one function sees them."""

    def __init__(self, program: Program, work: Work) -> None:
        self.program = program
        self.work = work
        # These are read here, once, because LLVM cannot know that no loop overwrites them.
        self.elements = work.elements
        self.columns = work.columns
        self._partials = work.partials
        self._partial_words = work.partial_words
        self.arrays = {}
        self._table_row_lengths = {}
        for instruction in program.instructions:
            if instruction.operation == "array":
                array = int(instruction.detail)
                self.arrays[array] = Memory.at(work.data[work.arrays[array]], instruction.dtype)
                if array in program.tables:
                    has_columns = instruction.extent is Extent.ELEMENT
                    self._table_row_lengths[array] = self.columns if has_columns else word(1)

    def with_tables_at(self, row: Word) -> "_Frame":
        """A frame whose tables are shifted, so that this row of each is the gradient's."""
        frame = copy.copy(self)
        frame.arrays = dict(self.arrays)
        for array, row_length in self._table_row_lengths.items():
            frame.arrays[array] = self.arrays[array].shifted((self._stored(row) - row) * row_length)
        return frame

    def prefetch_tables(self, row: Word) -> None:
        """The CPU cannot foresee which of a table's rows comes next."""
        for array, row_length in self._table_row_lengths.items():
            start = self.arrays[array].shifted(self._stored(row) * row_length)
            with for_each(smaller(row_length, SHORT_ROW), step=LANES) as column:
                start.prefetch(column)

    def _stored(self, row: Word) -> Word:
        """Where the tables have this row of the gradient."""
        parts = self.work.rows_in_given_row
        return self.work.given_rows[row // parts] * parts + row % parts

    def dtype(self, index: int) -> str:
        return self.program.instructions[index].dtype

    def combining(self, reduction: int) -> str:
        return self.program.instructions[reduction].operation.removeprefix("reduce_")

    def length(self, index: int) -> Word:
        """How many elements an instruction's result has."""
        extent = self.program.instructions[index].extent
        if extent is Extent.ROW:
            return self.elements // self.columns
        return {Extent.ELEMENT: self.elements, Extent.COLUMN: self.columns}.get(extent, word(1))

    def stores_with(
        self, stores: "tuple[tuple[int, int], ...] | list[tuple[int, int]]", extent: Extent
    ) -> list[tuple[int, int]]:
        return [store for store in stores if self.program.instructions[store[1]].extent is extent]

    def partial(self, reduction: int, place: Word) -> Memory:
        """Place 0 has a reduction's result, and each later one has a chunk's part of it."""
        scalars = reductions_across_rows(self.program, Extent.WHOLE)
        vectors = reductions_across_rows(self.program, Extent.COLUMN)
        if reduction in scalars:
            offset = word(scalars.index(reduction))
        else:
            offset = self.columns * vectors.index(reduction) + len(scalars)
        address = self._partials.at(place * self._partial_words + offset)
        return Memory.at(address, self.dtype(reduction))

    def neutral(self, reduction: int) -> Value:
        return lanes.neutral(self.combining(reduction), self.dtype(reduction))

    def reset(self, reduction: int, partial: Memory) -> None:
        with for_each(self.length(reduction)) as index:
            partial.store(index, self.neutral(reduction))

    def evaluated(
        self,
        indices: list[int],
        known: Values,
        positions: dict[Extent, Word] | None = None,
        lane_count: int = 1,
    ) -> Values:
        """The known values and those of these instructions.

        `positions` says where the loop is, in an array of each extent.
        """
        values = dict(known)
        for index in indices:
            position = (positions or {}).get(self.program.instructions[index].extent, word(0))
            values[index] = self._result_of(index, values, position, lane_count)
        return values

    def _result_of(self, index: int, values: Values, position: Word, lane_count: int) -> Value:
        instruction = self.program.instructions[index]
        operation, dtype = instruction.operation, instruction.dtype
        if operation == "array":
            array = self.arrays[int(instruction.detail)]
            if lane_count > 1 and not self.program.tables:
                array.prefetch(position + _ELEMENTS_AHEAD)
            return array.load(position, lane_count)
        if operation == "number":
            return Memory.at(self.work.numbers, dtype).load(int(instruction.detail))
        if operation == "constant":
            return lanes.widened(lanes.constant(_number(instruction.detail), dtype), lane_count)
        if operation == "index":
            return lanes.counting_from(position, lane_count)
        if operation == "size":
            return lanes.of_word(self.length(instruction.operands[0]))
        if instruction.is_reduction:  # An earlier pass has finished it.
            return self.partial(index, word(0)).load(position, lane_count)
        operands = [lanes.widened(values[each], lane_count) for each in instruction.operands]
        if operation == "cast":
            return lanes.converted(operands[0], dtype)
        if operation == "bitcast":
            return lanes.reinterpreted(operands[0], dtype)
        return lanes.operate(operation, *operands)


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


class _Row:
    """Writes what a pass does for one row.

    Args:
        partials: The chunk's part of each reduction across rows.
        kept: Room for what one sweep keeps for a later this_pass.
    """

    def __init__(
        self,
        frame: _Frame,
        this_pass: Pass,
        row: Word,
        partials: dict[int, Memory],
        kept: dict[int, Memory],
    ) -> None:
        self._frame = frame
        self._pass = this_pass
        self._row = row
        self._partials = partials
        self._kept = kept
        self._start = row * frame.columns

    def write(self, scalars: Values) -> None:
        frame, program = self._frame, self._frame.program
        position = {Extent.ROW: self._row}
        values = scalars
        for sweep in self._pass.sweeps:
            values = frame.evaluated(sweep.before, values, position)
            values |= self._swept(sweep, values)
        values = frame.evaluated(self._pass.after_sweeps, values, position)
        for reduction in with_extent(program, self._pass.reductions, Extent.WHOLE):
            self._take_in(reduction, values, self._partials[reduction], word(0))
        for array, value in frame.stores_with(self._pass.stores, Extent.ROW):
            frame.arrays[array].store(self._row, values[value])

    def _swept(self, sweep: Sweep, known: Values) -> Values:
        """Gives the results of the sweep's reductions within the row."""
        frame = self._frame
        within_row = with_extent(frame.program, sweep.reductions, Extent.ROW)
        # One running result for the full lanes, and one for the elements that are left.
        running = {}
        for reduction in within_row:
            for count in (LANES, 1):
                running[reduction, count] = Memory.on_stack(count, frame.dtype(reduction))
                running[reduction, count].store(0, lanes.widened(frame.neutral(reduction), count))

        def at_column(column: Word, lane_count: int) -> None:
            values = self._elements(sweep, known, column, lane_count)
            for reduction in sweep.reductions:
                if reduction in within_row:
                    self._take_in(reduction, values, running[reduction, lane_count], word(0))
                else:
                    self._take_in(reduction, values, self._partials[reduction], column)
            if sweep is self._pass.sweeps[-1]:
                for array, value in frame.stores_with(self._pass.stores, Extent.ELEMENT):
                    frame.arrays[array].store(self._start + column, values[value])

        length = smaller(frame.columns, frame.elements - self._start)  # The last row may be short.
        lanes.for_all(length, at_column)

        results = {}
        for reduction in within_row:
            operation = frame.combining(reduction)
            of_full_lanes = lanes.across_lanes(operation, running[reduction, LANES].load(0, LANES))
            of_rest = running[reduction, 1].load(0)
            results[reduction] = lanes.operate(operation, of_full_lanes, of_rest)
        return results

    def _elements(self, sweep: Sweep, known: Values, column: Word, lane_count: int) -> Values:
        recalled = {index: self._kept[index].load(column, lane_count) for index in sweep.recalled}
        positions = {Extent.ELEMENT: self._start + column, Extent.COLUMN: column}
        values = self._frame.evaluated(sweep.computed, known | recalled, positions, lane_count)
        for index in sweep.computed:
            if index in self._kept:
                self._kept[index].store(column, values[index])
        return values

    def _take_in(self, reduction: int, values: Values, running: Memory, index: Word) -> None:
        (operand,) = self._frame.program.instructions[reduction].operands
        running.combine(index, self._frame.combining(reduction), values[operand])
