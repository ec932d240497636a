"""Runs real programs with "auto" and with its rivals, and counts its wins, ties and losses.

python -m benchmarks.auto [PROGRAM ...] [--jobs 2] [--out auto-results]

Writes table.md and auto.png. A score that is already in the folder is not measured again.
"""

import argparse
import functools
import json
import math
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras

import tfa_optreg as tfa
from benchmarks import verdicts
from benchmarks.programs import PROGRAMS, backend_of, program
from benchmarks.verdicts import AUTO, RIVALS, SCHEDULE_FREE, TUNED

SEEDS = (1, 2, 3)
RATE_RATIO = 3  # Between neighbours in the search for AdamW's rate.


def adamw(run, rate):
    """With a warm-up and a cosine, unless ReduceLROnPlateau is the program's schedule."""
    decay = min(0.01, 0.0003 / rate)  # Weights stay below 1 / decay, and raw targets need more.
    if run.fit is not program.on_plateau:
        rising = math.ceil(0.05 * run.steps)
        cosine = keras.optimizers.schedules.CosineDecay
        rate = cosine(0.0, run.steps - rising, warmup_target=rate, warmup_steps=rising)
    return keras.optimizers.AdamW(rate, weight_decay=decay, beta_2=0.99, global_clipnorm=1.0)


def schedule_free(run):
    """With the arguments of its entry in AlgoPerf's self-tuning track."""
    rising = math.ceil(0.02 * run.steps)
    return tfa.optimizers.ScheduleFreeAdamW(
        0.0025, beta_2=0.9955, weight_decay=0.0812, warmup_steps=rising, r=0.75
    )


class Record:
    """The scores of one program, which are kept in a file as they come."""

    def __init__(self, name, folder):
        self.name = name
        self.path = folder / f"{name}.json"
        self.scores = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.program = functools.cache(PROGRAMS[name])

    def score(self, label, seed, make_optimizer):
        """`make_optimizer` takes the program. A seed fixes the split, weights and batches."""
        by_seed = self.scores.setdefault(label, {})
        if str(seed) not in by_seed:
            run = self.program(seed)
            keras.utils.set_random_seed(seed)
            loss = float(run.score(lambda: make_optimizer(run)))
            by_seed[str(seed)] = loss if math.isfinite(loss) else math.inf
            self.path.write_text(json.dumps(self.scores))
        return by_seed[str(seed)]

    def tune_adamw(self):
        """Moves the rate for as long as the first seed's score falls, which favours AdamW."""
        first_rate = self.program(SEEDS[0]).first_rate

        def score_at(power, seed=SEEDS[0]):
            rate = first_rate * RATE_RATIO**power
            return self.score(f"AdamW at {rate:.2g}", seed, functools.partial(adamw, rate=rate))

        best = 0
        for direction in (1, -1):
            while score_at(best + direction) < score_at(best):
                best += direction
        self.scores[TUNED] = {str(seed): score_at(best, seed) for seed in SEEDS}
        self.path.write_text(json.dumps(self.scores))

    def complete(self, labels):
        for label in labels:
            if label == TUNED:
                self.tune_adamw()
                continue
            make_optimizer = schedule_free if label == SCHEDULE_FREE else lambda _, name=label: name
            for seed in SEEDS:
                self.score(label, seed, make_optimizer)


def run_apart(name, arguments):
    """In a process of its own, because Keras has one backend in each."""
    environment = os.environ | {"KERAS_BACKEND": backend_of(name), "TF_CPP_MIN_LOG_LEVEL": "3"}
    options = ["--here", "--out", arguments.out, "--optimizers", *arguments.optimizers]
    command = [sys.executable, "-m", "benchmarks.auto", name, *options]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{process.stderr[-3000:]}\n{name} has failed.")
    return name


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("programs", nargs="*", help=f"of {', '.join(PROGRAMS)}")
    parser.add_argument("--optimizers", nargs="+", choices=[AUTO, *RIVALS], default=[AUTO, *RIVALS])
    parser.add_argument("--jobs", type=int, default=1, help="how many programs run at once")
    parser.add_argument("--out", type=Path, default="auto-results")
    parser.add_argument("--here", action="store_true", help="run on this process's backend")
    arguments = parser.parse_args()
    if unknown := set(arguments.programs) - set(PROGRAMS):
        parser.error(f"There is no program {unknown.pop()!r}.")
    names = arguments.programs or list(PROGRAMS)
    arguments.out.mkdir(parents=True, exist_ok=True)

    if arguments.here:
        for name in names:
            Record(name, arguments.out).complete(arguments.optimizers)
        return
    scores = {}
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for name in pool.map(functools.partial(run_apart, arguments=arguments), names):
            scores[name] = Record(name, arguments.out).scores
            print(f"{len(scores)}/{len(names)} {verdicts.line(name, scores[name])}", flush=True)
    if set(arguments.optimizers) == {AUTO, *RIVALS}:
        verdicts.write(scores, arguments.out)
        print(
            "", verdicts.totals(scores), f"The table and the plot are in {arguments.out}", sep="\n"
        )


if __name__ == "__main__":
    main()
