from dataclasses import dataclass

from tfa_optreg.rules.base import Rule


@dataclass(frozen=True)
class MultiOptimizer(Rule):
    """Trains each group of layers with an optimizer of its own.

    `optimizers_and_layers` lists pairs of an optimizer and a layer, a model or a list of layers.
    Every trained variable must be in exactly one group.

    Howard and Ruder, 2018, https://arxiv.org/abs/1801.06146
    """
