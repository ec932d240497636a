"""The scope in which to make anything that will train with a model."""

import contextlib

from tfa_optreg.protocols import Model
from tfa_optreg.step.backends.base import Scope


def strategy_scope(model: Model) -> Scope:
    strategy = getattr(model, "distribute_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()
