"""Runs the real programs with Rescue and TrainingReport, and prints all that they say.

python -m benchmarks.false_alarms [PROGRAM ...] [--jobs 2]
"""

import argparse
import dataclasses
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import keras

import tfa_optreg as tfa
from benchmarks.programs import PROGRAMS, backend_of, program

OPTIMIZERS = {"auto": lambda: "auto", "Adam": lambda: tfa.optimizers.Adam(skip_spikes=True)}


def alarms_of(name, label):
    report = tfa.callbacks.TrainingReport()
    run = dataclasses.replace(PROGRAMS[name](1), callbacks=(tfa.callbacks.Rescue(), report))
    keras.utils.set_random_seed(1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        loss = run.score(OPTIMIZERS[label])
    said = [str(warning.message) for warning in caught]
    alarms = [message for message in said if "skipped" in message or "Rescue" in message]
    if run.fit is not program.batch_by_batch:  # That takes no callbacks.
        alarms += report.findings
    return "\n    ".join([f"{name}, {label}: loss {loss:.4g}, {len(alarms)} alarms", *alarms])


def run_apart(name):
    """In a process of its own, because Keras has one backend in each."""
    environment = os.environ | {"KERAS_BACKEND": backend_of(name), "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, "-m", "benchmarks.false_alarms", name, "--here"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    return f"{name} has failed:\n{process.stderr[-3000:]}" if process.returncode else process.stdout


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--jobs", type=int, default=1, help="how many programs run at once")
    parser.add_argument("--here", action="store_true", help="run on this process's backend")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(PROGRAMS):
        parser.error(f"There is no program {unknown.pop()!r}.")
    names = arguments.programs or list(PROGRAMS)
    if arguments.here:
        print(*(alarms_of(name, label) for name in names for label in OPTIMIZERS), sep="\n")
        return
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for output in pool.map(run_apart, names):
            print(output, end="", flush=True)


if __name__ == "__main__":
    main()
