"""Writes functions in LLVM's language by running Python ones.

Inside `Module.define`, nothing is computed. An operation on a `Word` writes an instruction,
`with when(...)` writes an `if`, and `with for_each(...)` writes a `for`. A Python `if`, `for` or
call happens once, while writing.

A word is a 64-bit integer, and serves as a number, a flag or an address. Every function takes and
returns words, which is how 64-bit Linux passes C's integers and pointers too.
"""

import contextlib
import contextvars
import ctypes
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

WORD_BYTES = 8

WordOrInt: TypeAlias = "Word | int"


class Module:
    """Functions that are compiled together."""

    def __init__(self) -> None:
        self._globals: dict[str, str] = {}
        self.exported: list[str] = []

    def define(self, body: Callable[..., None], name: str | None = None) -> None:
        """Adds a function, by calling `body` with a word for each parameter."""
        name = name or body.__name__
        parameters = [Word(f"%{each}") for each in inspect.signature(body).parameters]
        function = _Function(self)
        token = _function.set(function)
        try:
            body(*parameters)
        finally:
            _function.reset(token)
        head = f"define i64 @{name}({_typed(parameters)}) nounwind {{"
        self._globals[name] = "\n".join([head, *function.stack, *function.lines, "ret i64 0", "}"])
        self.exported.append(name)

    def declare(self, name: str, text: str) -> None:
        self._globals.setdefault(name, text)

    def imported(self) -> list[str]:
        return [name for name, text in self._globals.items() if text.startswith("declare")]

    def text(self) -> str:
        return "\n".join(self._globals.values())


class _Function:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.stack: list[str] = []  # LLVM wants all that a function has on its stack first.
        self.lines: list[str] = []

    def new_name(self) -> str:
        return f"t{len(self.stack)}.{len(self.lines)}"


_function: contextvars.ContextVar[_Function] = contextvars.ContextVar("function")


def write(line: str) -> None:
    _function.get().lines.append(line)


def computed(instruction: str) -> str:
    """Writes an instruction, and gives the name of its result."""
    name = "%" + _function.get().new_name()
    write(f"{name} = {instruction}")
    return name


def declare(name: str, text: str) -> None:
    _function.get().module.declare(name, text)


def on_stack(llvm_type: str) -> str:
    """A pointer to room for a value of this type, which lasts until the function returns."""
    function = _function.get()
    name = "%" + function.new_name()
    function.stack.append(f"{name} = alloca {llvm_type}, align 64")
    return name


# Words


def _arithmetic(instruction: str) -> Callable[["Word", WordOrInt], "Word"]:
    return lambda x, y: Word(computed(f"{instruction} i64 {x}, {y}"))


def _comparison(relation: str) -> Callable[["Word", WordOrInt], "Word"]:
    def compare(x: "Word", y: WordOrInt) -> "Word":
        flag = computed(f"icmp {relation} i64 {x}, {y}")
        return Word(computed(f"zext i1 {flag} to i64"))

    return compare


class Word:
    """`word[index]` takes it as the address of an array of words."""

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        raise TypeError("A word has no value while its code is written. Use `when`.")

    __add__ = _arithmetic("add")
    __sub__ = _arithmetic("sub")
    __mul__ = _arithmetic("mul")
    __floordiv__ = _arithmetic("sdiv")
    __mod__ = _arithmetic("srem")
    __rshift__ = _arithmetic("lshr")
    __and__ = _arithmetic("and")
    __lt__ = _comparison("slt")
    __gt__ = _comparison("sgt")
    __ge__ = _comparison("sge")
    equals = _comparison("eq")
    differs_from = _comparison("ne")

    def pointer(self) -> str:
        return computed(f"inttoptr i64 {self} to ptr")

    def at(self, index: WordOrInt) -> "Word":
        """The address of `self[index]`."""
        return self + word(index) * WORD_BYTES

    def __getitem__(self, index: WordOrInt) -> "Word":
        return Word(computed(f"load i64, ptr {self.at(index).pointer()}"))

    def __setitem__(self, index: WordOrInt, value: WordOrInt) -> None:
        write(f"store i64 {value}, ptr {self.at(index).pointer()}")


def word(value: WordOrInt) -> Word:
    return Word(str(value))


def smaller(x: Word, y: WordOrInt) -> Word:
    return Word(computed(f"select i1 {_as_flag(x < y)}, i64 {x}, i64 {y}"))


def divided_up(x: Word, y: WordOrInt) -> Word:
    return (x + y - 1) // y


def address_of(pointer: str) -> Word:
    """`pointer` is one from `on_stack`, or "@" and a global name."""
    return Word(computed(f"ptrtoint ptr {pointer} to i64"))


def words_on_stack(count: int) -> Word:
    """They start as zeros."""
    pointer = on_stack(f"[{count} x i64]")
    write(f"store [{count} x i64] zeroinitializer, ptr {pointer}")
    return address_of(pointer)


