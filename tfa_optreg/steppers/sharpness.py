"""SAM's stepper. It perturbs the weights, and steps only by gradients that were taken there."""

import contextlib
from collections.abc import Iterator, Sequence

from tfa_optreg.interfaces.host import Host, StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Op, Variable
from tfa_optreg.settings.settings import Settings
from tfa_optreg.step import sharpness
from tfa_optreg.steppers import replicas, requests
from tfa_optreg.steppers.node import Inner, Node
from tfa_optreg.steppers.snapshots import Snapshot
from tfa_optreg.steppers.wrapper import WrapperStepper


class SharpnessStepper(WrapperStepper):
    def __init__(self, settings: Settings, host: Host, name: str, inner: Inner) -> None:
        if sharpness_in(inner.node) is not None:
            raise TypeError("A SAM cannot hold another SAM.")
        super().__init__(settings, host, name, inner, uses_average_op=False)
        # The replicas whose next gradients come from a second pass. In compiled code this is
        # checked while tracing.
        self._ready: set[int | None] = set()

    @contextlib.contextmanager
    def perturbed(
        self, request: StepRequest, also_kept: Sequence[Variable], at_start: Snapshot | None
    ) -> Iterator[Array]:
        """A scope for the second pass, after which the weights and `also_kept` are as before.

        `at_start` is put back for that pass alone. It gives the norm of the first pass's gradients.
        """
        if self.runtime.in_v1_graph() or self.runtime.replicas_share_variables():
            raise NotImplementedError(
                "SAM cannot take its second pass in a v1 graph, or where several replicas share "
                "their variables, as on parameter servers."
            )
        replica = self.runtime.replica_id()
        self._ready.discard(replica)
        kept = [*request.variables, *also_kept]
        snapshot = self.runtime.call_untraced(lambda: Snapshot(self.runtime, kept))
        try:
            if at_start is not None:
                self.runtime.call_untraced(at_start.restore)
            yield self.runtime.call_untraced(lambda: self._perturb(request))
        finally:
            self.runtime.call_untraced(snapshot.restore)
        self._ready.add(replica)

    def _perturb(self, request: StepRequest) -> Array:
        request = requests.checked(self, request)
        # By the sum, so that the result does not depend on the number of replicas.
        summed = self.runtime.summed(list(request.gradients), loss_scale=None, over_replicas=True)
        records = list(map(self.state.record_of, request.variables))
        moving = [index for index, each in enumerate(records) if not each.layout.is_float8_scale]
        (step,) = replicas.steps_for(
            self, [records[index] for index in moving], [summed[index] for index in moving]
        )
        return sharpness.perturb(step)

    def apply(self, request: StepRequest) -> Op:
        replica = self.runtime.replica_id()
        if replica not in self._ready:
            raise RuntimeError(
                "SAM has had no second pass for these gradients. Keras's own train_step takes it. "
                "In a train_step or a loop of your own, compute the gradients again inside "
                "`with optimizer.perturbed(gradients, model):`, and apply those after that block. "
                "On JAX, use optimizer.stateless_perturb."
            )
        self._ready.remove(replica)
        request = requests.checked(self, request)
        result = self._step_inner(self._inner, request)
        self.has_stepped = True
        return result

    def finish_accumulation(self) -> None:
        self._inner.node.finish_accumulation()


def sharpness_in(root: Node) -> SharpnessStepper | None:
    """The SAM of a tree. Groups hold none, so it trains all of the tree's variables."""
    return next((node for node in root.tree() if isinstance(node, SharpnessStepper)), None)
