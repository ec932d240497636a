"""Tunes Keras's AdamW on a task, and records every trial in baselines/TASK.json.

python examples/baseline.py TASK [TASK ...]

A trial that is on record is not run again. After changing a task, delete its file.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import runs
from tasks import TASKS

import tfa_optreg as tfa

RECORDS = Path(__file__).with_name("baselines")


class Settings(NamedTuple):
    """The defaults are where the search starts."""

    rate: float = 0.008
    beta_2: float = 0.99
    weight_decay: float = 0.1
    clipping: float | None = 1.0
    warmup_share: float = 0.1
    falling_share: float = 1.0  # Of the steps after the warm-up. Until then the rate is held.

    def schedule(self, steps):
        warmup_steps = round(self.warmup_share * steps)
        falling_steps = round(self.falling_share * (steps - warmup_steps))
        held_steps = steps - warmup_steps - falling_steps
        return tfa.schedules.WarmupStableDecay(self.rate, warmup_steps, held_steps, falling_steps)

    def adamw(self, model, steps):
        return keras.optimizers.AdamW(
            self.schedule(steps),
            self.weight_decay,
            beta_2=self.beta_2,
            global_clipnorm=self.clipping,
        )


def rates(per_doubling):
    powers = np.arange(-12, 8, 1 / per_doubling)
    return [float(f"{0.008 * 2**power:.3g}") for power in powers]


# One argument after another, each with its values in order.
SEARCH = {
    "falling_share": [0.1, 0.25, 0.5, 1.0],
    "warmup_share": [0.0, 0.03, 0.1, 0.3, 0.5],
    "beta_2": [0.8, 0.9, 0.95, 0.99, 0.999, 0.9999],
    "weight_decay": [0.0, 0.01, 0.1, 0.3, 1.0, 3.0, 10.0],
    "clipping": [0.1, 1.0, None],
    "rate": rates(per_doubling=2),
}


def descend(settings, name, values, loss_of):
    """Moves one argument along its values, for as long as the loss falls."""
    for direction in (1, -1):
        index = values.index(getattr(settings, name))
        onward = values[index + 1 :] if direction == 1 else values[:index][::-1]
        for value in onward:
            candidate = settings._replace(**{name: value})
            if loss_of(candidate) >= loss_of(settings):
                break
            settings = candidate
    return settings


def recorded_trials(title):
    """The validation loss of each `Settings` that was tried."""
    path = RECORDS / f"{title}.json"
    rows = json.loads(path.read_text(encoding="utf-8")) if path.exists() else []
    return {Settings(**row["settings"]): row["loss"] for row in rows}


def record_trials(title, trials):
    rows = [{"loss": loss, "settings": settings._asdict()} for settings, loss in trials.items()]
    lines = ",\n".join(map(json.dumps, rows))
    RECORDS.mkdir(exist_ok=True)
    (RECORDS / f"{title}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def tuned(title, task):
    """The best `Settings` for the task of that name."""
    trials = recorded_trials(title)

    def loss_of(settings):
        if settings not in trials:
            trials[settings] = round(runs.tuning_loss(task, settings.adamw), 6)
            print(f"{title}: {trials[settings]:.4f} with {settings}", flush=True)
            record_trials(title, trials)
        return trials[settings]

    best = descend(Settings(task.first_rate), "rate", rates(per_doubling=1), loss_of)
    while True:
        earlier_rate = best.rate
        for name, values in SEARCH.items():
            best = descend(best, name, values, loss_of)
        # The other arguments were chosen at the earlier rate, and may not suit a distant one.
        if 0.6 < best.rate / earlier_rate < 1.6:
            return best


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tasks", nargs="+", type=str.lower, choices=TASKS)
    for title in parser.parse_args().tasks:
        print(f"The best for {title}: {tuned(title, TASKS[title]())}")


if __name__ == "__main__":
    main()
