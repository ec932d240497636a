"""The op's kernel, which is the same for all programs. It uses only TensorFlow's C API.

These functions write native code: see `writing.py`. A call locks its variables and checks every
input against its plan before it writes anything, so a call that fails changes nothing.
"""

from tfa_optreg.backends.tensorflow.native import lanes
from tfa_optreg.backends.tensorflow.native.lanes import Memory
from tfa_optreg.backends.tensorflow.native.writing import (
    ANY_LENGTH,
    WORD_BYTES,
    Cell,
    Input,
    Module,
    OpPlan,
    Struct,
    Word,
    WordOrInt,
    Work,
    address_of,
    as_long_as,
    c_string,
    call,
    call_for_int,
    declare,
    divided_up,
    for_each,
    give_back,
    smaller,
    take_ticket,
    when,
    word,
    words_on_stack,
)

# One call of the op: what it holds, how it fails, and how it gets memory


# TensorFlow's codes for errors
INVALID_ARGUMENT = 3
NOT_FOUND = 5
RESOURCE_EXHAUSTED = 8

_CACHE_LINE = 64


class Call(Struct):
    """It starts as zeros, and `kernel.release` frees whatever is not 0, however the call ends.

    Attributes:
        locks: TensorFlow's holder of the variables' locks.
        last_block: Of those from `allocate`. Each block begins with the address of the one before.
        tensors: Each input's `TF_Tensor`.
        data: The address of each input's elements, as the loops are to see them.
        works: An array of `Work`.
    """

    context: Word
    plan_address: Word
    status: Word
    locks: Word
    last_block: Word
    tensors: Word
    data: Word
    output: Word
    works: Word
    pass_number: Word

    @property
    def plan(self) -> OpPlan:
        return OpPlan(self.plan_address)


def require(this: Call, condition: Word, message: str, code: int = INVALID_ARGUMENT) -> None:
    """Ends the call with an error unless the condition holds."""
    with when(condition.equals(0)):
        call("TF_SetStatus", this.status, code, c_string(f"tfa_optreg: {message}"))
        give_back()


def _stop_if_failed(this: Call) -> None:
    with when(call_for_int("TF_GetCode", this.status)):
        give_back()


def _allocate(this: Call, size: WordOrInt) -> Word:
    """That many bytes, which last until the call ends."""
    block = call("malloc", word(size) + _CACHE_LINE)
    require(this, block, "a step has run out of memory.", RESOURCE_EXHAUSTED)
    block[0] = this.last_block
    this.last_block = block
    return block + _CACHE_LINE


def _allocate_zeros(this: Call, size: WordOrInt) -> Word:
    memory = _allocate(this, size)
    call("memset", memory, 0, size)
    return memory


# The kernel


# The name of a word outside the module, which holds the address of the newest plan.
NEWEST_PLAN = "newest_plan"

# Less work than this would not repay the start of a thread.
_ELEMENTS_FOR_A_THREAD = 2**18

_RESOURCE = 20  # TensorFlow's code for the type of a variable's handle.


def module() -> Module:
    kernel = Module()
    for function in (create, compute, attempt, take_chunks, copy_tensor):
        kernel.define(function)
    return kernel


def create(construction: Word) -> None:
    """TensorFlow calls this once for an op in a graph, and passes the result to `compute`."""
    status = call("TF_NewStatus")
    key = words_on_stack(1)
    call("TF_OpKernelConstruction_GetAttrInt64", construction, c_string("key"), key, status)
    declare(NEWEST_PLAN, f"@{NEWEST_PLAN} = external global i64")
    candidate = Cell(address_of(f"@{NEWEST_PLAN}")[0])
    found = Cell(0)
    with as_long_as(candidate.get):
        plan = OpPlan(candidate.get())
        with when(plan.key.equals(key[0])):
            found.set(plan.address)
        candidate.set(plan.earlier)
    with when(found.get().equals(0)):
        message = (
            "tfa_optreg: this graph has a native loop from another process. "
            "Trace it again, without jit_compile='native'."
        )
        call("TF_SetStatus", status, NOT_FOUND, c_string(message))
    with when(call_for_int("TF_GetCode", status)):
        call("TF_OpKernelConstruction_Failure", construction, status)
    call("TF_DeleteStatus", status)
    give_back(found.get())


def compute(plan: Word, context: Word) -> None:
    this = Call(words_on_stack(len(Call.names())))
    this.plan_address = plan
    this.context = context
    this.status = call("TF_NewStatus")
    call("attempt", this.address)
    with when(call_for_int("TF_GetCode", this.status)):
        call("TF_OpKernelContext_Failure", context, this.status)
    release(this)


def attempt(call_address: Word) -> None:
    """It returns at the first error, which it leaves in the status."""
    this = Call(call_address)
    _lock_variables(this)
    _fetch_inputs(this)
    _allocate_output(this)
    works_bytes = this.plan.work_count * Work.bytes()
    this.works = _allocate(this, works_bytes)
    call("memcpy", this.works, this.plan.works, works_bytes)
    with when(this.plan.table_rows):
        _narrow_to_given_rows(this)
    _run_passes(this)


