"""What native code uses must outlast Python's own objects."""

import ctypes


def keep_for_good(holder: object) -> None:
    """Python would free it as it exits, while another thread may still be running a step."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder))
