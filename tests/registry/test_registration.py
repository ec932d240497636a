import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import tfa_optreg as tfa
from tests import support
from tests.support import (
    HOSTS,
    NEW_HOSTS,
    assert_same,
    fit,
    library,
    small_model,
    space,
    step,
    stock,
    values,
    variable,
)
from tfa_optreg.hosts.facade import blueprint_of

MAIN = HOSTS[0]

PLUGIN = """
from dataclasses import dataclass
import tfa_optreg as tfa

@tfa.register_optimizer
@dataclass(frozen=True)
class Plain(tfa.Rule):
    '''Goes downhill.'''
    learning_rate: tfa.Rate = 0.5

    def update(self, weight, gradient, state, step):
        return weight - self.learning_rate * gradient, {}
"""


def define_rule():
    @dataclass(frozen=True)
    class HeavyBall(tfa.Rule):
        learning_rate: float
        momentum: tfa.Fraction = 0.5

        def slots(self):
            return [tfa.Slot("m")]

        def update(self, weight, gradient, state, step):
            m = self.momentum * state["m"] + gradient
            return weight - self.learning_rate * m, {"m": m}

    return HeavyBall


def halved(learning_rate, hparams, by=2):
    return tfa.create_optimizer("novograd", learning_rate / by)


@pytest.mark.parametrize("host", HOSTS)
def test_a_rule_works_on_every_host(host):
    rule = define_rule()
    assert tfa.register_optimizer()(rule) is rule
    optimizer, weight = tfa.create_optimizer("heavy_ball", 1, host=host), variable(host, [0.0])
    for _ in range(2):
        step(optimizer, [[2.0]], [weight])
    assert values([weight]) == [-5] and type(optimizer) is space(host).HeavyBall


@support.slow_after_the_first(NEW_HOSTS)
@pytest.mark.parametrize("kind", ["rule", "class", "factory"])
def test_anything_registered_compiles_saves_and_is_undone(host, kind, tmp_path):
    class Mine(stock(host).SGD):
        def __init__(self, learning_rate, **arguments):
            super().__init__(learning_rate, **arguments)

    before = dict(library(host).utils.get_custom_objects())
    with tfa.temporary_registrations():
        tfa.register_optimizer("my_own")(
            {"rule": define_rule(), "class": Mine, "factory": functools.partial(halved, by=1)}[kind]
        )
        by_name = small_model(host, "MyOwn")
        assert values([by_name.optimizer.learning_rate])[0] == pytest.approx(0.05)
        model = small_model(host, by_name.optimizer)
        fit(model)
        model.save(tmp_path / "m.keras")
        loaded = library(host).models.load_model(tmp_path / "m.keras")
        fit(loaded), fit(model)
        assert_same(loaded.get_weights(), model.get_weights())
    assert library(host).utils.get_custom_objects().keys() == before.keys()
    with pytest.raises(ValueError, match=r"(?i)myown"):
        small_model(host, "MyOwn")


@support.needs_tensorflow
def test_another_host_is_told_which_are_supported():
    tfa.register_optimizer("old")(support.tf.compat.v1.train.AdadeltaOptimizer)
    tfa.register_optimizer("older")(lambda learning_rate, hparams: space("v1").Yogi(learning_rate))
    for name in ("old", "older"):
        assert tfa.get_optimizer_instance(name, 0.1)
        with pytest.raises(ValueError, match=f"It works on v1, not on {MAIN}"):
            small_model(MAIN, name)


def test_what_cannot_be_registered_is_explained():
    class Callable:
        def __call__(self, learning_rate, hparams):
            return halved(learning_rate, hparams)

    class Undecorated(tfa.Rule):
        learning_rate: float = 0.1

    tfa.register_optimizer("object")(Callable())
    assert values([tfa.create_optimizer("object", 1).learning_rate]) == [0.5]
    for source, message in (
        (lambda rate: None, r"\(learning_rate, hparams\)"),
        (Undecorated, "@dataclass"),
        (3, "Register a Rule"),
    ):
        with pytest.raises(TypeError, match=message):
            tfa.register_optimizer("wrong")(source)
    with pytest.raises(ValueError, match="Give a name"):
        tfa.register_optimizer(lambda learning_rate, hparams: None)
    assert tfa.list_optimizers("wrong") == []


def test_a_rule_that_returns_the_wrong_thing_changes_nothing():
    @dataclass(frozen=True)
    class Wrong(define_rule()):
        name_of_slot: str = "m"

        def update(self, weight, gradient, state, step):
            return weight - gradient, {self.name_of_slot: tfa.ops.sum(gradient)}

    weight = variable(MAIN, [1.0, 2.0])
    for slot, message in (("m", r"returned shape \(\) for m"), ("n", r"returned \['n'\]")):
        with pytest.raises(ValueError, match=message):
            step(tfa.create_optimizer(Wrong, host=MAIN, name_of_slot=slot), [[1.0, 1.0]], [weight])
    assert_same(values([weight]), [[1, 2]])


