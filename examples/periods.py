"""What a longer period of Muon's, or a shorter iteration, costs in loss under recipe version 1.

python examples/periods.py [--tasks TASK ...] [--periods 1 4 16] [--iterations NAME ...]
"""

import argparse
import functools
import itertools

import numpy as np
import runs
from tasks import TASKS

import tfa_optreg as tfa

# Huang, 2026, https://arxiv.org/abs/2606.00371
CUBIC = [
    (3.3656576, -3.3420992, 0),
    (2.5744352, -1.4957376, 0),
    (2.5368962, -1.4312570, 0),
    (2.4418906, -1.2764040, 0),
    (2.2230472, -0.9630650, 0),
]

# The first four steps of Amsel et al., 2025, https://arxiv.org/abs/2505.16932
POLAR_EXPRESS = [
    (8.1565545, -22.4832929, 15.8787699),
    (4.0429299, -2.8089175, 0.5000178),
    (3.8916678, -2.7724842, 0.5060648),
    (3.2857537, -2.3681295, 0.4644902),
]

ITERATIONS = {
    "default": {},
    "four": {"ns_steps": 4},
    "cubic": {"ns_coeffs": CUBIC},
    "polar": {"ns_coeffs": POLAR_EXPRESS, "ns_steps": 4},
}


def measure(task, seeds, **arguments):
    make_optimizer = functools.partial(tfa.recipe, version=1, **arguments)
    results = [runs.run(task, make_optimizer, task.steps, seed) for seed in seeds]
    losses = [result.loss for result in results]
    seconds = np.median([result.seconds for result in results])
    return f"{np.mean(losses):.4g} ± {np.std(losses, ddof=1):.2g} in {seconds:.1f} s"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tasks", nargs="+", type=str.lower, choices=TASKS, default=["table"])
    parser.add_argument("--periods", nargs="+", type=int, default=[1, 4, 16, 32, 64])
    parser.add_argument("--iterations", nargs="+", choices=ITERATIONS, default=["default"])
    arguments = parser.parse_args()
    for title in arguments.tasks:
        task = TASKS[title]()
        for period, name in itertools.product(arguments.periods, arguments.iterations):
            result = measure(task, seeds=(1, 2, 3), period=period, **ITERATIONS[name])
            print(f"{title}, period {period}, {name} iteration: {result}", flush=True)


if __name__ == "__main__":
    main()
