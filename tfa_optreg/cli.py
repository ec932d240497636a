"""Lists and describes the registered optimizers.

python -m tfa_optreg list [PATTERN] [--usr_dir DIR]
python -m tfa_optreg show NAME [--usr_dir DIR]
"""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from absl import app, flags

from tfa_optreg import hosts
from tfa_optreg.registry import create, import_usr_dir, names
from tfa_optreg.registry.entries import Entry, FactoryEntry, RuleEntry, stock_class


def _working_hosts(entry: Entry) -> list[str]:
    return [host for host in hosts.NAMES if entry.supports(host)]


def _hosts_text(entry: Entry) -> str:
    return "(factory)" if isinstance(entry, FactoryEntry) else ", ".join(_working_hosts(entry))


def table(pattern: str) -> str:
    """One line for each optimizer that matches a glob."""
    rows = [("NAME", "ALIASES", "HOSTS", "SUMMARY")]
    for entry in names.entries(pattern):
        name, *aliases = names.names_of(entry)
        rows.append(
            (name, ", ".join(aliases), _hosts_text(entry), entry.description().partition("\n")[0])
        )
    if len(rows) == 1:
        raise ValueError(
            f"No optimizer matches {pattern!r}. A * stands for any letters, as in '*adam*'."
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def page(name: str) -> str:
    """An optimizer's equations, paper and arguments."""
    entry, _ = names.find(name)
    working = _working_hosts(entry)
    lines = [entry.name, "", entry.description(), "", f"Hosts: {_hosts_text(entry)}"]
    if isinstance(entry, RuleEntry) and (
        shadowed := [host for host in working if stock_class(entry.name, host)]
    ):
        lines.append(
            f"In {', '.join(shadowed)} this name is the host's own class; ours is {names.PREFIX}{entry.name}"
        )
    for host in working[:1]:
        lines += ["", f"Arguments ({host}):"]
        for parameter in create.parameters_of(entry.own_target(host) or entry.target(host)):
            default = entry.defaults.get(parameter.name, parameter.default)
            lines.append(
                f"  {parameter.name}" + ("" if default is parameter.empty else f" = {default!r}")
            )
    return "\n".join(lines)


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
    if (command, len(arguments)) not in (("list", 1), ("list", 2), ("show", 2)):
        raise ValueError("Usage: python -m tfa_optreg (list [PATTERN] | show NAME) [--usr_dir DIR]")
    for folder in folders:
        import_usr_dir(folder)
    return (
        page(arguments[1]) if command == "show" else table(arguments[1] if arguments[1:] else "*")
    )


def run() -> None:
    usr_dirs = flags.DEFINE_multi_string(
        "usr_dir", [], "A package folder that registers optimizers.", module_name=sys.argv[0]
    )

    def main(argv: list[Any]) -> None:
        try:
            with _without_startup_noise():
                text = _answer(argv[1:], usr_dirs.value)
        except Exception as error:  # A user's folder can raise anything.
            sys.exit(
                str(error)
                if isinstance(error, ValueError | OSError)
                else f"{type(error).__name__}: {error}"
            )
        print(text)

    app.run(main)
