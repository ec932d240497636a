"""Checks this interpreter, says which hosts work in it, and points Bazel at it.

python configure.py
"""

import os
import shlex
import sys
from importlib import metadata
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Otherwise TensorFlow announces it, at any log level.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

TENSORFLOWS = ("tensorflow", "tensorflow-cpu", "tf-nightly", "tf-nightly-cpu", "tensorflow-rocm")


def installed(*names: str) -> str | None:
    """The version of the first of these packages that is installed."""
    for name in names:
        for distribution in metadata.distributions(name=name):
            return distribution.version
    return None


def minor(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2])


def version_problems(
    tensorflow: str | None, keras: str | None, tf_keras: str | None, numpy: str | None = None
) -> list[str]:
    if tensorflow is None or minor(tensorflow) < (2, 15):
        return ['TensorFlow 2.15 or later is needed. Run: pip install "tensorflow>=2.15"']
    release = "{}.{}".format(*minor(tensorflow))
    problems = []
    if keras is None or (minor(keras) < (3,)) != (release == "2.15"):
        wanted = "keras==2.15.*" if release == "2.15" else "keras>=3"
        problems.append(
            f'Keras {keras} does not go with TensorFlow {release}. Run: pip install "{wanted}"'
        )
    elif (3,) <= minor(keras) < (3, 2):
        problems.append(f'Keras {keras} is too old. Run: pip install "keras>=3.2"')
    if tf_keras is not None and minor(tf_keras) != minor(tensorflow):
        problems.append(
            f"tf-keras {tf_keras} does not go with TensorFlow {release}. "
            f'Run: pip install "tf-keras=={release}.*"'
        )
    if keras and numpy and minor(keras) >= (3, 16) and minor(numpy) < (2,):
        problems.append(
            f"Keras {keras} cannot save a model under NumPy {numpy}. "
            'Run: pip install "keras==3.12.*"'
        )
    return problems


def distribution_problems(found: list[str]) -> list[str]:
    """They share one folder, so each overwrites the other's files."""
    if len(found) < 2:
        return []
    return [
        f"{' and '.join(found)} are both installed. "
        f"Run: pip uninstall {' '.join(found)}, and then install one."
    ]


def host_report(host: str) -> str:
    """Takes one real step."""
    try:
        import tensorflow as tf

        import tfa_optreg

        weight = tf.Variable([1.0])
        optimizer = tfa_optreg.create_optimizer("Novograd", host=host, jit_compile=False)
        optimizer.apply_gradients([(tf.ones(1), weight)])
    except Exception as error:
        return f"unavailable. {error}"
    return "works"


def xla_reports() -> dict[str, str]:
    """What a step will find when it tries XLA on each type of device."""
    try:
        import tensorflow as tf

        from tfa_optreg.backends.tensorflow import xla
    except Exception as error:
        return {"CPU": f"unknown. {error}"}
    problems = {
        device.device_type: xla.problem(device.device_type)
        for device in tf.config.list_physical_devices()
    }
    return {
        device: f"not used, because {problem}" if problem else "works"
        for device, problem in problems.items()
    }


def loops_report() -> str:
    """What a step on the CPU will find when it tries native loops."""
    try:
        from tfa_optreg.backends.tensorflow.native import availability
    except Exception as error:
        return f"unknown. {error}"
    problem = availability.problem()
    return f"not used, because {problem}" if problem else "native loops work"


def main() -> None:
    versions = {
        "TensorFlow": installed(*TENSORFLOWS),
        "Keras": installed("keras"),
        "tf-keras": installed("tf-keras"),
        "NumPy": installed("numpy"),
    }
    print(f"{'Python':<12}{sys.version.split()[0]} ({sys.executable})")
    for name, version in versions.items():
        print(f"{name:<12}{version or 'not installed'}")
    tensorflows = [name for name in TENSORFLOWS if installed(name)]
    problems = version_problems(*versions.values()) + distribution_problems(tensorflows)
    if problems:
        sys.exit("\n".join(problems))
    print(f"{'Loops':<12}{loops_report()}")
    for device, report in xla_reports().items():
        label = f"XLA, {device}"
        print(f"{label:<12}{report}")
    reports = {host: host_report(host) for host in ("keras3", "keras2", "legacy", "v1")}
    for host, report in reports.items():
        print(f"{host:<12}{report}")
    if "works" not in reports.values():
        sys.exit("No host works in this interpreter.")
    Path(__file__).with_name(".bazelrc").write_text(
        "# Written by configure.py.\n"
        f"build --python_path={shlex.quote(sys.executable)}\n"
        "build --incompatible_use_python_toolchains=false\n"
        "test --test_output=errors\n"
        "# The sandbox would hide an environment that lies there.\n"
        "test --sandbox_add_mount_pair=/tmp\n"
    )
    print("Wrote .bazelrc. `bazel test //...` now runs the tests with this interpreter.")


if __name__ == "__main__":
    main()
