"""Chooses which cases of a test that is marked `grid` are run."""

import collections
import random


def left_out(items, seed, most=None):
    """The items of all grids that are not in their samples.

    The tests of one file that have the same name in `grid(shared=...)` are one grid.
    """
    grids = collections.defaultdict(list)
    for item in items:
        if mark := item.get_closest_marker("grid"):
            name = mark.kwargs.get("shared") or item.originalname
            grids[item.parent.nodeid, name].append(item)
    found = set()
    for (file, name), cases in grids.items():
        shuffler = random.Random(f"{seed} {file} {name}")
        shuffled = shuffler.sample(cases, len(cases))
        found |= set(cases) - set(_covering(shuffled)[:most])
    return found


def _covering(cases):
    """Few cases that together have each value of each argument. Quick ones are taken first."""
    values = {case: _values(case) for case in cases}
    quick = [case for case in cases if not case.get_closest_marker("slow")]
    chosen, seen = [], set()
    for candidates in (quick, cases):
        while candidates:
            best = max(candidates, key=lambda case: len(values[case] - seen))
            if values[best] <= seen:
                break
            chosen.append(best)
            seen |= values[best]
    return chosen


def _values(case):
    """Each part of a tuple counts by itself, such as the rule and each option of a zoo's case."""
    arguments = case.callspec.params | {"test": case.originalname}
    return {(name, repr(part)) for name, value in arguments.items() for part in _parts(value)}


def _parts(value):
    if not isinstance(value, tuple):
        return [value]
    return [part for member in value for part in _parts(member)]
