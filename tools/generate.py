"""Writes the files that are derived from the code: the type stubs and docs/optimizers.md.

python tools/generate.py
"""

import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np

import tfa_optreg as tfa
from tfa_optreg import hosts
from tfa_optreg.core.settings import Settings
from tfa_optreg.core.state import Layout
from tfa_optreg.registry import names
from tfa_optreg.registry.entries import RuleEntry
from tfa_optreg.registry.schedules import SCHEDULES
from tfa_optreg.rules import AROUND_OTHERS, BUILT_IN
from tfa_optreg.rules.arguments import kinds, varying
from tfa_optreg.step.options import Options

ROOT = Path(__file__).parents[1]
NOTICE = "Written by tools/generate.py."

BASES = {
    "keras3": "from keras.optimizers import Optimizer as _Base\n"
    "from keras.optimizers.schedules import LearningRateSchedule as _Schedule",
    "keras2": "from tf_keras.optimizers import Optimizer as _Base\n"
    "from tf_keras.optimizers.schedules import LearningRateSchedule as _Schedule",
    "legacy": "from tf_keras.optimizers.legacy import Optimizer as _Base\n"
    "from tf_keras.optimizers.schedules import LearningRateSchedule as _Schedule",
    "v1": "from tensorflow.compat.v1.train import Optimizer as _Base",
}
METHODS = {
    "AveragedOptimizerWrapper": ["average_op", "assign_average_vars"],
    "MovingAverage": ["shadow_copy", "swap_weights"],
}


def annotation(name, default, maths):
    if name in varying(maths) + varying(Options):
        return "_Varying" + " | None" * (default is None)
    if name.startswith("exclude_") and default is None:
        return "Any"  # Patterns, layers, models or variables.
    if name in ("lr_multipliers", "input_axes"):
        return "Mapping[Any, Any] | None"
    if name.endswith("_dtype"):
        return "Any"
    kind = {**kinds(Options), **kinds(maths)}.get(name)
    if default is None:
        return (
            "Any"
            if kind is None
            else "int | None"
            if "whole=True" in repr(kind)
            else "float | None"
        )
    if type(default) is int and "whole=False" in repr(kind):
        return "float"
    return type(default).__name__ if type(default) in (bool, int, float, str) else "Any"


def parameters(signature, maths, skip=()):
    texts = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        if parameter.name not in skip:
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            texts.append(
                f"{parameter.name}: {annotation(parameter.name, parameter.default, maths)}{default}"
            )
    return texts


def stub(host):
    space = getattr(tfa.optimizers, host)
    common = inspect.signature(space.Signum).parameters
    options = {
        name: annotation(name, common[name].default, Options) for name in hosts.load(host).options
    }
    del options["weight_decay"], options["exclude_from_weight_decay"]
    lines = [
        f"# {NOTICE}",
        "from collections.abc import Callable, Iterable, Mapping",
        "from typing import Any, TypeAlias, TypedDict",
    ]
    lines += [
        "from typing_extensions import Unpack",
        BASES[host],
        "_Varying: TypeAlias = float | Callable[..., Any] | Any",
    ]
    lines += [
        "class _Options(TypedDict, total=False):",
        *(f"    {name}: {text}" for name, text in options.items()),
    ]
    for name in space.__all__:
        cls = getattr(space, name)
        maths = getattr(cls, "_rule_class", None) or next(
            (s for s in SCHEDULES if s.__name__ == name), None
        )
        if maths is None:
            is_ours = cls.__module__.startswith("tfa_optreg")
            place, line = (
                (1, f"from {cls.__module__} import {name} as {name}")
                if is_ours
                else (len(lines), f"{name}: Any")
            )
            lines.insert(place, line)
            continue
        is_rule = maths not in (*AROUND_OTHERS, *SCHEDULES)
        # Where options are positional, as in Keras, each is written out.
        is_rule = is_rule and not maths._has_keras_signature
        texts = parameters(inspect.signature(cls), maths, options if is_rule else ())
        texts += ["**options: Unpack[_Options]"] * is_rule
        base = (
            "_Schedule"
            if maths in SCHEDULES
            else "AveragedOptimizerWrapper"
            if name in ("SWA", "MovingAverage")
            else "_Base"
        )
        texts = [
            text
            for text, after in zip(texts, [*texts[1:], "**"], strict=True)
            if text != "*" or "**" not in after
        ]
        lines += [
            f"class {name}({base}):",
            f"    def __init__(self, {', '.join(texts)}) -> None: ...",
        ]
        for method in METHODS.get(name, ()):
            arguments = [
                f"{p}: Any" for p in list(inspect.signature(getattr(cls, method)).parameters)[1:]
            ]
            lines.append(f"    def {method}({', '.join(['self', *arguments])}) -> Any: ...")
    return "\n".join([*lines, "def __getattr__(name: str) -> Any: ..."])


def package_stub():
    lines = [
        f"# {NOTICE}",
        "from typing import Any",
        "from tfa_optreg.training.averages import averaged_weights as averaged_weights",
    ]
    lines += [
        f"from tfa_optreg.optimizers import {name} as {name}" for name in (*hosts.NAMES, "utils")
    ]
    lines += [
        f"from tfa_optreg.optimizers.keras3 import {name} as {name}"
        for name in tfa.optimizers.keras3.__all__
    ]
    return "\n".join([*lines, "def __getattr__(name: str) -> Any: ..."])


