"""What docs/architecture.md says, where an import contract cannot check it."""

import ast
import collections
import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import HOSTS, KERAS_HOSTS, ROOT, space
from tfa_optreg import cli
from tfa_optreg.hosts import private

PACKAGE = Path(tfa.__file__).parent
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")

# Public names of NamedTuple, which begin with "_" to leave the others to fields.
OF_NAMED_TUPLE = {"_replace", "_fields"}
OF_ESTIMATOR = {"_OPTIMIZER_CLS_NAMES", "_OPTIMIZER_CLS_NAMES_V2"}
OF_PYTORCH = {"_foreach_add_", "_foreach_mul_", "_fused_adamw_", "_version"}
OF_KERAS_AND_TENSORFLOW = {name for names in private.NEEDED.values() for name in names}
OF_KERAS_AND_TENSORFLOW |= private.OPTIONAL.keys()


def folder_of(file):
    """The top folder, or for a file that is in none, the file itself."""
    return file.relative_to(PACKAGE).parts[0]


def is_private(name):
    return bool(re.match("_[a-zA-Z]", name))


def private_names(tree):
    """The private names that a file defines, and those that it uses."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = getattr(node.value, "id", "") in ("self", "cls")
            (defined if is_own and isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith("attr"):
            used.add(str(getattr(node.args[1], "value", "")))
    return set(filter(is_private, defined)), set(filter(is_private, used))


@pytest.fixture(scope="module")
def names_by_folder():
    defined, used = collections.defaultdict(set), collections.defaultdict(set)
    for file in PACKAGE.rglob("*.py"):
        in_file = private_names(ast.parse(file.read_text(encoding="utf-8")))
        defined[folder_of(file)] |= in_file[0]
        used[folder_of(file)] |= in_file[1]
    return {folder: (defined[folder], used[folder]) for folder in defined}


def test_no_private_name_crosses_a_folder(names_by_folder):
    allowed = {
        "hosts": OF_KERAS_AND_TENSORFLOW | OF_ESTIMATOR,
        "step": OF_PYTORCH,
        "optimizers": {"_namespace"},
    }
    for folder, (defined, used) in names_by_folder.items():
        assert used - defined - OF_NAMED_TUPLE - allowed.get(folder, set()) == set(), folder


def test_only_hosts_override_a_private_method_of_keras():
    for file in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))
        methods = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        assert folder_of(file) == "hosts" or not methods & OF_KERAS_AND_TENSORFLOW, file
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                assert not re.match(r"(tf_)?keras\.src|tensorflow\.(python|compiler)", node.module)


def test_the_page_names_only_files_that_exist():
    for path in re.findall(r"`(\w+/[\w/.]*|\w+\.py)`", PAGE):
        assert (PACKAGE / path).exists() or (ROOT / path).exists(), path


@pytest.mark.skipif(HOSTS[0] != "keras3", reason="The page follows Keras 3's call.")
def test_a_gradient_takes_the_path_on_the_page():
    stacks = []

    @dataclasses.dataclass(frozen=True)
    class Watching(tfa.Rule):
        def update(self, weight, gradient, state, step):
            stacks.append(inspect.stack(context=0)[::-1])
            return weight, {}

    optimizer = tfa.create_optimizer(Watching, jit_compile=False)
    optimizer.apply([support.tensor([1.0])], [support.variable("keras3", [1.0])])
    taken = [
        (Path(frame.filename).relative_to(PACKAGE).as_posix(), frame.function)
        for frame in stacks[0]
        if Path(frame.filename).is_relative_to(PACKAGE)
    ]
    # Once any model skips batches, a patch that only passes this call on comes before it.
    taken = taken[taken.index(("hosts/keras3.py", "apply")) :]
    section = PAGE.partition("## From a gradient")[2].partition("| Engine |")[0]
    rows = re.findall(r"^\| `([\w/.]+)` \| ([^|]+) \|", section, re.MULTILINE)
    told = [(file, name) for file, cell in rows for name in re.findall(r"(\w+)`", cell)]
    assert taken == told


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
