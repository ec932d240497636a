"""Writes the files that are derived from the code: the type stubs and docs/optimizers.md.

python tools/generate.py
"""

import inspect
import math
import subprocess
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Literal, Union, get_args, get_origin

import numpy as np

import tfa_optreg as tfa
from tfa_optreg import hosts
from tfa_optreg.hosts.facade import Ours, blueprint_of
from tfa_optreg.parts import anatomy
from tfa_optreg.parts.selectors import VariablePath
from tfa_optreg.registry import names
from tfa_optreg.registry.classes import descriptions_of, prose_of
from tfa_optreg.registry.schedules import SCHEDULES
from tfa_optreg.rules import AROUND_OTHERS, BUILT_IN, fields
from tfa_optreg.rules.cyclical import Cyclical
from tfa_optreg.rules.traits import traits_of
from tfa_optreg.step.options import Options
from tfa_optreg.step.param import param_for, rule_for
from tfa_optreg.step.settings import Settings

ROOT = Path(__file__).parents[1]
NOTICE = "Written by tools/generate.py."

# The type stubs

BASE_MODULES = {
    "keras3": "keras.optimizers",
    "keras2": "tf_keras.optimizers",
    "legacy": "tf_keras.optimizers.legacy",
    "v1": "tensorflow.compat.v1.train",
}
METHODS = {
    "AveragedOptimizerWrapper": ["average_op", "assign_average_vars"],
    "MovingAverage": ["shadow_copy", "swap_weights"],
    "SAM": ["perturbed", "stateless_perturb"],
}
ANY_OTHER_NAME = "def __getattr__(name: str) -> Any: ..."


def annotation(name, default, maths):
    if name in fields.varying(maths) + fields.varying(Options):
        return "_Varying | None" if default is None else "_Varying"
    if name in fields.by_selector(maths) + fields.by_selector(Options):
        return "Mapping[Any, Any] | Sequence[Any] | None"
    if name.endswith("_dtype") or name == "optimizer" or default is inspect.Parameter.empty:
        return "Any"
    declared = (fields.annotations(Options) | fields.annotations(maths)).get(name, type(default))
    if get_origin(declared) is Literal:
        return "str"  # So that a word may come from a variable.
    texts = alternatives(declared)
    if "Any" in texts or texts == ["None"]:
        return "Any"
    needs_none = default is None and "None" not in texts
    return " | ".join([*texts, "None"] if needs_none else texts)


def alternatives(declared):
    """The types that an annotation allows, as text and without its checks."""
    origin, members = get_origin(declared), get_args(declared)
    if origin is Annotated:
        return alternatives(members[0])
    if origin in (Union, UnionType):
        return [text for member in members for text in alternatives(member)]
    if origin is Literal:
        return [f"Literal{list(members)}"]
    if declared is NoneType:
        return ["None"]
    return [declared.__name__ if declared in (bool, int, float, str) else "Any"]


def parameters(cls, maths, typed_together):
    """A constructor's parameters as text. Those in `typed_together` become `**options`."""
    texts = []
    for name, parameter in inspect.signature(cls).parameters.items():
        if name in typed_together:
            continue
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in texts:
            texts.append("*")
        default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
        texts.append(f"{name}: {annotation(name, parameter.default, maths)}{default}")
    if typed_together:
        texts.append("**options: Unpack[_Options]")
    return ", ".join(texts)


def class_stub(cls, maths, options):
    if maths in SCHEDULES:
        base = "_Schedule"
    elif cls.__name__ in ("SWA", "MovingAverage"):
        base = "AveragedOptimizerWrapper"
    else:
        base = "_Base"
    # Where options are positional, as in Keras, each is written out.
    has_keyword_options = maths in BUILT_IN and not traits_of(maths).has_keras_signature
    texts = parameters(cls, maths, options if has_keyword_options else ())
    lines = [f"class {cls.__name__}({base}):", f"    def __init__(self, {texts}) -> None: ..."]
    for method in filter(vars(cls).__contains__, METHODS.get(cls.__name__, ())):
        _, *arguments = inspect.signature(getattr(cls, method)).parameters
        texts = ", ".join(["self", *(f"{argument}: Any" for argument in arguments)])
        lines.append(f"    def {method}({texts}) -> Any: ...")
    return lines


