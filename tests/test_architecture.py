"""What ARCHITECTURE.md says, where an import contract cannot check it."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import tfa_optreg as tfa
from tests.support import HOSTS, KERAS_HOSTS, ROOT, space
from tfa_optreg import cli

PACKAGE = Path(tfa.__file__).parent
PAGE = (ROOT / "ARCHITECTURE.md").read_text(encoding="utf-8")

pytestmark = pytest.mark.once


def test_the_page_names_only_files_that_exist():
    for path in re.findall(r"`(\w+/[\w/.]*|\w+\.py)`", PAGE):
        assert (PACKAGE / path).exists() or (ROOT / path).exists(), path


def test_the_version_stands_in_one_place():
    assert re.fullmatch(r"\d+\.\d+\.\d+", tfa.__version__)
    files = [*PACKAGE.rglob("*.py"), *(ROOT / name for name in ("setup.py", "setup.cfg"))]
    holders = [file for file in files if tfa.__version__ in file.read_text(encoding="utf-8")]
    assert holders == [PACKAGE / "__init__.py"]


def what_users_call():
    """Each public function and class, and the methods that this package gives those classes."""
    modules = [tfa, tfa.ops, tfa.optimizers.utils, tfa.callbacks, *map(space, HOSTS)]
    found = [tfa.optimizers.averaged_weights, tfa.training.rate_finder.RangeTest.plot]
    for module in modules:
        found += [getattr(module, name) for name in dir(module) if not name.startswith("_")]
    for cls in [each for each in found if isinstance(each, type)]:
        is_callback = cls.__module__ == "tfa_optreg.callbacks"  # Only Keras calls their methods.
        names = [] if is_callback else [name for name in dir(cls) if not name.startswith("_")]
        found += [getattr(cls, name) for name in names]
    routines = [each for each in found if inspect.isroutine(each) or isinstance(each, type)]
    is_ours = re.compile(r"tfa_optreg\.(?!protocols)").match
    return [each for each in routines if is_ours(getattr(each, "__module__", None) or "")]


def test_all_that_users_call_documents_its_arguments():
    public = what_users_call()
    assert space(KERAS_HOSTS[0]).MovingAverage.shadow_copy in public
    lacking = {}
    for each in public:
        parameters = inspect.signature(each).parameters.values()
        names = [p.name for p in parameters if p.name != "self" and "VAR" not in p.kind.name]
        doc = each.__doc__ or ""
        missing = [name for name in names if not re.search(rf"^ +{name}: |`{name}\b", doc, re.M)]
        if missing or not doc:
            lacking[each.__qualname__] = missing
    assert lacking == {}


def test_help_and_show_keep_all_of_a_user_s_docstring_and_invent_nothing():
    @tfa.register_optimizer
    @dataclasses.dataclass(frozen=True)
    class Documented(tfa.Rule):
        """Mine.

        Args:
            momentum (float): My text,
                and: more.
            blend: My blend.

        Example:
            Documented(0.1)
        """

        momentum: tfa.Fraction = 0.9
        blend: float = 0.1
        epsilon: float = 0.5

        def update(self, weight, gradient, state, step):
            return weight, {}

    shown = space(HOSTS[0]).Documented.__doc__
    for text in (shown, cli.page("documented")):
        assert all(part in text for part in ("My text, and: more.", "My blend.", "Documented(0.1)"))
    assert "    clipnorm: " in shown and "    epsilon: " not in shown
