"""What Python tells the op, and what the op tells a loop. Every field is a word."""

from tfa_optreg.step.native.writing import Struct, Word

# An `Input.length` that only the running step knows.
ANY_LENGTH = -1


class OpPlan(Struct):
    """All that one op does. Its inputs are variables (slots too), the numbers, and other tensors.

    Attributes:
        earlier: The plan that was registered before this one, or 0.
        inputs: An array of `Input`.
        works: An array of `Work`, with one for each operand.
        dtype: TensorFlow's code for the working type.
        dtype_bytes: The size of that type.
        threads: How many may share the work.
        table_rows: 0, unless the step is lazy. It then has one operand with this many rows, and its
            last two inputs are the gradient's values and rows.
        row_length: How many elements each of those rows has.
    """

    key: Word
    earlier: Word
    inputs: Word
    input_count: Word
    variable_count: Word
    works: Word
    work_count: Word
    pass_count: Word
    sum_count: Word
    dtype: Word
    dtype_bytes: Word
    threads: Word
    table_rows: Word
    row_length: Word


class Input(Struct):
    """What one of the op's inputs must be."""

    dtype: Word
    length: Word


class Work(Struct):
    """The task for one operand. Each call has its own copy, and fills in the fields from `data` on.

    Attributes:
        chunk_functions: One for each pass. See `loop_code.py`.
        finish_functions: Likewise.
        arrays: For each of the program's arrays, the index of the op's input.
        partial_words: The size of a chunk's partial results.
        first_sum: Where its sums begin in the op's output.
        data: For each of the op's inputs, the address of its elements.
        partials: The results of the reductions across rows, and then each chunk's part of them.
        given_rows: In a lazy step, the distinct rows that the gradient has.
        rows_in_given_row: How many of the program's rows each of those is.
    """

    chunk_functions: Word
    finish_functions: Word
    pass_count: Word
    arrays: Word
    elements: Word
    columns: Word
    rows_in_chunk: Word
    partial_words: Word
    first_sum: Word

    data: Word
    numbers: Word
    sums: Word
    partials: Word
    given_rows: Word
    rows_in_given_row: Word
    chunk_count: Word
    next_chunk: Word
