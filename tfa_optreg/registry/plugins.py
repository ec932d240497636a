"""Optimizers from users' folders and from installed packages."""

import importlib.metadata
import importlib.util
import os
import sys
import types
import warnings
from pathlib import Path

from tfa_optreg.registry import names

ENTRY_POINT_GROUP = "tfa_optreg.optimizers"


def import_usr_dir(path: str | os.PathLike[str]) -> types.ModuleType:
    """Imports a folder as a package, so that its registrations take effect, and returns it."""
    typed = os.fspath(path)
    folder = Path(typed if os.path.isdir(typed) else typed.strip()).expanduser().resolve()
    if not typed.strip() or not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {typed!r}.")
    start, name = folder / "__init__.py", folder.name.replace(".", "_")
    if not start.is_file():
        raise FileNotFoundError(
            f"{folder} needs an __init__.py that imports the modules with your optimizers."
        )
    if loaded := sys.modules.get(name):
        if Path(getattr(loaded, "__file__", None) or "").resolve() != start.resolve():
            raise ImportError(
                f"Rename {folder}: a module {name!r} is already imported, {loaded!r}."
            )
        return loaded
    spec = importlib.util.spec_from_file_location(name, start)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    search_path = list(sys.path)
    try:
        with names.table.undone(only_on_error=True):
            spec.loader.exec_module(module)
    except BaseException:
        for imported in [key for key in sys.modules if key.partition(".")[0] == name]:
            del sys.modules[imported]
        raise
    finally:
        sys.path[:] = search_path
    return module


def load_entry_points() -> None:
    """Imports each plug-in's module. One that names an object has it registered under the entry point's name."""
    for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            with names.table.undone(only_on_error=True):
                is_importing_us = point.module in sys.modules
                module = importlib.import_module(point.module)
                # A plug-in that is importing us has defined nothing yet; its decorators will register it.
                if point.attr and (hasattr(module, point.attr) or not is_importing_us):
                    names.register_optimizer(point.name)(point.load())
        except Exception as error:
            warnings.warn(
                f"The optimizer plug-in {point.name!r} ({point.value}) failed: {error!r}",
                stacklevel=2,
            )
