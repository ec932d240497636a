"""Configs in JSON and YAML files."""

import importlib
import json
import os
from pathlib import Path

from tfa_optreg.protocols import Config

_SUFFIXES = (".json", ".yaml", ".yml")


def is_path(identifier: object) -> bool:
    if isinstance(identifier, str):
        return identifier.strip().lower().endswith(_SUFFIXES)
    return isinstance(identifier, os.PathLike)


def read(given: str | os.PathLike[str]) -> Config:
    path = Path(os.fspath(given).strip()).expanduser()
    if path.suffix.lower() not in _SUFFIXES:
        raise ValueError(
            f"A config file must end in one of {', '.join(_SUFFIXES)}. Received: {path}"
        )
    content = path.read_bytes()
    is_json = path.suffix.lower() == ".json"
    parse = json.loads if is_json else importlib.import_module("yaml").safe_load
    try:
        config = parse(content)
    except Exception as error:  # PyYAML has a class of its own.
        raise ValueError(f"{path} cannot be read: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} must hold a config, with the key 'name'. It holds: {config!r}")
    return config
