"""Configs in JSON and YAML files, and the limits on any config."""

import collections
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from tfa_optreg.checks import is_list_like
from tfa_optreg.protocols import Config, Value
from tfa_optreg.registry.configs import at, shortened

_SUFFIXES = (".json", ".yaml", ".yml")

# Whatever a config refers to twice, as by a YAML alias, counts twice.
_MOST_CHARACTERS = 1_000_000
_MOST_VALUES = 50_000
_MOST_LEVELS = 32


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
    with path.open("rb") as file:
        content = file.read(_MOST_CHARACTERS + 1)
    if len(content) > _MOST_CHARACTERS:
        raise ValueError(f"{path} is larger than a config may be, {_MOST_CHARACTERS:,} bytes.")
    parse = _parse_json if path.suffix.lower() == ".json" else _parse_yaml
    try:
        config = parse(content)
    except RecursionError:
        raise ValueError(f"{path} cannot be read: {_too_deep()}") from None
    except UnicodeError:
        raise ValueError(f"{path} cannot be read as text. Save it as UTF-8.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {shortened(str(error))}") from None
    if not isinstance(config, dict):
        held = shortened(repr(config), 200)
        raise ValueError(f"{path} must hold a config, with the key 'name'. It holds: {held}")
    return config


def _parse_json(content: bytes) -> Value:
    def as_dict(pairs: list[tuple[str, Value]]) -> Config:
        _refuse_repeats(key for key, _ in pairs)
        return dict(pairs)

    return json.loads(content, object_pairs_hook=as_dict)


def _parse_yaml(content: bytes) -> Value:
    from ruamel import yaml  # Here, so that nothing else needs it or waits for it.

    def contents(node: yaml.Node) -> Value:
        if isinstance(node, yaml.MappingNode):
            if not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
                line = node.start_mark.line + 1
                raise ValueError(
                    f"A key in the dict at line {line} is a list or a dict. To give several "
                    "selectors one value, write pairs: `- [[a, b], value]`."
                )
            # The library would let a repeated key pass beside a merge key, `<<`.
            _refuse_repeats(key.value for key, _ in node.value)
            return {key.value: part for key, part in node.value}
        return node.value

    loader = yaml.YAML(typ="safe", pure=True)
    try:
        root = loader.compose(content)
        if root is None:
            return None
        check_limits(root, contents)  # Before any alias is expanded.
        return loader.constructor.construct_document(root)
    except yaml.reader.ReaderError as error:
        raise UnicodeError from error
    except (yaml.YAMLError, KeyError) as error:  # A KeyError is for a bad `!!bool`.
        raise ValueError(error) from None


def _refuse_repeats(keys: Iterable[str]) -> None:
    for key, count in collections.Counter(keys).items():
        if count > 1:
            raise ValueError(f"The key {key!r} is given twice.")


def check_limits(config: Value, contents: Callable[[Value], Value] = lambda value: value) -> None:
    """Raises as soon as the config is seen to be too large, too deep or inside itself.

    `contents` gives the dict, list or scalar that a part of the config stands for.
    """
    values = characters = 0

    def visit(part: Value, level: int) -> None:
        nonlocal values, characters
        held = contents(part)
        values += 1
        characters += len(held) if isinstance(held, str | bytes) else 0
        if level > _MOST_LEVELS:
            raise _too_deep()
        if values > _MOST_VALUES or characters > _MOST_CHARACTERS:
            raise ValueError(
                f"A config may hold {_MOST_VALUES:,} values and {_MOST_CHARACTERS:,} characters. "
                "An alias counts as all that it stands for."
            )
        for key, inner in _entries(held):
            characters += len(key) if isinstance(key, str) else 0
            with at(key):
                visit(inner, level + 1)

    visit(config, level=0)


def _entries(held: Mapping[Value, Value] | Sequence[Value]) -> Iterator[tuple[str | int, Value]]:
    if isinstance(held, Mapping):
        yield from ((str(key), part) for key, part in held.items())
    elif is_list_like(held):
        yield from enumerate(held)


def _too_deep() -> ValueError:
    return ValueError(f"A config may be {_MOST_LEVELS} levels deep, and cannot contain itself.")
