"""What the keras2 and legacy hosts have in common, since they belong to one library."""

from types import ModuleType

import tensorflow as tf

from tfa_optreg import hosts
from tfa_optreg.hosts.keras_host import KerasHost
from tfa_optreg.hosts.runtimes.tensorflow import TensorFlowRuntime
from tfa_optreg.protocols import Config, Model, Variable
from tfa_optreg.step.storage.packing import as_identifier


class Keras2LibraryHost(KerasHost):
    library = hosts.keras2_library()
    runtime = TensorFlowRuntime()
    weights_keep_order = False

    def stock_namespace(self, config: Config) -> ModuleType:
        # Keras 2 marks the configs of its newer classes, and those of older files have no mark.
        is_legacy = config.get("is_legacy_optimizer", True)
        return self.library.optimizers.legacy if is_legacy else self.library.optimizers

    def weights_of(self, model: Model) -> list[Variable]:
        """A model lists its trainable weights first, so they are sorted by their layers."""
        indices: dict[int, int] = {}
        for index, layer in enumerate(self.layers(model)):
            if layer.built:
                indices |= {id(weight): index for weight in layer.weights}  # Inner layers win.
        return sorted(model.weights, key=lambda weight: indices.get(id(weight), 0))

    def rename(self, variable: tf.Variable, path: str) -> None:
        for copy in getattr(variable, "values", [variable]):
            copy._handle_name = f"{as_identifier(path)}:0"
