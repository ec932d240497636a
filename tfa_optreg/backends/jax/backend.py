"""The backend for JAX, and for any other framework of Keras 3 whose arrays cannot change."""

import contextlib
import contextvars
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import keras
import numpy as np

from tfa_optreg import ops, private
from tfa_optreg.backends.base import (
    Backend,
    LossAndGradients,
    LossFunction,
    Sampler,
    as_scalar,
    check_float64,
    not_from_variables,
    sound_alarm,
)
from tfa_optreg.ops import Array
from tfa_optreg.ops.libraries import is_traced_by_jax
from tfa_optreg.parts.calls import Call, Operation, Spec, Tensor, Trace, leaves
from tfa_optreg.parts.layers import Branch
from tfa_optreg.protocols import Gradient, Variable
from tfa_optreg.step import fits
from tfa_optreg.step.formula import Numbers
from tfa_optreg.step.param import Param
from tfa_optreg.step.stacks import StackedEngine
from tfa_optreg.step.state import stored
from tfa_optreg.step.step import CompiledCode, Engine, Step
from tfa_optreg.step.stepper import Stepper

_IS_JAX = keras.backend.backend() == "jax"
if _IS_JAX:
    from tfa_optreg.backends.jax import layouts, padding, rounds

_MAY_MULTIPLY = re.compile(r"dot_|conv_|solve|callback|pallas")

# A larger matrix gains nothing in a stack.
_MOST_WEIGHTS_TO_STACK = 2**15

# That of all the calls of `when` in progress.
_condition: contextvars.ContextVar[Array] = contextvars.ContextVar("condition", default=None)


class JaxBackend(Backend):
    """A traced branch cannot assign. So `when` always runs its action, and `assign` chooses."""

    name = "jax"
    alarms_when_compiled = False
    has_stateless_steps = True
    when_skips_work = False

    def engines(self, jit_compile: bool | str, compiled_code: CompiledCode) -> list[Engine]:
        if not _IS_JAX:
            return []
        return [StackedEngine(import_module("jax").vmap, _suits_stack)]

    # Inside a step

    def _convert(self, value: Array, dtype: str | None = None) -> Array:
        return keras.ops.convert_to_tensor(value, dtype)

    def assign(self, variable: Variable, value: Array) -> None:
        condition = _condition.get()
        if condition is not None:
            value = ops.where(condition, value, self.read(variable))
        variable.assign(value)

    def when(self, condition: Array, action: Callable[[], object]) -> None:
        if not is_traced_by_jax(condition):
            super().when(condition, action)
            return
        outer = _condition.get()
        token = _condition.set(condition if outer is None else outer & condition)
        try:
            action()
        finally:
            _condition.reset(token)

    def alarm(self, condition: Array, message: str, is_error: bool) -> None:
        if not is_traced_by_jax(condition):
            super().alarm(condition, message, is_error)
        elif is_error and not fits.is_in_watched_step():
            # This slows every step. Keras's own loops are watched from outside instead.
            sound = functools.partial(sound_alarm, message, is_error)
            ops.cond(condition, lambda: import_module("jax").debug.callback(sound), lambda: None)

    # Several devices

    def device_count(self, variable: Variable) -> int:
        sharding = _sharding_of(variable)
        return 1 if sharding is None else int(sharding.mesh.size)

    def has_other_devices(self, variable: keras.Variable) -> bool:
        """A loop of the user's may have put its value, or only the batch, on a mesh."""
        distribution = keras.distribution.distribution()
        if distribution is not None and distribution.device_mesh.devices.size > 1:
            return True
        sharding = getattr(getattr(variable.value, "aval", None), "sharding", None)
        return sharding is not None and bool(sharding.mesh.size > 1)

    def can_shard_state(self, variable: Variable) -> bool:
        return self.device_count(variable) > 1 and layouts.keeps_type_in_parts(variable)

    def shape_on_device(self, variable: Variable) -> tuple[int, ...]:
        shape, sharding = ops.shape(stored(variable)), _sharding_of(variable)
        return shape if sharding is None else tuple(sharding.shard_shape(shape))

    def update_in_rounds(
        self, step: Step, params: Sequence[Param], numbers: Numbers
    ) -> Sequence[Param]:
        if not _IS_JAX:
            return params
        condition = _condition.get()
        return rounds.update_in_rounds(step, params, numbers, condition is None or condition)

    @contextlib.contextmanager
    def stepping(self, root: Stepper, gradients: Sequence[Gradient]) -> Iterator[None]:
        yield
        if _IS_JAX and not root.is_inner:  # Once, so that a wrapper need not gather the weights.
            params = [param for each in root.steppers() for param in each.state.trained()]
            sharded = [param for param in params if param.shards_state]
            for param in sharded:
                slots = [*param.slots.values(), *param.option_slots.values()]
                layouts.keep_in_place([param.variable, *slots])

    # Outside a step

    def is_eager(self) -> bool:
        is_stateless = private.find(keras, private.IN_STATELESS_SCOPE)()
        return not is_stateless and not is_traced_by_jax(keras.ops.zeros(()) + 1)

    def numpy(self, value: Array) -> np.ndarray:
        if _IS_JAX and isinstance(padded := stored(value), padding.StoredVariable):
            return padding.cropped(self.numpy(padded.value), padded.own_shape)
        array = value.value if isinstance(value, keras.Variable) else value
        is_all_here = getattr(array, "is_fully_addressable", True)
        if is_all_here or getattr(array, "is_fully_replicated", True):
            return super().numpy(value)
        # Other processes hold parts of it. They run the same program, and so make this call too.
        multihost = import_module("jax.experimental.multihost_utils")
        return np.array(multihost.process_allgather(array, tiled=True))

    def set_value(self, variable: Variable, value: Array) -> None:
        is_plain = isinstance(value, np.ndarray | np.generic | int | float)
        is_on_mesh = _sharding_of(variable) is not None
        if is_plain and is_on_mesh and layouts.keeps_type_in_parts(variable):
            layouts.assign_in_parts(variable, np.asarray(value, ops.dtype(variable)))
        else:
            variable.assign(value)

    def sampler(
        self, variables: Sequence[keras.Variable], sample: Callable[[Array], Array]
    ) -> Sampler | None:
        jax = import_module("jax")
        if jax.device_count() > 1:  # One program might gather all sharded weights at once.
            return None
        rows = jax.jit(lambda values: jax.numpy.stack([sample(value) for value in values]))
        return lambda: np.array(rows([variable.value for variable in variables]))

    def is_sparse(self, gradient: Gradient) -> bool:
        return hasattr(gradient, "todense")

    def gradient_for_step(self, gradient: Gradient) -> Gradient:
        return gradient.todense() if self.is_sparse(gradient) else gradient

    # Tracing and differentiating a model

    def trace(
        self, library: ModuleType, branch: Branch, call: Call, specs: Sequence[Spec]
    ) -> Trace:
        jax = import_module("jax")
        # During `fit` no variable holds a value, so those that are no weights need a stand-in too.
        weights = list(branch.variables.values())
        weight_ids = set(map(id, weights))
        others = [each for each in branch.layer.variables if id(each) not in weight_ids]
        variables = weights + others

        def forward(tensors: list[Array], values: list[Array]) -> list[Array]:
            with library.StatelessScope(list(zip(variables, values, strict=True))):
                return call.run(branch.layer, tensors)

        def abstract(like: Any) -> Array:
            return jax.ShapeDtypeStruct(tuple(like.shape), like.dtype)

        traced = jax.make_jaxpr(forward)(list(map(abstract, specs)), list(map(abstract, variables)))
        program = traced.jaxpr
        operations = [
            Operation(
                _described(equation.invars), _described(equation.outvars), _multiplies(equation)
            )
            for equation in program.eqns
        ]
        arguments = _described(program.invars)
        entering = dict(zip(branch.variables, arguments[len(specs) :], strict=False))
        return Trace(arguments[: len(specs)], entering, operations, _described(program.outvars))

    def check_can_differentiate(self, variables: Sequence[Variable]) -> None:
        check_float64(keras, variables)

    def with_gradients(
        self,
        loss: LossFunction,
        variables: Sequence[keras.Variable],
        run_eagerly: bool,
        must_depend: bool = False,
    ) -> LossAndGradients:
        jax = import_module("jax")
        # Seeds move on, as on the other backends, so that a random loss shows itself as one.
        seeds: dict[int, keras.Variable] = {}

        def pure_loss(
            values: list[Array], seed_values: list[Array], *arguments: Array
        ) -> tuple[Array, list[Array]]:
            mapping = zip([*variables, *seeds.values()], [*values, *seed_values], strict=True)
            with _Scope(list(mapping)) as scope:
                value = as_scalar(loss(*arguments))
            if must_depend and scope.used.isdisjoint(map(id, variables)):
                raise not_from_variables()
            seeds.update(scope.seeds)
            return value, list(map(scope.get_current_value, seeds.values()))

        differentiated = jax.value_and_grad(pure_loss, has_aux=True)
        if not run_eagerly:
            differentiated = jax.jit(differentiated)

        def evaluate(*arguments: Array) -> tuple[Array, list[Array]]:
            values = [variable.value for variable in variables]
            seed_values = [seed.value for seed in seeds.values()]
            # Variables that the loss makes, such as its metrics', get their values at the end of
            # the outermost scope. That must be outside the trace.
            with keras.StatelessScope():
                (value, next_seeds), gradients = differentiated(values, seed_values, *arguments)
            for seed, next_seed in zip(seeds.values(), next_seeds, strict=True):
                seed.assign(next_seed)
            return value, gradients

        return evaluate


