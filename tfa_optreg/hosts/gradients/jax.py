"""On JAX, a stateless scope makes the loss a pure function of the variables' values."""

from importlib import import_module

import keras

from tfa_optreg.hosts.gradients.base import (
    Differentiator,
    LossAndGradients,
    LossFunction,
    as_scalar,
    check_float64,
    not_from_variables,
)
from tfa_optreg.hosts.runtimes.jax import JaxRuntime
from tfa_optreg.ops import Array

jax = import_module("jax")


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


class JaxDifferentiator(Differentiator):
    runtime = JaxRuntime()

    def check(self) -> None:
        check_float64(keras, self.variables)

    def with_gradients(self, loss: LossFunction, must_depend: bool = False) -> LossAndGradients:
        variables: list[keras.Variable] = self.variables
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
        if not self.run_eagerly:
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


DIFFERENTIATOR = JaxDifferentiator
