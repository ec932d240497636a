"""What a task is."""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import keras


@dataclasses.dataclass
class Task:
    """A model, its data and the length of a full run. `train` and `validation` are pairs (x, y)."""

    build_model: Callable[[], keras.Model]
    loss: keras.losses.Loss
    train: tuple
    validation: tuple
    batch_size: int
    steps: int
    is_pretrained: bool = False
    first_rate: float = 0.008  # Where the search for AdamW's rate starts.
    tuning_seeds: tuple = (0,)  # Scores come from seeds 1, 2, 3 and so on.


def split(x, y, held_out):
    """The pairs for training and for validation."""
    return (x[held_out:], y[held_out:]), (x[:held_out], y[:held_out])


def debian_folder(path, package):
    if not Path(path).is_dir():
        raise FileNotFoundError(f"{path} is missing. Run: apt install {package}")
    return Path(path)
