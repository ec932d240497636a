"""Optimizers from users' folders and from installed packages."""

import importlib.metadata
import importlib.util
import os
import sys
import warnings
from pathlib import Path
from types import ModuleType

from tfa_optreg.registry import names
from tfa_optreg.registry.register import register_optimizer

ENTRY_POINT_GROUP = "tfa_optreg.optimizers"


def import_usr_dir(path: str | os.PathLike[str]) -> ModuleType:
    """Imports a folder as a package, so that its registrations take effect, and returns it.

    Args:
        path: The folder. Its `__init__.py` must import the modules with your optimizers.
    """
    folder = _folder_at(os.fspath(path))
    init_file = folder / "__init__.py"
    if not init_file.is_file():
        raise FileNotFoundError(
            f"{folder} needs an __init__.py that imports the modules with your optimizers."
        )
    name = folder.name.replace(".", "_")
    loaded = sys.modules.get(name)
    if loaded is None:
        return _import_package(name, init_file)
    loaded_from = Path(getattr(loaded, "__file__", None) or "")
    if loaded_from.resolve() != init_file.resolve():
        raise ImportError(f"Rename {folder}: a module {name!r} is already imported, {loaded!r}.")
    return loaded


def _folder_at(typed: str) -> Path:
    # Spaces around the path are taken to be stray, unless a folder really has them.
    folder = Path(typed if os.path.isdir(typed) else typed.strip()).expanduser().resolve()
    if not typed.strip() or not folder.is_dir():
        raise FileNotFoundError(f"There is no folder {typed!r}.")
    return folder


def _import_package(name: str, init_file: Path) -> ModuleType:
    """If the import fails, it leaves neither modules nor registrations behind."""
    spec = importlib.util.spec_from_file_location(name, init_file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    search_path = list(sys.path)
    try:
        with names.table.undone_on_error():
            spec.loader.exec_module(module)
    except BaseException:
        for imported in [key for key in sys.modules if key.partition(".")[0] == name]:
            del sys.modules[imported]
        raise
    finally:
        sys.path[:] = search_path
    return module


def load_entry_points() -> None:
    """Imports each installed plug-in. A broken one only warns."""
    for point in importlib.metadata.entry_points(group=ENTRY_POINT_GROUP):
        try:
            with names.table.undone_on_error():
                _load(point)
        except Exception as error:
            message = f"The optimizer plug-in {point.name!r} ({point.value}) failed: {error!r}"
            warnings.warn(message, stacklevel=2)


def _load(point: importlib.metadata.EntryPoint) -> None:
    """An entry point that names an object has it registered under the entry point's own name."""
    is_importing_us = point.module in sys.modules
    module = importlib.import_module(point.module)
    if not point.attr:
        return
    if is_importing_us and not hasattr(module, point.attr):
        return  # It has defined nothing yet. Its decorators will register it.
    register_optimizer(point.name)(point.load())