def test_a_name_has_one_owner():
    tfa.register_optimizer(define_rule())
    again = tfa.register_optimizer(define_rule())
    assert blueprint_of(tfa.create_optimizer("HeavyBall")).rule is again
    tfa.register_optimizer("anonymous")(lambda learning_rate, hparams: 1)
    for name, owner in (
        ("heavy-ball", "HeavyBall"),
        ("RADAM", "tfa_optreg's RectifiedAdam"),
        ("anonymous", "<lambda>"),
    ):
        with pytest.raises(ValueError, match=f"taken by .*{owner}"):
            tfa.register_optimizer(name)(lambda learning_rate, hparams: 2)
    tfa.register_optimizer("NovoGrad", override=True)(again)
    assert blueprint_of(small_model(MAIN, "Novograd").optimizer).rule is again
    assert (
        library(MAIN).utils.get_registered_object("tfa_optreg>NovoGrad") is tfa.optimizers.NovoGrad
    )


def test_threads_each_get_an_instance_of_one_class():
    rule = define_rule()

    def use(index):
        tfa.register_optimizer(f"ball{index % 4}")(rule)
        return tfa.create_optimizer(f"ball{index % 4}")

    with ThreadPoolExecutor(8) as pool:
        made = list(pool.map(use, range(24)))
    assert len(set(map(id, made))) == 24 and len(set(map(type, made))) == 1


@pytest.fixture
def package(tmp_path):
    folder = tmp_path / "my optimizers"
    folder.mkdir()
    (folder / "__init__.py").write_text("from . import plain")
    (folder / "plain.py").write_text(PLUGIN)
    yield folder
    for name in ("my optimizers", "my optimizers.plain"):
        sys.modules.pop(name, None)


def test_import_usr_dir(package, monkeypatch):
    monkeypatch.setenv("HOME", str(package.parent))
    module = tfa.import_usr_dir(" ~/my optimizers/ ")
    assert tfa.import_usr_dir(package) is module
    assert tfa.list_optimizers("plain") == ["Plain"]


def test_a_failed_usr_dir_leaves_no_trace(package):
    (package / "__init__.py").write_text(
        "import sys; sys.path.append('x'); from . import plain; raise KeyError"
    )
    path = list(sys.path)
    with pytest.raises(KeyError):
        tfa.import_usr_dir(package)
    assert (
        sys.path == path
        and tfa.list_optimizers("plain") == []
        and "my optimizers.plain" not in sys.modules
    )
    with pytest.raises(FileNotFoundError, match="no folder"):
        tfa.import_usr_dir(package / "missing")
    with pytest.raises(ImportError, match="already imported"):
        tfa.import_usr_dir(package.rename(package.with_name("json")))


@pytest.mark.parametrize("first", ["tfa_optreg", "good"])
@pytest.mark.slow
def test_entry_points(tmp_path, first):
    (tmp_path / "good.py").write_text(PLUGIN)
    (tmp_path / "bare.py").write_text("def factory(learning_rate, hparams): pass")
    (tmp_path / "plugins-1.dist-info").mkdir()
    (tmp_path / "plugins-1.dist-info/METADATA").write_text("Name: plugins\nVersion: 1")
    (tmp_path / "plugins-1.dist-info/entry_points.txt").write_text(
        "[tfa_optreg.optimizers]\nbroken = missing\nplain = good:Plain\nplainer = bare:factory"
    )
    done = support.run_python(
        f"import {first}, tfa_optreg; print(tfa_optreg.list_optimizers('plain*'))",
        PYTHONPATH=str(tmp_path),
    )
    assert done.stdout == "['Plain', 'plainer']\n"
    assert done.stderr.count("failed:") == 1 and "'broken'" in done.stderr


@pytest.mark.slow
@pytest.mark.once
def test_the_command_line(package):
    listed = support.run_python(
        "-m", "tfa_optreg", "list", "*l*a*", "--usr_dir", package, TF_CPP_MIN_LOG_LEVEL="0"
    )
    assert listed.stderr == "" and listed.stdout.split()[:4] == [
        "NAME",
        "ALIASES",
        "HOSTS",
        "SUMMARY",
    ]
    assert any(
        line.startswith("Plain") and ", ".join(HOSTS) in line and line.endswith("Goes downhill.")
        for line in listed.stdout.splitlines()
    )
    wrong = support.run_python("-m", "tfa_optreg", "show", "Novagrad", check=False)
    assert (wrong.returncode, wrong.stdout, wrong.stderr.count("\n")) == (
        1,
        "",
        1,
    ) and "'NovoGrad'" in wrong.stderr


@pytest.mark.once
def test_every_page_of_the_command_line():
    from tfa_optreg import cli

    for name in tfa.list_optimizers(host=MAIN):
        page = cli.page(name)
        assert "Arguments" in page and (
            name not in support.RULES or ("https://" in page and " = " in page)
        )
