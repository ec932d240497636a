"""Records rates.npz. Needs torch and optax.

python -m tests.oracles.record_rates
"""

import optax
import torch

from tests.oracles import problem


def one_cycle(peak, total_steps, **arguments):
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, peak, total_steps, cycle_momentum=False, **arguments
    )
    for _ in range(problem.STEPS):
        yield schedule.get_last_lr()[0]
        optimizer.step(), schedule.step()


def joined(*parts):
    schedule = optax.join_schedules([part for part, _ in parts], [end for _, end in parts[:-1]])
    return [float(schedule(step)) for step in range(problem.STEPS)]


def cases():
    line, flat = optax.linear_schedule, optax.constant_schedule
    phases = {"peak": 0.5, "warmup_steps": 5, "stable_steps": 4, "decay_steps": 12}
    yield (
        "WarmupStableDecay",
        phases,
        joined((line(0, 0.5, 5), 5), (flat(0.5), 9), (line(0.5, 0, 12), None)),
    )
    changed = phases | {"initial": 0.1, "final": 0.05, "decay_shape": "cosine"}
    cosine = optax.cosine_decay_schedule(0.5, 12, 0.1)
    yield (
        "WarmupStableDecay",
        changed,
        joined((line(0.1, 0.5, 5), 5), (flat(0.5), 9), (cosine, None)),
    )
    for more in ({}, {"pct_start": 0.5, "div_factor": 5.0, "final_div_factor": 3.0}):
        yield "OneCycle", {"peak": 0.5, "total_steps": 25, **more}, one_cycle(0.5, 25, **more)
    root = joined((line(0, 0.5, 6), 6), (lambda step: 0.5 * (6 / max(step + 6, 1)) ** 0.5, None))
    yield "InverseSqrtDecay", {"peak": 0.5, "warmup_steps": 6}, root
    warmed = joined((line(0.1, 0.5, 9), 9), (optax.exponential_decay(0.5, 1, 0.9), None))
    yield "WarmUp", {"schedule": problem.falling(0.5), "warmup_steps": 9, "initial": 0.1}, warmed


if __name__ == "__main__":
    recorded = [
        ({"class": name, "arguments": arguments}, list(rates)) for name, arguments, rates in cases()
    ]
    problem.save("rates", f"torch {torch.__version__}, optax {optax.__version__}", recorded)
