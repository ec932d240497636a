"""`Node`: what wrappers, saving and loading need from any optimizer, ours or a stock one."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

from tfa_optreg.ops import Array
from tfa_optreg.protocols import Config, Gradient, Op, Optimizer, Variable, Varying
from tfa_optreg.step.arguments import current
from tfa_optreg.step.state import Purpose, StateVariable

if TYPE_CHECKING:
    from tfa_optreg.backends.base import Backend
    from tfa_optreg.hosts.base import Host
    from tfa_optreg.step.stepper import Stepper


class StepRequest(NamedTuple):
    """What an optimizer is asked to step by.

    Attributes:
        aggregates: Whether the gradients have still to be summed over replicas.
        only_decayed: If not empty, just these are decayed in this step, as in Addons.
    """

    gradients: Sequence[Gradient]
    variables: Sequence[Variable]
    aggregates: bool = True
    only_decayed: Sequence[Variable] | None = None


# The sections of a tree's state, in their saved order. Any other purpose comes before HYPER.
_SECTIONS = {Purpose.COUNT: 0, Purpose.RATE: 0, Purpose.SLOT: 1, Purpose.HYPER: 3}
_OTHER_SECTION = 2


class Inner(NamedTuple):
    """An optimizer inside another."""

    optimizer: Optimizer
    node: Node


class Node(abc.ABC):
    """One optimizer in a tree of wrappers. A plain optimizer is a tree of one.

    Attributes:
        kind: Saved state fits only an optimizer of the same kind.
        has_own_count: False for a wrapper, which uses its inner optimizer's.
        counts_every_call: True only if each call is sure to add one to the count.
    """

    kind: str
    name: str
    host: Host
    backend: Backend
    inners: Sequence[Inner] = ()
    is_ours = False
    has_own_count = True
    counts_every_call = False

    @property
    @abc.abstractmethod
    def iterations(self) -> Variable:
        """The count of its steps."""

    def present_count(self) -> Array:
        """A new array, which no later step changes or takes over. It waits for no device."""
        return self.backend.read(self.iterations) + 0

    @abc.abstractmethod
    def build(self, variables: Sequence[Variable]) -> None:
        """Makes the state of any variable that has none yet."""

    @abc.abstractmethod
    def state_variables(self) -> list[StateVariable]:
        """This optimizer's state, without that of its inner ones."""

    @abc.abstractmethod
    def reset(self, state_variables: Sequence[StateVariable]) -> None:
        """Gives these parts of its state the values that they start from. Arguments stay."""

    @abc.abstractmethod
    def finish_accumulation(self) -> None:
        """Steps on the mean of an unfinished cycle's gradients, if there are any."""

    def check_can_finish_accumulation(self) -> None:
        """Raises if that method could not do its work, here or inside."""
        for inner in self.inners:
            inner.node.check_can_finish_accumulation()

    # Its arguments

    @abc.abstractmethod
    def given_rate(self) -> Varying:
        """The rate as a number, variable or schedule, or None."""

    def next_rate(self) -> Varying:
        """What the rate is worth at the coming step, before `decay`."""
        backend = self.backend
        return current(self.given_rate(), backend.read(self.iterations), backend, "float32")

    def scale_rate(self, factor: float) -> None:
        """Scales the rate or its schedule from now on."""
        raise NotImplementedError

    @abc.abstractmethod
    def batches_in_a_step(self) -> int:
        """More than 1 if it accumulates gradients."""

    @abc.abstractmethod
    def rate_decay(self) -> float:
        """The argument `decay`."""

    @abc.abstractmethod
    def rate_schedule_arguments(self) -> Config:
        """The arguments, `decay` among them, by which it changes its own rate."""

    @abc.abstractmethod
    def clipping_limits(self) -> Config:
        """Its own arguments for clipping, by their names."""

    @abc.abstractmethod
    def weight_decay_of(self, variable: Variable) -> Varying:
        """The weight decay that one variable gets, or None."""

    def random_stream_for_rounding(self, variable: Variable) -> Variable | None:
        """The tally that seeds a variable's rounding, or None if it is not rounded at random."""
        return None

    def shards_state_of(self, variable: Variable) -> bool:
        """Whether a variable's slots are divided among the devices. A wrapper's are then too."""
        return False

    # Averaged weights

    @abc.abstractmethod
    def has_averages(self) -> bool:
        """Whether it has other weights to evaluate with than those that it trains."""

    @abc.abstractmethod
    def assign_averages(self, variables: Sequence[Variable]) -> Op:
        """Puts those weights into the variables. A wrapper that averages gives its op."""

    @abc.abstractmethod
    def ema_averages(self) -> list[StateVariable]:
        """The averages that its `use_ema` keeps."""

    @abc.abstractmethod
    def finalize(self, variables: Sequence[Variable]) -> None:
        """Ends training, as Keras's `finalize_variable_values` does."""

    # The tree

    def tree(self) -> Iterator[Node]:
        """This optimizer and all inside it, outer ones first. The index in here is the place."""
        yield self
        for inner in self.inners:
            yield from inner.node.tree()

    def tree_state(self) -> list[tuple[int, StateVariable]]:
        """The whole tree's state in its saved order, each part with its optimizer's place."""
        found = []
        for place, node in enumerate(self.tree()):
            found += [(place, listed) for listed in node.state_variables()]
        return sorted(found, key=lambda pair: _SECTIONS.get(pair[1].purpose, _OTHER_SECTION))


def is_stepper(node: Node) -> TypeGuard[Stepper]:
    """Whether it is ours. A file that `stepper.py` imports cannot ask `isinstance`."""
    return node.is_ours
