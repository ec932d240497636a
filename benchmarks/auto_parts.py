"""The loss of "auto" without each of its mechanisms, divided by its loss with all of them."""

from unittest import mock

import keras
import numpy as np

from benchmarks.auto import SEEDS
from benchmarks.programs import PROGRAMS
from tfa_optreg.rules import auto
from tfa_optreg.training.recipes import version_2

_fading = auto._fading

# For each mechanism: where it is, what replaces it, and the programs that it is there for.
WITHOUT = {
    "Muon": (version_2, "_affordable", lambda *_: ([], 1), ["quotations", "autoencoder"]),
    "fading": (auto, "_fading", lambda *given: (1.0, _fading(*given)[1]), ["cancer", "digits"]),
    "growth": (auto, "_growth", lambda state, _: state["growth"], ["penguins", "house_prices"]),
    "small inputs": (version_2, "_small_size", lambda _: 1.0, ["small_inputs"]),
    "decay for repeats": (auto, "_noise_of_data", lambda *_: 0.0, ["short_reviews"]),
    "holding back": (auto, "restraint", lambda *_: 1.0, ["pima", "meats", "cells"]),
    "the trend": (auto, "_share_of_trend", lambda _: 0.0, ["concrete", "clothes_dense"]),
    "the fall": (auto, "_FALLING_SHARE", 0.0, ["flights", "autoencoder"]),
}


def _loss(name):
    losses = []
    for seed in SEEDS:
        program = PROGRAMS[name](seed)
        keras.utils.set_random_seed(seed)
        losses.append(program.score(lambda: "auto"))
    return np.exp(np.log(losses).mean())


def auto_parts():
    if keras.backend.backend() != "jax":
        raise SystemExit("Set KERAS_BACKEND=jax. TensorFlow would reuse the steps it has compiled.")
    print("\n| Without | Loss, over that with it |\n|---|---|")
    for mechanism, (module, attribute, replacement, names) in WITHOUT.items():
        with mock.patch.object(module, attribute, replacement):
            without = [_loss(name) for name in names]
        pairs = zip(names, without, strict=True)
        ratios = [f"{name} {loss / _loss(name):.3g}" for name, loss in pairs]
        print(f"| {mechanism} | {', '.join(ratios)} |", flush=True)
