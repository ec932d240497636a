"""The examples, packaging and tools."""

import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests import support
from tests.support import ROOT, run_python
from tests.test_manual import python_blocks

pytestmark = [support.needs_tensorflow, support.needs_keras3]


def test_generated_files_are_current():
    for path, text in runpy.run_path(str(ROOT / "tools/generate.py"))["files"]().items():
        assert (ROOT / path).read_text(encoding="utf-8") == text, "Run: python tools/generate.py"


def test_configure_explains_mismatches(monkeypatch):
    monkeypatch.setattr("os.environ", {})
    problems = runpy.run_path(str(ROOT / "configure.py"))["version_problems"]
    assert problems("2.19.0", "3.9.0", "2.19.1") == problems("2.15.1", "2.15.0", None) == []
    assert 'pip install "tf-keras==2.19.*"' in problems("2.19.0", "3.9.0", "2.22.0")[0]
    assert 'pip install "keras==2.15.*"' in problems("2.15.1", "3.9.0", None)[0]
    assert "keras>=3.2" in problems("2.16.2", "3.1.1", None)[0]
    assert problems("2.16.2", "3.2.0", None) == []
    assert "2.15 or later" in problems("2.14.0", None, None)[0]
    assert "under NumPy 1.26" in problems("2.16.2", "3.16.0", None, "1.26.4")[0]
    twice = runpy.run_path(str(ROOT / "configure.py"))["distribution_problems"]
    assert (
        twice(["tensorflow"]) == []
        and "both installed" in twice(["tensorflow", "tensorflow-cpu"])[0]
    )


@pytest.mark.slow
def test_configure(tmp_path):
    output = run_python("-B", shutil.copy(ROOT / "configure.py", tmp_path)).stdout
    assert output.count("works") == 5 and sys.executable in (tmp_path / ".bazelrc").read_text()


@pytest.mark.parametrize(
    "arguments",
    [[], ["--usr_dir", "examples/my_optimizers", "--optimizer", "tiger"]],
)
@pytest.mark.slow
def test_the_digits_example(arguments):
    output = run_python("-B", "examples/digits.py", *arguments).stdout
    assert "at step 450" in output and float(output.split()[-1]) > 0.85


@pytest.mark.slow
def test_the_noisy_labels_example():
    output = run_python("-B", "examples/noisy_labels.py", "--epochs", 10, "--seeds", 1).stdout
    rows = [line.split("|") for line in output.splitlines()[2:]]
    assert len(rows) == 5 and all(float(row[3].split()[0]) > 0.6 for row in rows)


@pytest.mark.slow
def test_the_phonemes_example():
    output = run_python("examples/phonemes.py", "--words", 12000, "--epochs", 2).stdout
    assert "Loaded at step 94" in output and float(output.split()[-1].rstrip("%")) < 45


@pytest.mark.slow
def test_the_recommender_example():
    mean, ours, _ = (
        line.split()
        for line in run_python("-B", "examples/recommender.py", "--epochs", 2).stdout.splitlines()[
            1:
        ]
    )
    assert float(ours[-4]) < 0.9 * float(mean[-1]) and float(ours[-2]) < 100


@pytest.mark.slow
def test_the_physics_example():
    output = run_python("-B", "examples/physics.py", "--steps", 300, "--iterations", 300).stdout
    adam, more_adam, lbfgs = (float(line.split()[-1]) for line in output.splitlines()[-3:])
    assert lbfgs < 0.1 * min(adam, more_adam)


@pytest.mark.slow
def test_the_comparison_example(tmp_path):
    run_python(
        "examples/compare.py",
        "cocob",
        "--tasks",
        "convolutional",
        "--seeds",
        1,
        "--epochs",
        1,
        "--out",
        tmp_path,
    )
    assert "| cocob | none |" in (tmp_path / "table.md").read_text(encoding="utf-8")
    assert (tmp_path / "losses.png").stat().st_size


@pytest.mark.slow
def test_the_comparison_runs_the_recipe_by_default(tmp_path):
    run_python("examples/compare.py", "--tasks", "convolutional", "--seeds", 1, "--out", tmp_path)
    *_, row = (tmp_path / "table.md").read_text(encoding="utf-8").splitlines()
    _, _, name, _, loss, *_ = row.split("|")
    assert name.strip() == "recipe" and float(loss.split()[0]) < 0.2
    assert (tmp_path / "shares.png").stat().st_size


def test_the_comparison_interpolates_between_lengths():
    pytest.importorskip("matplotlib")
    report = runpy.run_path(str(ROOT / "examples/report.py"))

    def length(steps, loss):
        run = SimpleNamespace(steps=steps, loss=loss, seconds=steps / 10, compile_seconds=1)
        return report["Length"]([run])

    lengths = {1.0: length(800, 1.0), 0.5: length(400, 2.0), 0.1: length(100, 4.0)}
    result = report["Result"]("candidate", "none", lengths)
    assert result.cost_of(3.0) == pytest.approx((200, 20))
    assert result.cost_of(1.0) == (800, 80) and result.cost_of(0.9) is None


@pytest.mark.slow
def test_a_wheel_built_from_the_sdist_trains_by_name(tmp_path):
    source = shutil.copytree(
        ROOT,
        tmp_path / "source",
        ignore=shutil.ignore_patterns(".*", "bazel-*", "*.egg-info", "build"),
    )
    run_python("-m", "build", "--outdir", tmp_path, source)
    shutil.unpack_archive(next(tmp_path.glob("*.whl")), tmp_path / "site", "zip")
    assert (tmp_path / "site/tfa_optreg/optimizers/keras3.pyi").exists() and (
        tmp_path / "site/tfa_optreg/py.typed"
    ).exists()
    first_block, *_ = python_blocks((ROOT / "README.md").read_text(encoding="utf-8"))
    program = f"import tfa_optreg; assert '/site/' in tfa_optreg.__file__\n{first_block}"
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path / "site", check=True)


@pytest.mark.slow
def test_a_type_checker_sees_the_real_arguments(tmp_path):
    (tmp_path / "use.py").write_text(
        "import tfa_optreg as tfa\ntfa.optimizers.NovoGrad(beta_1=0.5, clipnorm=1)\n"
        "tfa.optimizers.v1.NovoGrad(amsgrad='no')\n"
        "auto = tfa.optimizers.Auto(shard_state=True, pretrained='base', adversarial=True)\n"
        "tfa.optimizers.MovingAverage(auto, shard_state='auto')\n"
        "tfa.optimizers.ScheduleFree(tfa.optimizers.Adam(shard_state='auto'))\n"
    )
    lines = run_python(
        "-m", "mypy", tmp_path / "use.py", "--cache-dir", tmp_path, check=False
    ).stdout.splitlines()
    assert len(lines) == 2 and 'use.py:3: error: Argument "amsgrad"' in lines[0]
