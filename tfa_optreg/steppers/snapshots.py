"""`Snapshot`: the values of some variables at one moment, which it can put back exactly."""

from collections.abc import Sequence

from tfa_optreg import ops
from tfa_optreg.interfaces.runtime import Runtime
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Variable
from tfa_optreg.step.backends.base import is_any


class Snapshot:
    """Inside `strategy.run` it concerns only the caller's own copies."""

    def __init__(self, runtime: Runtime, variables: Sequence[Variable]) -> None:
        self._backend = runtime.backend()
        views = runtime.replica_views(variables)
        self._copies = [view.copy_of(variable) for view in views for variable in variables]
        self._values = [self._backend.read_to_keep(copy) for copy in self._copies]

    def __len__(self) -> int:
        return len(self._copies)

    def restore(self) -> None:
        for copy, value in zip(self._copies, self._values, strict=True):
            self._backend.assign(copy, value)

    def restore_if(self, condition: Array) -> None:
        """`condition` is Python's False where nothing could have made it true."""
        if self._copies and condition is not False:
            self._backend.when(condition, self.restore)

    def restore_if_spoiled(self) -> None:
        present = [self._backend.read(copy) for copy in self._copies]
        self.restore_if(are_spoiled(self._values, present))


def are_spoiled(earlier: Sequence[Array], later: Sequence[Array]) -> Array:
    """Whether any element that was finite is no longer."""
    found: Array = False
    for old, new in zip(earlier, later, strict=True):
        if "float" in ops.dtype(old):
            found = is_any(ops.isfinite(old) & ~ops.isfinite(new)) | found
    return found
