"""The methods that SAM's class has beyond a wrapper's, for users' own loops."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

from tfa_optreg.hosts.internals import stepper_of
from tfa_optreg.interfaces.host import StepRequest
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Gradient, Model, Variable
from tfa_optreg.training.sam import passes


class SamMethods:
    @contextlib.contextmanager
    def perturbed(
        self: Any, gradients: Sequence[Gradient], model: Model | Iterable[Variable]
    ) -> Iterator[None]:
        """A context in which to compute the gradients again. Apply those after it has ended.

        The weights come back exactly, and so do the model's metrics and batch norm's statistics.
        A stateful RNN starts from the states that the first pass started from.

        Args:
            gradients: Those of the first pass, or None, for each variable. They may be scaled.
            model: The model whose `trainable_variables` they belong to, or a list of variables.
                With a list, only a model that was compiled with this optimizer keeps its
                statistics.
        """
        if hasattr(model, "trainable_variables"):
            model = cast(Model, model)
            variables = list(model.trainable_variables)
            known_model: Model | None = model
        else:
            variables = list(cast(Iterable[Variable], model))
            known_model = stepper_of(self).surroundings.model()
        at_start = None if known_model is None else passes.start_of_first_pass(known_model)
        request = StepRequest(list(gradients), variables)
        with passes.second_pass(self, request, known_model, at_start):
            yield


class StatelessSamMethods(SamMethods):
    def stateless_perturb(
        self: Any,
        optimizer_variables: Sequence[Array],
        grads: Sequence[Gradient],
        trainable_variables: Sequence[Array],
    ) -> list[Array]:
        """The weights at which to compute the gradients again, before `stateless_apply`.

        Args:
            optimizer_variables: The values of `variables`.
            grads: Those of the first pass. They may be scaled.
            trainable_variables: The values of the variables that it was built with.
        """
        variables = stepper_of(self).state.unretired_variables()
        if len(variables) != len(trainable_variables):
            raise ValueError(
                f"Received {len(trainable_variables)} weights, but this SAM was built with "
                f"{len(variables)}. Call optimizer.build(model.trainable_variables) first."
            )
        state = list(zip(self.variables, optimizer_variables, strict=True))
        weights = list(zip(variables, trainable_variables, strict=True))
        return passes.perturbed_values(self, state, weights, grads)
