"""One call of the op: what it holds, how it fails, and how it gets memory."""

from tfa_optreg.step.native.structs import OpPlan
from tfa_optreg.step.native.writing import (
    Struct,
    Word,
    WordOrInt,
    c_string,
    call,
    call_for_int,
    give_back,
    when,
    word,
)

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


def stop_if_failed(this: Call) -> None:
    with when(call_for_int("TF_GetCode", this.status)):
        give_back()


def allocate(this: Call, size: WordOrInt) -> Word:
    """That many bytes, which last until the call ends."""
    block = call("malloc", word(size) + _CACHE_LINE)
    require(this, block, "a step has run out of memory.", RESOURCE_EXHAUSTED)
    block[0] = this.last_block
    this.last_block = block
    return block + _CACHE_LINE


def allocate_zeros(this: Call, size: WordOrInt) -> Word:
    memory = allocate(this, size)
    call("memset", memory, 0, size)
    return memory
