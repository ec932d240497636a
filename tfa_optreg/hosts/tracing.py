"""The `tf.function` that is being traced. Other backends have none, and import no TensorFlow."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from tfa_optreg.hosts import private

# A creator with this priority runs after a strategy's, and before a tf.function's.
_AFTER_THE_STRATEGY = 75


def present_graph() -> Any:
    """None in eager code. A tensor of one graph is out of reach of any other."""
    tf: Any = sys.modules.get("tensorflow")
    if tf is None or tf.executing_eagerly():
        return None
    return tf.compat.v1.get_default_graph()


def ask_for_second_trace() -> None:
    """TensorFlow redoes a first trace that makes a variable. Keras 2 hides its own from it."""
    tf: Any = sys.modules["tensorflow"]
    graph = present_graph()

    def create(next_creator: Callable[..., Any], **arguments: Any) -> Any:
        # A replica's copy would start from the first one's, and then the first trace would be run.
        return next_creator(**arguments | {"initial_value": 0.0})

    private.require(tf, graph, "_variable_creator_scope")
    creating = graph._variable_creator_scope(create, priority=_AFTER_THE_STRATEGY)
    with creating, contextlib.suppress(ValueError):  # Any later trace refuses a variable.
        graph.add_to_collection("tfa_optreg", tf.Variable(0.0))  # This keeps it alive.