def c_string(ascii_text: str) -> Word:
    name = f'"{ascii_text}"'
    array = f'[{len(ascii_text) + 1} x i8] c"{ascii_text}\\00"'
    declare(name, f"@{name} = private constant {array}")
    return address_of("@" + name)


def take_ticket(counter: Word) -> Word:
    """Adds 1 to the word at this address and gives its old value, which no other thread gets."""
    return Word(computed(f"atomicrmw add ptr {counter.pointer()}, i64 1 monotonic"))


class Cell:
    """A local variable."""

    def __init__(self, initial: WordOrInt) -> None:
        self._pointer = on_stack("i64")
        self.set(initial)

    def get(self) -> Word:
        return Word(computed(f"load i64, ptr {self._pointer}"))

    def set(self, value: WordOrInt) -> None:
        write(f"store i64 {value}, ptr {self._pointer}")


# Structs

_Struct = TypeVar("_Struct", bound="Struct")


class Struct:
    """Named words in memory. A subclass annotates them, and native code sees them as attributes."""

    address: Word

    def __init__(self, address: Word) -> None:
        vars(self)["address"] = address

    @classmethod
    def names(cls) -> list[str]:
        return list(cls.__annotations__)

    @classmethod
    def bytes(cls) -> int:
        return len(cls.names()) * WORD_BYTES

    @classmethod
    def words(cls, **values: int) -> list[int]:
        """For Python to make such a struct. What is not given is 0."""
        given = dict.fromkeys(cls.names(), 0) | values
        return [given[name] for name in cls.names()]

    @classmethod
    def in_array(cls: type[_Struct], start: Word, index: WordOrInt) -> _Struct:
        return cls(start + word(index) * cls.bytes())

    def address_of(self, name: str) -> Word:
        return self.address.at(self.names().index(name))

    def __getattr__(self, name: str) -> Any:
        return self.address_of(name)[0]

    def __setattr__(self, name: str, value: WordOrInt) -> None:
        self.address_of(name)[0] = value


# Control


@contextlib.contextmanager
def when(condition: Word) -> Iterator[None]:
    """What is written inside runs only if the condition is not 0."""
    flag = _as_flag(condition)
    label = _function.get().new_name()
    write(f"br i1 {flag}, label %{label}.then, label %{label}.end")
    write(f"{label}.then:")
    yield
    write(f"br label %{label}.end")
    write(f"{label}.end:")


@contextlib.contextmanager
def as_long_as(condition: Callable[[], Word]) -> Iterator[None]:
    label = _function.get().new_name()
    write(f"br label %{label}.test")
    write(f"{label}.test:")
    write(f"br i1 {_as_flag(condition())}, label %{label}.body, label %{label}.end")
    write(f"{label}.body:")
    yield
    write(f"br label %{label}.test")
    write(f"{label}.end:")


@contextlib.contextmanager
def for_each(stop: WordOrInt, start: WordOrInt = 0, step: int = 1) -> Iterator[Word]:
    """A loop over `range(start, stop, step)`."""
    index = Cell(start)
    with as_long_as(lambda: index.get() < stop):
        yield index.get()
        index.set(index.get() + step)


def give_back(value: WordOrInt = 0) -> None:
    """Returns from the function."""
    write(f"ret i64 {value}")
    write(f"{_function.get().new_name()}.never:")


def call(function: str | Word, *arguments: WordOrInt) -> Word:
    """Calls a function by its address, or by its name in the module, TensorFlow or C's library."""
    if isinstance(function, Word):
        return Word(computed(f"call i64 {function.pointer()}({_typed(arguments)})"))
    declare(function, f"declare i64 @{function}({', '.join(['i64'] * len(arguments))}) nobuiltin")
    return Word(computed(f"call i64 @{function}({_typed(arguments)})"))


def call_for_int(function: str, *arguments: WordOrInt) -> Word:
    """For a function that returns C's `int` or an enum, and so sets only half of a word."""
    return call(function, *arguments) & 0xFFFFFFFF


def _as_flag(condition: Word) -> str:
    return computed(f"icmp ne i64 {condition}, 0")


def _typed(arguments: "tuple[WordOrInt, ...] | list[Word]") -> str:
    return ", ".join(f"i64 {argument}" for argument in arguments)


def keep_for_good(holder: object) -> None:
    """Python would free it as it exits, while another thread may still be running a step."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))


# What Python tells the op, and what the op tells a loop. Every field is a word.


# An `Input.length` that only the running step knows.
ANY_LENGTH = -1


class OpPlan(Struct):
    """All that one op does. Its inputs are variables (slots too), the numbers, and other tensors.

    Attributes:
        earlier: The plan that was registered before this one, or 0.
        inputs: An array of `Input`.
        works: An array of `Work`, with one for each param.
        dtype: TensorFlow's code for the working type.
        dtype_bytes: The size of that type.
        threads: How many may share the work.
        table_rows: 0, unless the step is lazy. It then has one param with this many rows, and its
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
    """The task for one param. Each call has its own copy, and fills in the fields from `data` on.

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
