"""The plans that ops can run, each under a key. A graph holds the key and nothing else of ours."""

import ctypes
import math
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tfa_optreg.backends.tensorflow.native import lanes, loop_code
from tfa_optreg.backends.tensorflow.native.program import (
    GRADIENT,
    ArraySpec,
    Extent,
    Program,
    Trace,
)
from tfa_optreg.backends.tensorflow.native.symbols import UNKNOWN_ROWS
from tfa_optreg.backends.tensorflow.native.writing import (
    ANY_LENGTH,
    Input,
    Module,
    OpPlan,
    Work,
    keep_for_good,
)

_ELEMENTS_IN_A_CHUNK = 2**15

# Each chunk has its own result for every column, which must stay small beside the chunk.
_FEWEST_ROWS_FOR_COLUMN_RESULTS = 64


class Batch(NamedTuple):
    """What one op is to do.

    The op's inputs are each trace's variables, the numbers as one vector, and then the gradient
    of each trace that uses one. A lazy step has one trace, and ends with the values and the rows.
    No variable may come twice.

    Attributes:
        table_rows: In a lazy step, how many rows the variable has. Otherwise 0.
    """

    traces: tuple[Trace, ...]
    dtype: str
    number_count: int
    threads: int
    table_rows: int = 0


class _Code(NamedTuple):
    """The addresses of a program's functions, with one of each kind for each pass."""

    chunks: list[int]
    finishes: list[int]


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
        self._code: dict[Program, _Code] = {}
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
            works += self._work(trace, arrays, first_sum=sum_count, is_lazy=batch.table_rows > 0)
            sum_count += len(trace.sum_names)

        return OpPlan.words(
            key=key,
            earlier=self.newest.value,
            inputs=_for_good([word for words in inputs for word in words]),
            input_count=len(inputs),
            variable_count=len(variables),
            works=_for_good(works),
            work_count=len(batch.traces),
            pass_count=max(len(self._code_of(trace.program).chunks) for trace in batch.traces),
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

    def _work(self, trace: Trace, arrays: list[int], first_sum: int, is_lazy: bool) -> list[int]:
        scalars = loop_code.reductions_across_rows(trace.program, Extent.WHOLE)
        vectors = loop_code.reductions_across_rows(trace.program, Extent.COLUMN)
        fewest_rows = _FEWEST_ROWS_FOR_COLUMN_RESULTS if vectors else 1
        code = self._code_of(trace.program)
        return Work.words(
            chunk_functions=_for_good(code.chunks),
            finish_functions=_for_good(code.finishes),
            pass_count=len(code.chunks),
            arrays=_for_good(arrays),
            elements=0 if is_lazy else trace.elements,  # A lazy step counts its own.
            columns=trace.columns,
            rows_in_chunk=max(_ELEMENTS_IN_A_CHUNK // trace.columns, fewest_rows),
            partial_words=len(scalars) + len(vectors) * trace.columns,
            first_sum=first_sum,
        )

    def _code_of(self, program: Program) -> _Code:
        if program not in self._code:
            addresses = self._compile(loop_code.module_for(program))
            self._code[program] = _Code(
                chunks=[addresses[name] for name in addresses if name.startswith("chunk")],
                finishes=[addresses[name] for name in addresses if name.startswith("finish")],
            )
        return self._code[program]


def _for_good(words: Sequence[int]) -> int:
    """The address of these words, in memory that is never freed."""
    array = (ctypes.c_int64 * len(words))(*words)
    keep_for_good(array)
    return ctypes.addressof(array)