class _Scope(keras.StatelessScope):
    """It notes what the loss does with variables.

    Attributes:
        used: The ids of the variables that have been read.
        seeds: By their ids, the generators' states that have been drawn from.
    """

    def __init__(self, mapping: list[tuple[keras.Variable, Array]]) -> None:
        super().__init__(mapping, collect_losses=True, initialize_variables=False)
        self.used: set[int] = set()
        self.seeds: dict[int, keras.Variable] = {}

    def get_current_value(self, variable: keras.Variable) -> Array:
        """`model.losses` asks this for each regularized weight, and fails on an answer of None."""
        self.used.add(id(variable))
        value = super().get_current_value(variable)
        return getattr(variable, "_value", None) if value is None else value

    def add_update(self, update: tuple[keras.Variable, Array]) -> None:
        variable, _ = update
        if variable.dtype == "uint32":
            self.seeds[id(variable)] = variable
        super().add_update(update)


def _sharding_of(variable: Variable) -> Any:
    return layouts.sharding_of(variable) if _IS_JAX else None


def _suits_stack(weight: Array) -> bool:
    """With several devices, a stack might gather weights that are sharded in different ways."""
    return bool(weight.size <= _MOST_WEIGHTS_TO_STACK and import_module("jax").device_count() == 1)


def _multiplies(equation: Any) -> bool:
    """A jitted function or a loop has its own equations in a parameter."""
    if _MAY_MULTIPLY.search(equation.primitive.name):
        return True
    inner = [getattr(part, "eqns", ()) for part in leaves(equation.params)]
    return any(map(_multiplies, itertools.chain(*inner)))


def _described(values: Sequence[Any]) -> list[Tensor]:
    return [Tensor.of(id(value), getattr(value.aval, "dtype", "")) for value in values]


BACKEND = JaxBackend()
