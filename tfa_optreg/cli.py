"""Lists and describes the registered optimizers, and says what a config file means.

python -m tfa_optreg list [PATTERN] [--usr_dir DIR]
python -m tfa_optreg show NAME [--usr_dir DIR]
python -m tfa_optreg show FILE.json|FILE.yaml [--usr_dir DIR]
"""

import contextlib
import os
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping

from absl import app, flags

from tfa_optreg import hosts
from tfa_optreg.protocols import Value
from tfa_optreg.registry import calling, classes, config_files, import_usr_dir, names
from tfa_optreg.registry.configs import BY_SELECTOR
from tfa_optreg.registry.create import create_optimizer, tf_keras_host
from tfa_optreg.registry.names import Entry, stock_class
from tfa_optreg.rules import fields
from tfa_optreg.step.options import Options
from tfa_optreg.text import aligned

_USAGE = "Usage: python -m tfa_optreg (list [PATTERN] | show NAME | show FILE) [--usr_dir DIR]"


# Names


def table(pattern: str) -> str:
    """One line for each optimizer that matches a glob."""
    entries = names.entries(pattern)
    if not entries:
        raise ValueError(
            f"No optimizer matches {pattern!r}. A * stands for any letters, as in '*adam*'."
        )
    rows = [("NAME", "ALIASES", "HOSTS", "SUMMARY")]
    for entry in entries:
        name, *aliases = names.names_of(entry)
        summary = entry.description.partition("\n")[0]
        rows.append((name, ", ".join(aliases), _hosts_text(entry), summary))
    lines = aligned(rows, ends_in_numbers=False)
    return "\n".join(line.rstrip() for line in lines)


def page(name: str) -> str:
    """An optimizer's equations, paper and arguments."""
    entry = names.find(name)
    working = _working_hosts(entry)
    lines = [entry.name, "", entry.description, "", f"Hosts: {_hosts_text(entry)}"]
    shadowing = ", ".join(host for host in working if stock_class(entry.name, host))
    if entry.is_rule and shadowing:
        ours = names.PREFIX + entry.name
        lines.append(f"In {shadowing} this name is the host's own class; ours is {ours}")
        if "keras3" in working and names.is_broken(entry, "keras3"):
            lines.append("Keras 3's has faults, so create_optimizer and configs give ours there.")
    if working:
        lines += ["", f"Arguments ({working[0]}):", *_argument_lines(entry, working[0])]
    return "\n".join(lines)


def _argument_lines(entry: Entry, host: str) -> list[str]:
    constructor = entry.own_constructor(host) or entry.constructor(host)
    assert constructor is not None
    descriptions = classes.descriptions_of(entry.registered) if entry.is_rule else {}
    lines = []
    for parameter in calling.parameters_of(constructor):
        default = entry.defaults.get(parameter.name, parameter.default)
        shown_default = "" if default is parameter.empty else f" = {default!r}"
        lines.append(f"  {parameter.name}{shown_default}")
        description = descriptions.get(parameter.name, "")
        lines += textwrap.wrap(description, 100, initial_indent=" " * 6, subsequent_indent=" " * 6)
    return lines


def _working_hosts(entry: Entry) -> list[str]:
    return [host for host in hosts.NAMES if entry.supports(host)]


def _hosts_text(entry: Entry) -> str:
    return "(factory)" if entry.kind == "factory" else ", ".join(_working_hosts(entry))


# Config files

_INDENT = "  "
_OPTIONS_AS_USUAL = fields.values(Options())


def meaning(path: str) -> str:
    """The classes that a config file gives, each with its arguments."""
    optimizer = create_optimizer(path)
    keras = hosts.keras(tf_keras_host())
    config = keras.library.utils.serialize_keras_object(optimizer)
    return "\n".join(_outline("", config, are_pairs=False))


def _outline(label: str, value: Value, are_pairs: bool) -> Iterator[str]:
    """Indented lines, without what is unset and the options that have their defaults."""
    if isinstance(value, Mapping) and "class_name" in value:
        yield f"{label}{value['class_name']} ({_owner(value)})"
        parts = [pair for pair in value["config"].items() if _is_worth_showing(*pair)]
    elif isinstance(value, Mapping):
        yield label.rstrip()
        parts = [(name, part) for name, part in value.items() if part != []]
    elif are_pairs or _is_list_of_groups(value):
        yield label.rstrip()
        parts = value if are_pairs else list(enumerate(value))
    else:
        yield label + (f"{value:.7g}" if isinstance(value, float) else str(value))
        parts = []
    for name, part in parts:
        for line in _outline(f"{name}: ", part, are_pairs=name in BY_SELECTOR):
            yield _INDENT + line


def _is_list_of_groups(value: Value) -> bool:
    is_list = isinstance(value, list) and bool(value)
    return is_list and all(isinstance(part, Mapping) and "optimizer" in part for part in value)


def _is_worth_showing(name: str, value: Value) -> bool:
    if name in ("name", "is_legacy_optimizer") or value is None or value == []:
        return False
    return name not in _OPTIONS_AS_USUAL or value != _OPTIONS_AS_USUAL[name]


def _owner(config: Mapping[str, Value]) -> str:
    package = str(config.get("module") or config.get("registered_name")).partition(".")[0]
    return "Keras's own" if package in ("keras", "tf_keras") else f"from {package}"


# The command


def run() -> None:
    usr_dirs = flags.DEFINE_multi_string(
        "usr_dir", [], "A package folder that registers optimizers.", module_name=sys.argv[0]
    )

    def main(argv: list[str]) -> None:
        try:
            with _without_startup_noise():
                text = _answer(argv[1:], usr_dirs.value)
        except (ValueError, OSError) as error:
            sys.exit(str(error))
        except Exception as error:  # A user's folder can raise anything.
            sys.exit(f"{type(error).__name__}: {error}")
        print(text)

    app.run(main)


def _answer(arguments: list[str], folders: list[str]) -> str:
    command = arguments[0].lower() if arguments else ""
    operands = arguments[1:]
    is_list = command == "list" and len(operands) <= 1
    is_show = command == "show" and len(operands) == 1
    if not is_list and not is_show:
        raise ValueError(_USAGE)
    for folder in folders:
        import_usr_dir(folder)
    if is_show:
        (operand,) = operands
        return meaning(operand) if config_files.is_path(operand) else page(operand)
    return table(operands[0] if operands else "*")


@contextlib.contextmanager
def _without_startup_noise() -> Iterator[None]:
    """TensorFlow's C++ code logs as it loads, past `sys.stderr`."""
    saved = os.dup(2)
    with tempfile.TemporaryFile() as sink:
        os.dup2(sink.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr.flush()
            os.dup2(saved, 2)
            os.close(saved)
