"""Names for optimizers: registering and resolving them, making their classes, and telling Keras.

Each file imports only those that are listed before it:

    calling           calls a class or a factory, and checks its arguments
    names             the table of names, and what a name gives on a host
    configs           the reader of configs
    config_files      JSON and YAML
    decoupled_decay   Addons' extension, which gives any class a decay
    classes           makes optimizer classes
    schedules         makes schedule classes
    register          fills the table
    create            `create_optimizer` and Estimator's resolvers
    publish           keeps the names in Keras's and Estimator's tables
    recipes           `recipe`
"""

from tfa_optreg.registry import register as _register
from tfa_optreg.registry.create import (
    create_optimizer,
    get_optimizer_instance,
    get_optimizer_instance_v2,
)
from tfa_optreg.registry.names import list_optimizers, temporary_registrations
from tfa_optreg.registry.publish import ClassNames
from tfa_optreg.registry.register import import_usr_dir, register_optimizer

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

_register.register_built_in()
