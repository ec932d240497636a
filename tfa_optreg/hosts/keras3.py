"""The host for Keras 3, on any backend."""

import inspect
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras

from tfa_optreg import ops
from tfa_optreg.core.node import Entry, Role
from tfa_optreg.core.runtime import Runtime, path_of
from tfa_optreg.core.signatures import COMMON_OPTIONS, KERAS3_OPTIONS
from tfa_optreg.core.stepper import Stepper
from tfa_optreg.hosts import private
from tfa_optreg.hosts.facade import StoredFacade
from tfa_optreg.hosts.host import IN_STATELESS_SCOPE, KerasHost, classes_in, unconverted
from tfa_optreg.hosts.stock import listed_slots
from tfa_optreg.step.storage import identifier

Base = keras.optimizers.Optimizer

_as_step: Any = unconverted
_mixins: list[type] = []
if keras.backend.backend() == "tensorflow":
    from tfa_optreg.hosts.checkpoints import Checkpointed
    from tfa_optreg.hosts.tensorflow_runtime import TensorFlowRuntime

    _mixins.append(Checkpointed)
    _runtime: Runtime = TensorFlowRuntime()
elif keras.backend.backend() == "torch":
    from tfa_optreg.hosts.torch_runtime import TorchRuntime, untraced

    _as_step, _runtime = untraced, TorchRuntime()
else:
    from tfa_optreg.hosts.jax_runtime import JaxRuntime

    _runtime = JaxRuntime()


class _Filled(keras.initializers.Initializer):
    """Under a distribution Keras compiles an initializer's `__call__`, so this is an object that holds no array."""

    def __init__(self, value: float) -> None:
        self.value = value

    def __call__(self, shape: tuple[int, ...], dtype: str) -> Any:
        return keras.ops.full(shape, int(self.value) if "int" in dtype else self.value, dtype)


class Keras3(KerasHost):
    name, description, library, base, runtime = "keras3", "Keras 3", keras, Base, _runtime
    h5_module = "legacy.saving.legacy_h5_format"
    options = COMMON_OPTIONS + KERAS3_OPTIONS
    stock_needs = ("_var_key", "_trainable_variables_indices")

    def stock(self) -> dict[str, type]:
        return classes_in(keras.optimizers, Base)

    def names(self) -> dict[str, Any]:
        return private.find(keras, "optimizers.ALL_OBJECTS_DICT")

    def new_variable(
        self,
        optimizer: str,
        name: str,
        initial: Any,
        shape: tuple[int, ...],
        dtype: str,
        owner: Any = None,
    ) -> Any:
        is_number, layout = isinstance(initial, int | float), _layout(owner, shape)
        full_name = name if owner is None else f"{path_of(owner).replace('/', '_')}_{name}"
        # Older versions look a layout up by the path, which must not make a scalar look like its matrix.
        variable = keras.Variable(
            _Filled(initial if is_number else 0),
            shape,
            dtype,
            trainable=False,
            name=identifier(full_name if owner is None or shape == ops.shape(owner) else name),
            **({"aggregation": "only_first_replica"} if owner is None else {}),
            **({"layout": layout} if layout is not None and _TAKES_LAYOUT else {}),
        )
        variable._name = full_name
        self.rename(variable, f"{optimizer}/{full_name}")
        if layout is not None:
            variable._layout = layout
        if not is_number:
            variable.assign(self.runtime.engine().read(initial, dtype) * 1)
        elif layout is not None and not _TAKES_LAYOUT:
            variable.assign(variable.value)
        return variable

    def rename(self, variable: Any, path: str) -> None:
        setattr(
            variable, "path" if "path" in vars(variable) else "_path", path
        )  # A plain attribute in early versions.

    def build_stock(self, optimizer: Any, variables: list[Any]) -> None:
        if not optimizer.built:
            optimizer.build(variables)

    def stock_entries(self, optimizer: Any, variables: Sequence[Any]) -> list[Entry]:
        private.require(keras, optimizer, "_learning_rate")
        count, *rest = optimizer.variables
        rate = (
            [Entry(Role.RATE, "learning_rate", rest.pop(0))]
            if rest and rest[0] is optimizer._learning_rate
            else []
        )
        slots = listed_slots(
            optimizer, rest, variables, optimizer._trainable_variables_indices if variables else {}
        )
        return [Entry(Role.COUNT, "iterations", count), *rate, *slots]

    def apply(
        self,
        optimizer: Any,
        gradients: list[Any],
        variables: list[Any],
        aggregate: bool,
        **more: Any,
    ) -> Any:
        return optimizer.apply(gradients, variables, **more)

    def gradients(
        self, optimizer: Any, loss: Any, variables: Any, grad_loss: Any, tape: Any
    ) -> list[tuple[Any, Any]]:
        from tfa_optreg.hosts.tensorflow_runtime import gradients_of

        return gradients_of(loss, variables, grad_loss, tape, optimizer.scale_loss)

    def sync(self, model: Any) -> None:
        if (
            self.runtime.is_stateless
            and model is not None
            and not private.find(keras, IN_STATELESS_SCOPE)()
        ):
            model.jax_state_sync()


_TAKES_LAYOUT = "layout" in inspect.signature(Base.add_variable).parameters