def release(this: Call) -> None:
    # The tensors go before the locks, or the next writer would find them shared and copy them.
    with when(this.tensors), for_each(this.plan.input_count) as index:
        call("TF_DeleteTensor", this.tensors[index])  # It takes 0 too.
    call("TF_DeleteTensor", this.output)
    call("TF_ReleaseVariableInputLockHolder", this.locks)
    with as_long_as(lambda: this.last_block):
        block = this.last_block
        this.last_block = block[0]
        call("free", block)
    call("TF_DeleteStatus", this.status)


# Inputs and the output


def _lock_variables(this: Call) -> None:
    plan = this.plan
    input_count = call_for_int("TF_NumInputs", this.context)
    require(this, input_count.equals(plan.input_count), "a loop got the wrong number of inputs.")
    indices = _allocate(this, plan.variable_count * 4)
    with for_each(plan.input_count) as index:
        is_handle = call_for_int("TF_InputDatatype", this.context, index).equals(_RESOURCE)
        should_be = index < plan.variable_count
        require(this, is_handle.equals(should_be), "a loop got the wrong number of variables.")
        with when(is_handle):
            Memory.at(indices, "int32").store(index, lanes.counting_from(index, 1))
    is_exclusive, is_sparse = 1, plan.table_rows > 0
    call(
        "TF_MaybeLockVariableInputMutexesInOrder",
        this.context,
        is_exclusive,
        is_sparse,
        indices,
        plan.variable_count,
        address_of("@copy_tensor"),
        this.address_of("locks"),
        this.status,
    )
    _stop_if_failed(this)


def _fetch_inputs(this: Call) -> None:
    plan = this.plan
    this.data = _allocate(this, plan.input_count * WORD_BYTES)
    this.tensors = _allocate_zeros(this, plan.input_count * WORD_BYTES)
    with for_each(plan.input_count) as index:
        with when(index < plan.variable_count):
            _fetch_variable(this, index)
        with when(index >= plan.variable_count):
            call("TF_GetInput", this.context, index, this.tensors.at(index), this.status)
        _stop_if_failed(this)
        tensor = this.tensors[index]
        require(this, tensor, "a loop could not read one of its inputs.")
        _check(this, tensor, Input.in_array(plan.inputs, index))
        this.data[index] = call("TF_TensorData", tensor)


def _fetch_variable(this: Call, index: Word) -> None:
    """If an earlier read still uses the variable's memory, the variable gets a copy to change."""
    is_locked, is_variant = 1, 0
    is_sparse = this.plan.table_rows > 0
    call(
        "TF_GetInputTensorFromVariable",
        this.context,
        index,
        is_locked,
        is_variant,
        is_sparse,
        address_of("@copy_tensor"),
        this.tensors.at(index),
        this.status,
    )


def copy_tensor(context: Word, source: Word, target: Word) -> None:
    """TensorFlow has made the target like the source, and leaves both to be deleted here."""
    with when(source.differs_from(0) & target.differs_from(0)):
        size = smaller(call("TF_TensorByteSize", source), call("TF_TensorByteSize", target))
        call("memcpy", call("TF_TensorData", target), call("TF_TensorData", source), size)
    call("TF_DeleteTensor", source)
    call("TF_DeleteTensor", target)


def _check(this: Call, tensor: Word, expected: Input) -> None:
    has_dtype = call_for_int("TF_TensorType", tensor).equals(expected.dtype)
    require(this, has_dtype, "a variable or gradient has another type than its step expects.")
    with when(expected.length.differs_from(ANY_LENGTH)):
        has_size = call("TF_TensorElementCount", tensor).equals(expected.length)
        require(this, has_size, "a variable or gradient has another size than its step expects.")


def _allocate_output(this: Call) -> None:
    plan = this.plan
    has_dtype = call_for_int("TF_ExpectedOutputDataType", this.context, 0).equals(plan.dtype)
    require(this, has_dtype, "a loop was asked for sums of another type.")
    shape, rank = plan.address_of("sum_count"), 1
    size = plan.sum_count * plan.dtype_bytes
    this.output = call(
        "TF_AllocateOutput", this.context, 0, plan.dtype, shape, rank, size, this.status
    )
    _stop_if_failed(this)
    require(this, this.output, "a loop could not allocate its sums.")


# Running the loops


def _run_passes(this: Call) -> None:
    plan = this.plan
    elements = Cell(0)
    with for_each(plan.work_count) as index:
        work = Work.in_array(this.works, index)
        _prepare(this, work)
        elements.set(elements.get() + work.elements)
    helper_count = smaller(plan.threads, divided_up(elements.get(), _ELEMENTS_FOR_A_THREAD)) - 1
    helpers = _allocate(this, plan.threads * WORD_BYTES)

    # Nothing can fail from here on.
    with for_each(plan.pass_count) as number:
        this.pass_number = number
        _take_chunks_together(this, helpers, helper_count)
        with for_each(plan.work_count) as index:
            work = Work.in_array(this.works, index)
            with when(number < work.pass_count):
                call(work.finish_functions[number], work.address)
                work.next_chunk = word(0)


