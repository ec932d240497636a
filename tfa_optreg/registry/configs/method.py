"""The method `from_config` of all our optimizers."""

from tfa_optreg import hosts, rules
from tfa_optreg.checks import plain
from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.internals import Ours, blueprint_of, host_of, is_users_subclass
from tfa_optreg.hosts.serialization import CustomObjects
from tfa_optreg.protocols import Config
from tfa_optreg.registry import by_name, calling
from tfa_optreg.registry.configs.parameters import Parameters
from tfa_optreg.registry.configs.reader import Reader


def from_config(cls: type[Ours], config: Config, custom_objects: CustomObjects = None) -> Ours:
    """A new optimizer, without state.

    Args:
        config: What `get_config` gave.
        custom_objects: Your own schedule or optimizer classes that it names, by those names.
    """
    host = host_of(cls)
    has_plain_name = (
        not is_users_subclass(cls) and blueprint_of(cls).rule not in rules.AROUND_OTHERS
    )
    if config == {} and host.is_new_style and has_plain_name:
        # This is how Keras 2 and early Keras 3 make an optimizer from a name like
        # "tfa_optreg>AdamW", which a user may have taken over.
        name = hosts.keras(host.name).library.utils.get_registered_name(cls)
        return by_name.make(name, host.name)
    with serialization.knowing(host, custom_objects):
        arguments = Reader(host.name, is_loading=True).arguments(Parameters([cls]), plain(config))
    calling.refuse_ignored(cls, arguments)
    return cls(**arguments)