def maths_of(member):
    """The rule or the rate that a class was made from, or None for any other member."""
    if isinstance(member, type) and issubclass(member, Ours):
        return blueprint_of(member).rule
    return next((maths for maths in SCHEDULES if maths.__name__ == member.__name__), None)


def host_stub(host):
    module = getattr(tfa.optimizers, host)
    defaults = inspect.signature(module.Signum).parameters
    declared_by_some_rules = ("weight_decay", "exclude_from_weight_decay")
    options = [name for name in hosts.load(host).options if name not in declared_by_some_rules]
    imports = [
        "from collections.abc import Callable, Iterable, Mapping, Sequence",
        "from typing import Any, Literal, TypeAlias, TypedDict",
        "from typing_extensions import Unpack",
        f"from {BASE_MODULES[host]} import Optimizer as _Base",
    ]
    if host != "v1":
        schedules = BASE_MODULES[host].removesuffix(".legacy") + ".schedules"
        imports.append(f"from {schedules} import LearningRateSchedule as _Schedule")
    body = ["_Varying: TypeAlias = float | Callable[..., Any] | Any"]
    body.append("class _Options(TypedDict, total=False):")
    body += [f"    {name}: {annotation(name, defaults[name].default, Options)}" for name in options]
    for name in module.__all__:
        member = getattr(module, name)
        if maths_of(member) is not None:
            body += class_stub(member, maths_of(member), options)
        elif member.__module__.startswith("tfa_optreg"):
            imports.append(f"from {member.__module__} import {name} as {name}")
        else:
            body.append(f"{name}: Any")
    return "\n".join([f"# {NOTICE}", *imports, *body, ANY_OTHER_NAME])


def package_stub():
    lines = [
        f"# {NOTICE}",
        "from typing import Any",
        "from tfa_optreg.training.averages import averaged_weights as averaged_weights",
    ]
    for name in (*hosts.NAMES, "utils"):
        lines.append(f"from tfa_optreg.optimizers import {name} as {name}")
    for name in tfa.optimizers.keras3.__all__:
        lines.append(f"from tfa_optreg.optimizers.keras3 import {name} as {name}")
    return "\n".join([*lines, ANY_OTHER_NAME])


def formatted(stub):
    for command in (["check", "--fix-only", "--select", "I,F401", "--quiet"], ["format"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--stdin-filename", "tfa_optreg/stub.pyi"]
        run = subprocess.run(ruff, input=stub, capture_output=True, text=True, check=True, cwd=ROOT)
        stub = run.stdout
    return stub


# The manual's page

NOTATION = (
    "`w` is a weight, `g` its gradient and `t` the step, counted from 1. `|x|` is a whole "
    "variable's norm, except in elementwise formulas, where it is the absolute value. `m^` and "
    "`v^` are corrected for bias. Every class also takes `name`. Rates, decays and momentum "
    "coefficients may be schedules, callables or variables."
)
CAUTIOUS = (
    "`cautious=True` drops the parts of a step that go against the present gradient, and scales "
    "up the rest ([Liang et al., 2024](https://arxiv.org/abs/2411.16085))."
)


def bullets(descriptions):
    return "\n".join(f"- `{name}`: {text}" for name, text in descriptions.items())


def section(maths, explained_above=("cautious",)):
    cls = getattr(tfa.optimizers.legacy, maths.__name__)
    shown = [
        parameter
        for name, parameter in inspect.signature(cls).parameters.items()
        if name in fields.annotations(maths) or name.startswith(("optimizer", "default"))
    ]
    described = descriptions_of(maths)
    particular = [name for name in inspect.signature(cls).parameters if name in described]
    return [
        f"### {maths.__name__}",
        f"`{maths.__name__}{inspect.Signature(shown)}`",
        prose_of(maths),
        bullets({name: described[name] for name in particular if name not in explained_above}),
    ]


def other_names(entry):
    aliases = ", ".join(f"`{alias}`" for alias in entry.aliases)
    return f" Also named {aliases}." if aliases else ""


def rule_sections():
    parts = []
    for entry in names.entries():
        if entry.is_rule:
            rule = entry.registered
            lazy = f"defaults to {rule.lazy_by_default}" if rule.supports_lazy else "is refused"
            parts += [*section(rule), f"`lazy_update` {lazy}.{other_names(entry)}"]
    return parts


def transform_sections():
    parts = []
    for name in sorted(set(tfa.transforms.__all__) - {"Context", "Transform"}):
        cls = getattr(tfa.transforms, name)
        declared = inspect.signature(cls).parameters.values()
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in declared])
        described = descriptions_of(cls)
        parts += [f"### {name}", f"`{name}{signature}`", prose_of(cls)]
        parts.append(bullets({each: described[each] for each in signature.parameters}))
    return parts


