"""Turns a task into machine code, and runs that on TensorFlow's variables.

    engine.py, availability.py   the engine, and whether this process and graph may have it
    symbols.py, functions.py     arrays that only note what a task does with them
    program.py                   that list without its shapes, and the passes over memory it needs
    loop_code.py                 the code of those passes
    plans.py                     what one op is to do
    kernel.py, op.py             the op: it locks, checks, and shares the loops out to threads
    writing.py, lanes.py         how the files above write LLVM's language

`NATIVE_LOOPS.md` explains the design.
"""
