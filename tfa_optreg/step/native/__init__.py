"""Turns a task into machine code, and runs that on TensorFlow's variables.

    symbols.py, functions.py   arrays that only record what a task does with them
    program.py                 that record without its shapes, so that it serves many variables
    passes.py, loop_code.py    the passes over memory that a program needs, and their code
    plans.py, structs.py       what one op is to do, and the form in which native code reads that
    kernel*.py                 the op: it locks, checks, and shares the loops out to threads
    writing.py, lanes.py       how the files above write LLVM's language
    compiler.py, lifetime.py   llvmlite, and keeping what it has made

`docs/architecture.md` explains the design.
"""