def bytes_for_each_weight(rule, state_dtype, weight):
    settings = Settings(rule(), Options(state_dtype=state_dtype))
    path = VariablePath("dense/kernel")
    path.anatomy = anatomy.from_path(path, weight.shape)
    arrays = param_for(weight, path, settings).rule_arrays.values()
    total = sum(math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in arrays)
    return f"{round(total / weight.size, 2):g}"


def slots_with_more_bits(rule, weight):
    found = []
    for slot in rule_for(rule(), "dense/kernel", weight.shape).slots():
        least = "float32" if slot.initial == "weight" or slot.shape else slot.precision
        if slot.shape_for(weight.shape) == weight.shape and least != "int8":
            found.append(f"`{slot.name}` ({least})")
    return ", ".join(found)


def state_sizes():
    weight = np.zeros((1024, 1024), "float32")
    lines = ["| Rule | float32 | bfloat16 | int8 | Slots that keep more bits |"]
    lines.append("|---|---|---|---|---|")
    for rule in BUILT_IN:
        sizes = [bytes_for_each_weight(rule, form, weight) for form in (None, "bfloat16", "int8")]
        cells = [rule.__name__, *sizes, slots_with_more_bits(rule, weight)]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def array_functions():
    lines = ["| `tfa.ops` | |", "|---|---|"]
    for name, function in sorted(vars(tfa.ops).items()):
        is_ours = inspect.isfunction(function) and function.__module__.startswith("tfa_optreg")
        if is_ours and not name.startswith("_"):
            declared = inspect.signature(function).parameters.values()
            signature = inspect.Signature([p.replace(annotation=p.empty) for p in declared])
            lines.append(f"| `{name}{signature}` | {' '.join(function.__doc__.split())} |")
    return "\n".join(lines)


def manual():
    of_cyclical = descriptions_of(Cyclical)
    presets = [entry for entry in names.entries() if not entry.is_rule]
    parts = [
        f"<!-- {NOTICE} -->",
        "# Optimizers",
        NOTATION,
        CAUTIOUS,
        "## Options",
        prose_of(Options),
        bullets(descriptions_of(Options)),
        "## Bytes of state for each weight",
        "For a matrix of 1024 by 1024, with the default arguments and each "
        "[`state_dtype`](memory.md#smaller-state).",
        state_sizes(),
        "## Rules",
        *rule_sections(),
        "## Wrappers",
        "These exist on keras3, keras2 and legacy. See [wrappers](wrappers.md).",
        *(part for rule in AROUND_OTHERS for part in section(rule)),
        "## Transforms",
        "These are in `tfa.transforms`. See [transforms](parts.md#transforms).",
        *transform_sections(),
        "## Schedules",
        "These are also in `tfa.schedules`. The four cyclical ones share this:",
        prose_of(Cyclical),
        bullets(of_cyclical),
        *(part for maths in SCHEDULES for part in section(maths, explained_above=of_cyclical)),
        "## Other names",
        bullets({entry.name: entry.description + other_names(entry) for entry in presets}),
        "## Array functions",
        array_functions(),
    ]
    return "\n\n".join(part for part in parts if part) + "\n"


def files():
    stubs = {host: host_stub(host) for host in hosts.NAMES} | {"__init__": package_stub()}
    texts = {f"tfa_optreg/optimizers/{name}.pyi": formatted(text) for name, text in stubs.items()}
    return texts | {"docs/optimizers.md": manual()}


if __name__ == "__main__":
    for path, text in files().items():
        (ROOT / path).write_text(text, encoding="utf-8")
