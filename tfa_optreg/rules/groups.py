from dataclasses import dataclass

from tfa_optreg.rules.base import Rule


@dataclass(frozen=True)
class MultiOptimizer(Rule):
    """Trains each group of layers with an optimizer of its own.

    No variable may be in two groups.

    Howard and Ruder, 2018, https://arxiv.org/abs/1801.06146

    Args:
        optimizers_and_layers: Pairs of an optimizer and its group: any selector, such as a
            layer, a pattern or "@embeddings".
        optimizer_specs: The groups in Addons' form, as dicts from `create_optimizer_spec`. Give
            either this or `optimizers_and_layers`.
        default: The optimizer for variables in no group. Without it, such a variable is an error.
        global_clipnorm: The limit on the joint norm of all groups' gradients.
    """
