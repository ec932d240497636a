"""The host for Keras 3, on any of its backends, and its facade."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from tfa_optreg import backends, ops, private
from tfa_optreg.hosts import serialization, stock
from tfa_optreg.hosts.base import (
    ApiOptimizer,
    FileSection,
    GradientPairs,
    Minimization,
    classes_in,
    decay_arguments,
)
from tfa_optreg.hosts.facade import request_for
from tfa_optreg.hosts.new_style import NewStyleFacade, NewStyleHost
from tfa_optreg.ops import Array
from tfa_optreg.parts.paths import path_of
from tfa_optreg.private import unconverted
from tfa_optreg.protocols import Config, Gradient, Op, Variable
from tfa_optreg.step import options
from tfa_optreg.step.node import StepRequest
from tfa_optreg.step.packing import as_identifier
from tfa_optreg.step.settings import RATE
from tfa_optreg.step.state import NewVariable, Purpose, StateVariable, stored
from tfa_optreg.step.stepper import Stepper

Base = keras.optimizers.Optimizer

# Only the framework that Keras runs on may be imported.
_mixins: list[type] = []
_outside_tracers: Callable[..., Any] = unconverted
if keras.backend.backend() == "tensorflow":
    from tfa_optreg.hosts.checkpoints import Checkpointed

    _mixins.append(Checkpointed)
elif keras.backend.backend() == "torch":
    from tfa_optreg.backends.torch.backend import untraced

    _outside_tracers = untraced
elif keras.backend.backend() == "jax":
    from tfa_optreg.backends.jax import layouts, padding

_VARIABLES_TAKE_LAYOUT = "layout" in inspect.signature(Base.add_variable).parameters


class Keras3Host(NewStyleHost):
    name = "keras3"
    description = "Keras 3"
    library = keras
    base = Base
    backend = backends.named(keras.backend.backend())
    options = options.ON_EVERY_HOST + options.FROM_KERAS3
    h5_module = "legacy.saving.legacy_h5_format"
    stock_needs = ("_var_key", "_trainable_variables_indices")

    def stock_classes(self) -> dict[str, type]:
        return classes_in(keras.optimizers, Base)

    def name_table(self) -> dict[str, Any]:
        return private.find(keras, "optimizers.ALL_OBJECTS_DICT")

    def apply(self, optimizer: ApiOptimizer, request: StepRequest) -> Op:
        gradients, variables = list(request.gradients), list(request.variables)
        return optimizer.apply(gradients, variables, **decay_arguments(request.only_decayed))

    def gradients(self, optimizer: ApiOptimizer, minimization: Minimization) -> GradientPairs:
        from tfa_optreg.backends.tensorflow.backend import gradients_of

        return gradients_of(*minimization, optimizer.scale_loss)

    def saved_name(self, section: FileSection) -> str | None:
        if not isinstance(section, dict) and not hasattr(section, "attrs"):
            private.require(keras, section, "_h5_entry_group")
        group = getattr(section, "_h5_entry_group", section)
        return getattr(group, "attrs", {}).get("name")

    def sync(self, model: keras.Model | None) -> None:
        if model is None or not self.backend.has_stateless_steps:
            return
        is_inside_step = private.find(keras, private.IN_STATELESS_SCOPE)()
        if not is_inside_step:
            model.jax_state_sync()

    # Variables

    def new_variable(self, wanted: NewVariable) -> Variable:
        optimizer_name, name, initial, shape, dtype, owner, shards_state = wanted
        full_name = name if owner is None else f"{path_of(owner).replace('/', '_')}_{name}"
        # Older versions find a sharding by the name, so a scalar must not be named as its matrix.
        is_like_owner = owner is not None and shape == ops.shape(owner)
        stored_shape, sharding = shape, _sharding_for(shape, owner)
        if shards_state:
            stored_shape, sharding = layouts.divided(shape, layouts.as_sharding(sharding))
        further = {}
        if owner is None:
            further["aggregation"] = "only_first_replica"
        if sharding is not None and _VARIABLES_TAKE_LAYOUT:
            further["layout"] = sharding
        initializer = _Filled(initial if isinstance(initial, int | float) else 0)
        first_name = as_identifier(full_name if is_like_owner else name)
        is_padded = stored_shape != shape
        variable_class = padding.StoredVariable if is_padded else keras.Variable
        variable = variable_class(
            initializer, stored_shape, dtype, trainable=False, name=first_name, **further
        )
        slot = padding.UnpaddedVariable(variable, shape) if is_padded else variable

        variable._name = full_name
        self.rename(slot, f"{optimizer_name}/{full_name}")
        if sharding is not None:
            variable._layout = sharding
        if not isinstance(initial, int | float):
            # The product is a new array, so the slot shares no memory with the weight.
            slot.assign(self.backend.read(initial, dtype) * 1)
        elif sharding is not None and not _VARIABLES_TAKE_LAYOUT:
            variable.assign(variable.value)  # An assignment spreads the value by the sharding.
        return slot

    def rename(self, variable: Variable, path: str) -> None:
        is_plain_attribute = "path" in vars(variable)  # So it is in early versions.
        for each in (variable, stored(variable)):
            setattr(each, "path" if is_plain_attribute else "_path", path)

    # Stock optimizers

    def build_stock(self, optimizer: ApiOptimizer, variables: list[Variable]) -> None:
        if not optimizer.built:
            optimizer.build(variables)

    def stock_state(
        self, optimizer: ApiOptimizer, variables: Sequence[Variable]
    ) -> list[StateVariable]:
        private.require(keras, optimizer, "_learning_rate")
        count, *rest = optimizer.variables
        state = [StateVariable(Purpose.COUNT, "iterations", count)]
        if rest and rest[0] is optimizer._learning_rate:
            state.append(StateVariable(Purpose.RATE, RATE, rest.pop(0)))
        indices = optimizer._trainable_variables_indices if variables else {}
        return state + stock.slots_in_lists(optimizer, rest, variables, indices)


class _Filled(keras.initializers.Initializer):
    """Under a distribution Keras compiles an initializer, so this is one that holds no array."""

    def __init__(self, value: float) -> None:
        self.value = value

    def __call__(self, shape: tuple[int, ...], dtype: str) -> Array:
        return keras.ops.full(shape, int(self.value) if "int" in dtype else self.value, dtype)


def _sharding_for(shape: tuple[int, ...], owner: Variable | None) -> Any:
    """A slot is split over devices along the axes that it shares with its variable."""
    layout = getattr(owner, "_layout", None)
    # JAX's `Format` joins a sharding with an order in memory, which suits one shape and type.
    sharding: Any = getattr(layout, "sharding", layout)
    is_keras_own = isinstance(sharding, keras.distribution.TensorLayout)  # Or it is JAX's own.
    is_on_mesh = is_keras_own or hasattr(sharding, "spec")
    if not is_on_mesh or shape == ops.shape(owner):
        return sharding
    mesh_axes = [*(sharding.axes if is_keras_own else sharding.spec), *[None] * len(shape)]
    sizes = zip(mesh_axes, shape, ops.shape(owner), strict=False)
    kept = [axis if size == owners_size else None for axis, size, owners_size in sizes]
    if is_keras_own:
        return type(sharding)(kept, sharding.device_mesh)
    return type(sharding)(sharding.mesh, type(sharding.spec)(*kept))


HOST = Keras3Host()


class Keras3Facade(NewStyleFacade, *_mixins, Base):  # type: ignore[misc, valid-type]
    _host = HOST
    _keras_uses_trainable_variables = False

    def _start(self, stepper: Stepper, given: Config) -> None:
        self._refuse_v1_graph()
        # `float` is a dummy callable. With a number, Keras would make a rate in the model's type.
        Base.__init__(self, learning_rate=float, name=stepper.name)
        self._adopt(stepper)

    # Stepping

    @_outside_tracers
    def apply(
        self,
        grads: Sequence[Gradient],
        trainable_variables: Iterable[Variable] | None = None,
        *,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> None:
        """Takes a step.

        Args:
            grads: A gradient, or None, for each variable.
            trainable_variables: Defaults to those that the optimizer was built with.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
        """
        self._refuse_v1_graph()
        if trainable_variables is None:
            trainable_variables = self._trainable_variables
        variables = list(trainable_variables)
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        if not variables:
            return
        if not self.built and type(self).build is not Keras3Facade.build:
            with HOST.backend.creating():
                self.build(variables)  # A subclass's own, which may add variables.
        self._internals.stepper.step(
            StepRequest(list(grads), variables, only_decayed=decay_var_list)
        )

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Gradient, Variable]],
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
    ) -> Variable:
        """Takes a step, and returns `iterations`.

        Args:
            grads_and_vars: Pairs of a gradient, or None, and its variable.
            name: Has no effect here. Addons' method took it.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
        """
        request = request_for(list(grads_and_vars))
        self.apply(request.gradients, request.variables, **decay_arguments(decay_var_list))
        return self.iterations

    @unconverted
    def minimize(
        self,
        loss: Array,
        var_list: Any,
        grad_loss: Array = None,
        name: str | None = None,
        decay_var_list: Sequence[Variable] | None = None,
        tape: Any = None,
    ) -> Variable:
        """Computes the gradients and takes a step. It needs the TensorFlow backend.

        Args:
            loss: A function without arguments, or a tensor that `tape` has recorded.
            var_list: The variables, or a function that gives them.
            grad_loss: The gradient with respect to the loss, if that is not 1.
            name: As for `apply_gradients`.
            decay_var_list: If not empty, just these are decayed in this step, even if excluded.
            tape: A `tf.GradientTape`.
        """
        pairs = HOST.gradients(self, Minimization(loss, var_list, grad_loss, tape))
        return self.apply_gradients(pairs, name, decay_var_list)

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's own method, with its arguments: the state, the gradients and the weights."""
        if not self._keras_uses_trainable_variables:
            raise private.missing(keras, "_trainable_variables")
        return super().stateless_apply(*args, **kwargs)

    def build(self, variables: Iterable[Variable]) -> None:
        """Makes the state now, rather than at the first step.

        Args:
            variables: Those to train, in the order in which `apply` will get their gradients.
        """
        variables = list(variables)
        self._internals.stepper.build(variables)
        self._internals.stepper.put_in_order(variables)

    def get_config(self) -> Config:
        """The arguments, as `from_config` takes them."""
        return serialization.with_jit_compile_flag(super().get_config())

    # What Keras's base class keeps as plain attributes, and here the stepper decides

    @property
    def iterations(self) -> Variable:
        """The number of updates so far."""
        if not self._is_started():
            return HOST.tracked_variables(self)[0]
        return self._internals.stepper.iterations

    @iterations.setter
    def iterations(self, variable: Variable) -> None:
        if self._is_started():  # Before that, Keras 3.3's constructor sets it.
            raise AttributeError("iterations cannot be replaced. Use iterations.assign.")

    @property
    def built(self) -> bool:
        """Whether any variable has state yet."""
        return self._has_slots()

    @built.setter
    def built(self, _: bool) -> None:
        pass

    @property
    def _trainable_variables(self) -> list[Variable]:
        return self._internals.stepper.state.unretired_variables() if self._is_started() else []

    @_trainable_variables.setter
    def _trainable_variables(self, _: list[Variable]) -> None:
        # Keras's constructor sets it, which shows that its `stateless_apply` will read it.
        self._keras_uses_trainable_variables = True


HOST.facade = Keras3Facade
