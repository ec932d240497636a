"""Names for optimizers: registering and resolving them, making their classes, and telling Keras."""

from tfa_optreg.registry import built_in as _built_in
from tfa_optreg.registry.create import (
    create_optimizer,
    get_optimizer_instance,
    get_optimizer_instance_v2,
)
from tfa_optreg.registry.names import list_optimizers, temporary_registrations
from tfa_optreg.registry.plugins import import_usr_dir
from tfa_optreg.registry.register import register_optimizer
from tfa_optreg.registry.views import ClassNames

__all__ = [
    "create_optimizer",
    "get_optimizer_instance",
    "get_optimizer_instance_v2",
    "import_usr_dir",
    "list_optimizers",
    "register_optimizer",
    "temporary_registrations",
]

# Estimator's two tables, under the names that its users know.
_OPTIMIZER_CLS_NAMES = ClassNames("v1")
_OPTIMIZER_CLS_NAMES_V2 = ClassNames(None)

_built_in.register()
