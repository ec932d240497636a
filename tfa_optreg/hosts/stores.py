"""An optimizer's part of a `.keras` or `.weights.h5` file, with each array under its index."""

import numpy as np

from tfa_optreg.hosts import lora, private
from tfa_optreg.hosts.internals import Internals
from tfa_optreg.hosts.keras_host import FileStore, KerasHost
from tfa_optreg.saving.format1 import files as format1_files
from tfa_optreg.saving.saved import FOREIGN, SavedArray, damaged
from tfa_optreg.saving.sources import Source

# The key of the list's length. A store without it holds a list and nothing else.
_LENGTH = "count"


def save(host: KerasHost, internals: Internals, store: FileStore) -> None:
    length = 0
    for array in internals.loader.arrays():
        store[str(length)] = array
        length += 1
    store[_LENGTH] = np.array(length)
    lora.save(host, internals.stepper.surroundings.model(), store)


def load(host: KerasHost, internals: Internals, store: FileStore) -> None:
    keys = set(store.keys())
    if not keys:  # The model was never compiled.
        return
    private.find(host.library, private.LOAD_STATE)  # Unless it is patched, the weights come later.
    length = int(np.asarray(store[_LENGTH])) if _LENGTH in keys else len(keys)
    wanted = [str(index) for index in range(length)]
    missing = set(wanted) - keys
    if missing:
        raise damaged(f"the arrays {sorted(missing)} are missing")
    if _LENGTH not in keys and _is_of_stock_optimizer(host, store, internals.stepper.name):
        internals.loader.load(Source(FOREIGN), with_weights=True)
        return
    lora.restore(host, internals.stepper.surroundings.model(), store)
    internals.loader.load_list([_array_at(store, key) for key in wanted], with_weights=True)


def _array_at(store: FileStore, key: str) -> SavedArray:
    return SavedArray(np.shape(store[key]), lambda: np.asarray(store[key]))


def _is_of_stock_optimizer(host: KerasHost, store: FileStore, own_name: str) -> bool:
    saved_name = host.saved_name(store)
    if saved_name is None:
        return False
    return format1_files.is_of_stock_optimizer(saved_name, own_name, host.stock_classes())
