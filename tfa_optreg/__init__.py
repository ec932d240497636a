"""Optimizers for TensorFlow and Keras. After this import, `model.compile(optimizer="Novograd")` works."""

from tfa_optreg import callbacks, ops, optimizers, registry
from tfa_optreg.ops import Array
from tfa_optreg.registry import (
    create_optimizer,
    get_optimizer_instance,
    get_optimizer_instance_v2,
    import_usr_dir,
    list_optimizers,
    register_optimizer,
    temporary_registrations,
)
from tfa_optreg.registry import plugins as _plugins
from tfa_optreg.registry import publish as _publish
from tfa_optreg.rules.arguments import Fraction, Rate
from tfa_optreg.rules.base import Rule, Slot, State

__version__ = "0.1.0"

__all__ = [
    "Array",
    "Fraction",
    "Rate",
    "Rule",
    "Slot",
    "State",
    "callbacks",
    "create_optimizer",
    "get_optimizer_instance",
    "get_optimizer_instance_v2",
    "import_usr_dir",
    "list_optimizers",
    "ops",
    "optimizers",
    "register_optimizer",
    "registry",
    "temporary_registrations",
]

# Last, because plug-ins import this module.
_publish.start()
_plugins.load_entry_points()