def formatted(text):
    for command in (["check", "--fix-only", "--select", "I,F401", "--quiet"], ["format"]):
        arguments = [
            sys.executable,
            "-m",
            "ruff",
            *command,
            "--stdin-filename",
            "tfa_optreg/stub.pyi",
        ]
        text = subprocess.run(
            arguments, input=text, capture_output=True, text=True, check=True, cwd=ROOT
        ).stdout
    return text


def section(maths, remarks=()):
    cls = getattr(tfa.optimizers.legacy, maths.__name__)
    shown = [
        p
        for p in inspect.signature(cls).parameters.values()
        if p.name in kinds(maths) or p.name.startswith(("optimizer", "default"))
    ]
    signature = inspect.Signature(shown)
    return [
        f"### {maths.__name__}",
        f"`{maths.__name__}{signature}`",
        inspect.cleandoc(maths.__doc__),
        *remarks,
    ]


def state_sizes():
    lines = [
        "| Rule | float32 | bfloat16 | int8 | Slots that keep more bits |",
        "|---|---|---|---|---|",
    ]
    weight, path = np.zeros((1024, 1024), "float32"), "dense/kernel"
    for rule in BUILT_IN:
        layouts = [
            Layout.of(Settings(rule(), Options(state_dtype=form)), weight, path).own
            for form in (None, "bfloat16", "int8")
        ]
        sizes = [
            sum(np.prod(p.shape) * np.dtype(p.dtype).itemsize for p in own.values()) / weight.size
            for own in layouts
        ]
        slots = [
            s
            for s in Settings(rule(), Options()).rule_for(path, weight.shape).slots()
            if s.shape_for(weight.shape) == weight.shape
        ]
        kept = [
            f"`{s.name}` ({bits})"
            for s in slots
            if (bits := "float32" if s.initial == "weight" or s.shape else s.precision) != "int8"
        ]
        lines.append(
            f"| {rule.__name__} | {' | '.join(f'{round(size, 2):g}' for size in sizes)} | {', '.join(kept)} |"
        )
    return [
        "For a matrix of 1024 by 1024, with the default arguments and each [`state_dtype`](memory.md).",
        "\n".join(lines),
    ]


def array_functions():
    lines = ["| `tfa.ops` | |", "|---|---|"]
    for name, function in sorted(vars(tfa.ops).items()):
        if (
            inspect.isfunction(function)
            and function.__module__ == tfa.ops.__name__
            and name[0] != "_"
        ):
            shown = [
                p.replace(annotation=p.empty)
                for p in inspect.signature(function).parameters.values()
            ]
            lines.append(
                f"| `{name}{inspect.Signature(shown)}` | {' '.join((function.__doc__ or '').split())} |"
            )
    return "\n".join(lines)


def manual():
    parts = [f"<!-- {NOTICE} -->", "# Optimizers"]
    parts += [
        "`w` is a weight, `g` its gradient and `t` the step, counted from 1. `|x|` is a whole variable's norm, except "
        "in elementwise formulas, where it is the absolute value. `m^` and `v^` are corrected for bias. Every class "
        "also takes `name`. Rates, decays and momentum coefficients may be schedules, callables or variables.",
        "`cautious=True` drops the parts of a step that go against the present gradient, and scales up the rest "
        "([Liang et al., 2024](https://arxiv.org/abs/2411.16085)).",
    ]
    parts += [
        "## Options",
        inspect.cleandoc(Options.__doc__),
        "## Bytes of state for each weight",
        *state_sizes(),
        "## Rules",
    ]
    others = []
    for entry in names.entries():
        also = (
            f" Also named {', '.join(f'`{alias}`' for alias in entry.aliases)}."
            if entry.aliases
            else ""
        )
        if isinstance(entry, RuleEntry):
            rule = entry.source
            lazy = (
                "`lazy_update` is refused."
                if not rule.supports_lazy
                else f"`lazy_update` defaults to {rule.lazy_by_default}."
            )
            parts += section(rule, [lazy + also])
        else:
            others.append(f"- `{entry.name}`: {entry.description()}{also}")
    parts += [
        "## Wrappers",
        "These exist on keras3, keras2 and legacy. See [wrappers](wrappers.md).",
    ]
    parts += [part for rule in AROUND_OTHERS for part in section(rule)]
    parts += [
        "## Schedules",
        "These are also in `tfa.schedules`. The four cyclical ones share this:",
        inspect.cleandoc(SCHEDULES[0].__base__.__doc__),
    ]
    parts += [part for maths in SCHEDULES for part in section(maths)]
    return (
        "\n\n".join(
            [*parts, "## Other names", "\n".join(others), "## Array functions", array_functions()]
        )
        + "\n"
    )


def files():
    stubs = {host: stub(host) for host in hosts.NAMES} | {"__init__": package_stub()}
    return {
        f"tfa_optreg/optimizers/{name}.pyi": formatted(text) for name, text in stubs.items()
    } | {"docs/optimizers.md": manual()}


if __name__ == "__main__":
    for path, text in files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