def _layout(owner: Any, shape: tuple[int, ...]) -> Any:
    """A slot is split over devices along the axes that it shares with its variable."""
    layout = getattr(owner, "_layout", None)
    if layout is None or shape == ops.shape(owner):
        return layout
    is_backend = not isinstance(layout, keras.distribution.TensorLayout)
    axes = [*(layout.spec if is_backend else layout.axes), *[None] * len(shape)]
    kept = [
        axis if size == whole else None
        for axis, size, whole in zip(axes, shape, ops.shape(owner), strict=False)
    ]
    return (
        type(layout)(layout.mesh, type(layout.spec)(*kept))
        if is_backend
        else type(layout)(kept, layout.device_mesh)
    )


HOST = Keras3()


class Optimizer(StoredFacade, *_mixins, Base):  # type: ignore[misc, valid-type]
    _host = HOST
    _keras_uses_trainable_variables = False

    def _start(self, name: str, given: dict[str, Any], make_stepper: Callable[[], Stepper]) -> None:
        self._refuse_v1_graph()
        # A callable keeps Keras from making a rate variable, which it would give the model's precision.
        Base.__init__(self, learning_rate=float, name=name)
        self._adopt(make_stepper())

    @property
    def iterations(self) -> Any:
        """The number of updates so far."""
        return (
            self._parts.stepper.iterations
            if self._is_started()
            else HOST.tracked_variables(self)[0]
        )

    @iterations.setter
    def iterations(self, variable: Any) -> None:
        if self._is_started():  # Keras 3.3's constructor sets it by this name.
            raise AttributeError("iterations cannot be replaced. Use iterations.assign.")

    @property
    def built(self) -> bool:
        return self._is_started() and bool(self._parts.stepper.state.items)

    @property
    def _trainable_variables(self) -> list[Any]:
        return (
            [item.variable for item in self._parts.stepper.unretired()]
            if self._is_started()
            else []
        )

    @_trainable_variables.setter
    def _trainable_variables(self, _: Any) -> None:
        self._keras_uses_trainable_variables = (
            True  # Keras's constructor sets this, as long as Keras uses it.
        )

    # Keras sets this as a plain attribute, but here the state decides.
    built = built.setter(lambda self, _: None)  # type: ignore[attr-defined]

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # Keras 3's `.h5` loader drops the key "jit_compile".
        return config if config.get("jit_compile", True) else {**config, "without_xla": True}

    def _is_stock_store(self, store: Any) -> bool:
        """A stock optimizer's state can have our shapes in another order, but the file has its automatic name."""
        if not isinstance(store, dict) and not hasattr(store, "attrs"):
            private.require(keras, store, "_h5_entry_group")
        saved = getattr(getattr(store, "_h5_entry_group", store), "attrs", {}).get(
            "name", self.name
        )
        spelled = re.sub(r"_\d+$", "", saved)
        is_automatic = spelled.islower() or spelled == "SGD"
        return bool(
            saved != self.name
            and is_automatic
            and spelled.replace("_", "").lower() in map(str.lower, HOST.stock())
        )

    def stateless_apply(self, *args: Any, **kwargs: Any) -> Any:
        """Keras's method, which takes the variables from `_trainable_variables`."""
        if not self._keras_uses_trainable_variables:
            raise private.MissingName(keras, "_trainable_variables")
        return super().stateless_apply(*args, **kwargs)

    def build(self, variables: Iterable[Any]) -> None:
        """Makes the state for these variables."""
        variables = list(variables)
        self._parts.loader.build(variables)
        self._parts.stepper.put_in_order(variables)

    def _build_for_subclass(self, variables: list[Any]) -> None:
        if not self.built and type(self).build is not Optimizer.build:
            with HOST.runtime.creating():
                self.build(variables)

    @_as_step
    def apply(
        self, grads: Sequence[Any], trainable_variables: Any = None, *, decay_var_list: Any = None
    ) -> None:
        """Takes a step. The variables default to those that the optimizer was built with."""
        self._refuse_v1_graph()
        variables = list(
            self._trainable_variables if trainable_variables is None else trainable_variables
        )
        if len(grads) != len(variables):
            raise ValueError(f"Received {len(grads)} gradients for {len(variables)} variables.")
        if variables:
            self._build_for_subclass(variables)
            self._apply(zip(grads, variables, strict=True), decayed=decay_var_list)

    @unconverted
    def apply_gradients(
        self,
        grads_and_vars: Iterable[tuple[Any, Any]],
        name: str | None = None,
        decay_var_list: Any = None,
    ) -> Any:
        """Takes a step. `decay_var_list`, if given, lists the only variables to decay in it."""
        pairs, more = (
            list(grads_and_vars),
            {"decay_var_list": decay_var_list} if decay_var_list else {},
        )
        self.apply([pair[0] for pair in pairs], [pair[1] for pair in pairs], **more)
        return self.iterations

    @unconverted
    def minimize(
        self,
        loss: Any,
        var_list: Any,
        grad_loss: Any = None,
        name: str | None = None,
        decay_var_list: Any = None,
        tape: Any = None,
    ) -> Any:
        """Takes a step down `loss`: a function, or a tensor that `tape` recorded. Needs TensorFlow."""
        return self.apply_gradients(
            HOST.gradients(self, loss, var_list, grad_loss, tape), name, decay_var_list
        )


HOST.facade = Optimizer
