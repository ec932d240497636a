from dataclasses import dataclass

from tfa_optreg.rules.base import Rule


@dataclass(frozen=True)
class MultiOptimizer(Rule):
    """Trains each group of layers with an optimizer of its own.

    `optimizers_and_layers` lists pairs of an optimizer and a layer, a model, a variable, a pattern or a list
    of these. No variable may be in two groups. One in no group goes to the optimizer `default`, and
    without that it is an error. `global_clipnorm` limits the joint norm of all groups' gradients.

    Howard and Ruder, 2018, https://arxiv.org/abs/1801.06146
    """
