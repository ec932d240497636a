"""The plans that ops can run, each under a key. A graph holds the key and nothing else of ours."""

import ctypes
import math
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tfa_optreg.step.native import lanes, loops
from tfa_optreg.step.native.program import GRADIENT, ArraySpec, Extent, Program, Trace
from tfa_optreg.step.native.records import ANY_LENGTH, Input, Plan, Work
from tfa_optreg.step.native.symbols import UNKNOWN_ROWS
from tfa_optreg.step.native.writing import Module

_ELEMENTS_IN_A_CHUNK = 2**15

# Each chunk has its own result for every column, which must stay small beside the chunk.
_FEWEST_ROWS_FOR_COLUMN_RESULTS = 64


class Batch(NamedTuple):
    """What one op is to do.

    The op's inputs are each trace's variables, the numbers as one vector, and then the gradient
    of each trace that uses one. A lazy step has one trace, and ends with the values and the rows.

    Attributes:
        table_rows: In a lazy step, how many rows the variable has. Otherwise 0.
    """

    traces: tuple[Trace, ...]
    dtype: str
    number_count: int
    threads: int
    table_rows: int = 0


class Plans:
    """Nothing in here is ever freed, because a graph that uses it may still exist.

    Args:
        compile: Gives the addresses of a module's functions.
        dtype_codes: TensorFlow's number for each type.

    Attributes:
        newest: The address of the newest plan, from which the kernel searches them all.
    """

    def __init__(
        self, compile: Callable[[Module], Mapping[str, int]], dtype_codes: Mapping[str, int]
    ) -> None:
        self.newest = ctypes.c_int64(0)
        self._compile = compile
        self._dtype_codes = dtype_codes
        self._keys: dict[Batch, int] = {}
        self._loops: dict[Program, list[int]] = {}
        self._lock = threading.Lock()

    def key_for(self, batch: Batch) -> int:
        """Compiles and registers what is new."""
        with self._lock:
            if batch not in self._keys:
                key = secrets.randbits(63)  # So that no other process's graph finds a plan here.
                self.newest.value = _for_good(self._plan(batch, key))
                self._keys[batch] = key
            return self._keys[batch]

    def _plan(self, batch: Batch, key: int) -> list[int]:
        variables = [
            (position, spec)
            for position, trace in enumerate(batch.traces)
            for spec in trace.variables
        ]
        inputs = [self._variable_input(spec, batch.table_rows) for _, spec in variables]
        index_of = {(position, spec.name): i for i, (position, spec) in enumerate(variables)}
        inputs.append(self._input(batch.dtype, batch.number_count))
        for position, trace in enumerate(batch.traces):
            index_of[position, GRADIENT] = len(inputs)
            inputs += self._gradient_inputs(trace, batch)

        works = []
        sum_count = 0
        for position, trace in enumerate(batch.traces):
            arrays = [index_of[position, spec.name] for spec in trace.arrays]
            works += self._work(trace, arrays, first_sum=sum_count)
            sum_count += len(trace.sum_names)

        return Plan.words(
            key=key,
            earlier=self.newest.value,
            inputs=_for_good([word for words in inputs for word in words]),
            input_count=len(inputs),
            variable_count=len(variables),
            works=_for_good(works),
            work_count=len(batch.traces),
            pass_count=max(len(self._loops_of(trace.program)) // 2 for trace in batch.traces),
            sum_count=sum_count,
            dtype=self._dtype_codes[batch.dtype],
            dtype_bytes=lanes.bytes_of(batch.dtype),
            threads=batch.threads,
            table_rows=batch.table_rows,
            row_length=batch.traces[0].elements // UNKNOWN_ROWS,
        )

    def _input(self, dtype: str, length: int) -> list[int]:
        return Input.words(dtype=self._dtype_codes[dtype], length=length)

    def _variable_input(self, spec: ArraySpec, table_rows: int) -> list[int]:
        sizes = (table_rows, *spec.sizes[1:]) if spec.is_table else spec.sizes
        return self._input(spec.dtype, math.prod(sizes))

    def _gradient_inputs(self, trace: Trace, batch: Batch) -> list[list[int]]:
        if batch.table_rows:
            return [self._input(batch.dtype, ANY_LENGTH), self._input("int64", ANY_LENGTH)]
        if trace.gradient is None:
            return []
        return [self._input(trace.gradient.dtype, trace.elements)]

    def _work(self, trace: Trace, arrays: list[int], first_sum: int) -> list[int]:
        scalars = loops.reductions_across_rows(trace.program, Extent.WHOLE)
        vectors = loops.reductions_across_rows(trace.program, Extent.COLUMN)
        fewest_rows = _FEWEST_ROWS_FOR_COLUMN_RESULTS if vectors else 1
        functions = self._loops_of(trace.program)
        return Work.words(
            loops=_for_good(functions),
            pass_count=len(functions) // 2,
            arrays=_for_good(arrays),
            elements=trace.elements % 2**63,  # A lazy step sets its own.
            columns=trace.columns,
            rows_in_chunk=max(_ELEMENTS_IN_A_CHUNK // trace.columns, fewest_rows),
            partial_words=len(scalars) + len(vectors) * trace.columns,
            first_sum=first_sum,
        )

    def _loops_of(self, program: Program) -> list[int]:
        if program not in self._loops:
            self._loops[program] = list(self._compile(loops.module_for(program)).values())
        return self._loops[program]


def _for_good(words: Sequence[int]) -> int:
    """The address of these words, in memory that outlasts even Python's exit."""
    array = (ctypes.c_int64 * len(words))(*words)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(array))
    return ctypes.addressof(array)
