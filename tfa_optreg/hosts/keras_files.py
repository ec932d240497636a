"""An optimizer's part of a `.keras` or `.weights.h5` file, with each array under its index."""

import numpy as np

from tfa_optreg.hosts import lora, private
from tfa_optreg.hosts.internals import Internals
from tfa_optreg.hosts.keras_host import FileSection, KerasHost
from tfa_optreg.saving.format1 import files as format1_files
from tfa_optreg.saving.saved import FOREIGN, SavedArray, check_numeric, damaged
from tfa_optreg.saving.sources import Source

# The key of the list's length. A section without it holds a list and nothing else.
_LENGTH = "count"


def save(host: KerasHost, internals: Internals, section: FileSection) -> None:
    length = 0
    for array in internals.loader.arrays():
        section[str(length)] = array
        length += 1
    section[_LENGTH] = np.array(length)
    lora.save(host, internals.stepper.surroundings.model(), section)


def load(host: KerasHost, internals: Internals, section: FileSection) -> None:
    keys = set(section.keys())
    if not keys:  # The model was never compiled.
        return
    # This raises if Keras's loader could not be patched. Our state would load before its weights.
    private.find(host.library, private.LOAD_STATE)
    length = int(np.asarray(section[_LENGTH])) if _LENGTH in keys else len(keys)
    wanted = [str(index) for index in range(length)]
    missing = set(wanted) - keys
    if missing:
        raise damaged(f"the arrays {sorted(missing)} are missing")
    arrays = [_array_at(section, key) for key in wanted]
    saved_name = host.saved_name(section)
    if _LENGTH not in keys and _is_of_stock_optimizer(host, saved_name, internals.stepper.name):
        arrays = format1_files.as_ours(str(saved_name), internals.stepper, arrays)
        if not arrays:
            internals.loader.load(Source(FOREIGN), with_weights=True)
            return
    source = internals.loader.read_list(arrays)
    # The factors come first, because their values identify their slots.
    lora.restore(host, internals.stepper.surroundings.model(), section)
    internals.loader.load(source, with_weights=True)


def _array_at(section: FileSection, key: str) -> SavedArray:
    check_numeric(section[key])
    return SavedArray(np.shape(section[key]), lambda: np.asarray(section[key]))


def _is_of_stock_optimizer(host: KerasHost, saved_name: str | None, own_name: str) -> bool:
    if saved_name is None:
        return False
    return format1_files.is_of_stock_optimizer(saved_name, own_name, host.stock_classes())
