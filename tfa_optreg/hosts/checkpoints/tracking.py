"""The private protocol by which TensorFlow's checkpoints speak to objects."""

import functools

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts import private, problems

Trackable = private.find(tf, "__internal__.tracking.Trackable")

# The name of the one child that holds our state in an eager checkpoint.
STATE_CHILD = "tfa_optreg_state"

# That child's array that says, for each of its link slots, which saved variable it stands for.
LINKS = "links"


def is_exporting() -> bool:
    """Whether a SavedModel is being written."""
    return bool(private.find(tf, "python.saved_model.save_context.in_save_context")())


def saves_natively() -> bool:
    return hosts.in_v1_graph() or is_exporting()


def require_protocol() -> None:
    """Raises unless checkpoints still speak to objects by the names that this folder answers to."""
    probe = Trackable()
    private.require(tf, probe, "_trackable_children", "_lookup_dependency", "_serialize_to_tensors")
    private.require(tf, probe, "_maybe_initialize_trackable", "_handle_deferred_dependencies")
    probe._maybe_initialize_trackable()
    private.require(tf, probe, "_deferred_dependencies", "_update_uid")
    private.require(tf, probe, "_self_unconditional_dependency_names")


@functools.cache
def report_broken_protocol() -> None:
    """A checkpoint with other names would never call us, and leave the state out without a word."""
    try:
        require_protocol()
    except problems.MissingName as problem:
        problems.report(problem)