def _prepare(this: Call, work: Work) -> None:
    plan = this.plan
    work.data = this.data
    work.numbers = this.data[plan.variable_count]
    work.sums = call("TF_TensorData", this.output) + work.first_sum * plan.dtype_bytes
    work.chunk_count = divided_up(work.elements, work.columns * work.rows_in_chunk)
    with when(work.partial_words):
        work.partials = _allocate(this, (work.chunk_count + 1) * work.partial_words * WORD_BYTES)


def _take_chunks_together(this: Call, helpers: Word, helper_count: Word) -> None:
    """The C API does not lend TensorFlow's own pool, so the helpers are started here.

    A new thread inherits how this one treats subnormals. If none starts, this one does all.
    """
    started = Cell(0)
    with for_each(helper_count):
        place = helpers.at(started.get())
        error = call_for_int("pthread_create", place, 0, address_of("@take_chunks"), this.address)
        started.set(started.get() + error.equals(0))
    call("take_chunks", this.address)
    with for_each(started.get()) as index:
        call("pthread_join", helpers[index], 0)


def take_chunks(call_address: Word) -> None:
    """Runs the present pass on each chunk that no other thread has taken."""
    this = Call(call_address)
    with for_each(this.plan.work_count) as index:
        work = Work.in_array(this.works, index)
        with when(this.pass_number < work.pass_count):
            tickets = work.address_of("next_chunk")
            chunk = Cell(take_ticket(tickets))
            with as_long_as(lambda: chunk.get() < work.chunk_count):
                call(work.chunk_functions[this.pass_number], work.address, chunk.get())
                chunk.set(take_ticket(tickets))


# A lazy step, in which the loops see the gradient's rows as the whole variable


_SCRAMBLER = 0x2545F4914F6CDD1D  # Odd, so that rows at regular distances get unlike hashes.


def _narrow_to_given_rows(this: Call) -> None:
    rows = _DistinctRows()
    _sum_repeated_rows(this, rows)
    work = Work(this.works)  # A lazy step has only one.
    work.elements = rows.count.get() * this.plan.row_length
    work.given_rows = rows.listed.get()
    work.rows_in_given_row = this.plan.row_length // work.columns


class _DistinctRows:
    """A hash set, which lists the rows in the order in which they first came, as `tf.unique`."""

    def __init__(self) -> None:
        self.count = Cell(0)
        self.listed = Cell(0)
        self._buckets = Cell(0)  # Each holds 0, or 1 more than a row's place in the list.
        self._bucket_count = Cell(1)

    def make_room(self, this: Call, most: Word) -> None:
        with as_long_as(lambda: self._bucket_count.get() < most * 2):
            self._bucket_count.set(self._bucket_count.get() * 2)
        self._buckets.set(_allocate_zeros(this, self._bucket_count.get() * WORD_BYTES))
        self.listed.set(_allocate(this, most * WORD_BYTES))

    def place_of(self, row: Word) -> Word:
        """Lists the row if it is new."""
        buckets, listed = self._buckets.get(), self.listed.get()
        last_bucket = self._bucket_count.get() - 1
        bucket = Cell((row * _SCRAMBLER) >> 32)
        place = Cell(-1)
        with as_long_as(lambda: place.get() < 0):
            index = bucket.get() & last_bucket
            with when(buckets[index].equals(0)):
                listed[self.count.get()] = row
                self.count.set(self.count.get() + 1)
                buckets[index] = self.count.get()
            with when(listed[buckets[index] - 1].equals(row)):
                place.set(buckets[index] - 1)
            bucket.set(index + 1)
        return place.get()


def _sum_repeated_rows(this: Call, rows: _DistinctRows) -> None:
    """Puts the sums in the place of the gradient's values."""
    plan = this.plan
    values_index, rows_index = plan.input_count - 2, plan.input_count - 1
    given_count = call("TF_TensorElementCount", this.tensors[rows_index])
    value_count = call("TF_TensorElementCount", this.tensors[values_index])
    has_all_values = value_count.equals(given_count * plan.row_length)
    require(this, has_all_values, "a sparse gradient must have one row of values for each index.")

    rows.make_room(this, given_count)
    places = _allocate(this, given_count * WORD_BYTES)
    with for_each(given_count) as index:
        row = this.data[rows_index][index]
        is_inside = (row >= 0) & (row < plan.table_rows)
        require(this, is_inside, "a sparse gradient has a row outside its variable.")
        places[index] = rows.place_of(row)

    row_bytes = plan.row_length * plan.dtype_bytes
    sums = _allocate_zeros(this, rows.count.get() * row_bytes)
    values = this.data[values_index]
    for dtype in ("float32", "float64"):
        with when(plan.dtype_bytes.equals(lanes.bytes_of(dtype))), for_each(given_count) as index:
            total = Memory.at(sums + places[index] * row_bytes, dtype)
            _add(total, Memory.at(values + index * row_bytes, dtype), plan.row_length)
    this.data[values_index] = sums


def _add(total: Memory, term: Memory, length: Word) -> None:
    lanes.for_all(length, lambda at, count: total.combine(at, "add", term.load(at, count)))
