"""Turns a task into machine code, and runs that on TensorFlow's variables.

    symbols.py, functions.py   arrays that only record what a task does with them
    program.py                 that record without its shapes, so that it serves many variables
    passes.py, loops.py        the passes over memory that a program needs, and their code
    plans.py                   what one op is to do, in a form that native code can read
    kernel.py, kernel_rows.py  the op: it locks, checks, and shares the loops out to threads
    writing.py, lanes.py       how the files above write LLVM's language
    compiler.py                llvmlite

`docs/architecture.md` explains the design. Nothing here imports TensorFlow.
"""
