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
from collections.abc import Iterator

from absl import app, flags

from tfa_optreg import hosts
from tfa_optreg.registry import by_name, calling, docstrings, import_usr_dir, names
from tfa_optreg.registry.configs import files, outline
from tfa_optreg.registry.create import create_optimizer, tf_keras_host
from tfa_optreg.registry.entries import Entry, FactoryEntry, stock_class
from tfa_optreg.tables import aligned

_USAGE = "Usage: python -m tfa_optreg (list [PATTERN] | show NAME | show FILE) [--usr_dir DIR]"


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
        summary = entry.description().partition("\n")[0]
        rows.append((name, ", ".join(aliases), _hosts_text(entry), summary))
    lines = aligned(rows, ends_in_numbers=False)
    return "\n".join(line.rstrip() for line in lines)


def page(name: str) -> str:
    """An optimizer's equations, paper and arguments."""
    entry = names.find(name).entry
    working = _working_hosts(entry)
    lines = [entry.name, "", entry.description(), "", f"Hosts: {_hosts_text(entry)}"]
    shadowing = ", ".join(host for host in working if stock_class(entry.name, host))
    if entry.is_rule and shadowing:
        ours = names.PREFIX + entry.name
        lines.append(f"In {shadowing} this name is the host's own class; ours is {ours}")
        if "keras3" in working and by_name.is_broken(entry, "keras3"):
            lines.append("Keras 3's has faults, so create_optimizer and configs give ours there.")
    if working:
        lines += ["", f"Arguments ({working[0]}):", *_argument_lines(entry, working[0])]
    return "\n".join(lines)


def meaning(path: str) -> str:
    """The classes that a config file gives, each with its arguments."""
    optimizer = create_optimizer(path)
    keras = hosts.keras(tf_keras_host())
    return "\n".join(outline.lines(keras.library.utils.serialize_keras_object(optimizer)))


def _argument_lines(entry: Entry, host: str) -> list[str]:
    constructor = entry.own_constructor(host) or entry.constructor(host)
    assert constructor is not None
    descriptions = docstrings.arguments_of(entry.registered) if entry.is_rule else {}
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
    return "(factory)" if isinstance(entry, FactoryEntry) else ", ".join(_working_hosts(entry))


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
        return meaning(operand) if files.is_path(operand) else page(operand)
    return table(operands[0] if operands else "*")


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
