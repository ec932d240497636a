"""The checks that every kind of stepper makes before a step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfa_optreg import ops
from tfa_optreg.parts.paths import path_of
from tfa_optreg.parts.selectors import Selector, flattened
from tfa_optreg.protocols import Variable
from tfa_optreg.step import doubts
from tfa_optreg.step.doubts import Doubt
from tfa_optreg.step.node import StepRequest

if TYPE_CHECKING:
    from tfa_optreg.step.stepper import Stepper


def checked(stepper: Stepper, request: StepRequest) -> StepRequest:
    """The request without the variables that have no gradient.

    Raises if that leaves none, or if any optimizer of the tree would take a wrong step.
    """
    backend = stepper.backend
    gradients, variables, missing = [], [], []
    for gradient, variable in zip(request.gradients, request.variables, strict=True):
        if gradient is None:
            missing.append(path_of(variable))
        else:
            gradients.append(gradient)
            variables.append(variable)
    if not variables:
        raise ValueError(f"No gradients provided for any variable: {missing}.")
    if len(set(map(backend.key, variables))) < len(variables):
        raise ValueError("A variable is listed twice. Sum its gradients and list it once.")
    check_tree(stepper)
    if missing:
        message = f"Gradients do not exist for {missing}. Does the loss depend on them?"
        stepper.warn_once(str(missing), message)
    if not backend.has_lazy_steps and any(map(backend.is_sparse, gradients)):
        pairs = zip(gradients, variables, strict=True)
        _refuse_lazy(stepper, [each for gradient, each in pairs if backend.is_sparse(gradient)])
    gradients = [backend.gradient_for_step(gradient) for gradient in gradients]
    return request._replace(gradients=gradients, variables=variables)


def _refuse_lazy(root: Stepper, with_sparse_gradients: Sequence[Variable]) -> None:
    for stepper in root.steppers():
        for param in stepper.state.trained(with_sparse_gradients):
            if param.options.lazy_update:
                raise ValueError(
                    "lazy_update needs the TensorFlow backend. Here a sparse gradient would update "
                    f"every row of {param.path}. To accept that, pass lazy_update=False."
                )


def check_tree(root: Stepper) -> None:
    """Raises if the next step would be wrong, or would ignore an argument. It needs the variables.

    It asks all optimizers at once, because one group would step before the next has been asked.
    """
    for stepper in root.steppers():  # Each time, because a distribution may be set at any time.
        if stepper.settings.options.shard_state is True:
            _check_state_is_sharded(stepper)
    if root.state.is_empty() or (root.has_stepped and not root.has_news):
        return
    for stepper in root.steppers():
        params = stepper.state.trained()
        sharded = [each.variable for each in params if root.backend.is_shard(each.variable)]
        if sharded:
            doubts.check_shards(stepper.settings, stepper.paths(sharded), root.backend)
    if not root.is_inner:  # An inner one sees only its share of the variables.
        _check_selectors(root)
    root.surroundings.note_step()
    root.has_news = False


def _check_state_is_sharded(stepper: Stepper) -> None:
    """Not at the build, so that a file opens wherever it is loaded."""
    backend = stepper.backend
    for param in stepper.state.trained():
        if param.shards_state or not backend.has_other_devices(param.variable):
            continue
        is_on_mesh = backend.name == "jax" and backend.device_count(param.variable) > 1
        cause = "is not on such a distribution's mesh"
        if is_on_mesh and ops.dtype(param.variable) == "float64":
            cause = "is float64, whose parts JAX would round to float32"
        raise ValueError(
            "shard_state=True needs KERAS_BACKEND=jax, and a model that was made after "
            "keras.distribution.set_distribution(keras.distribution.DataParallel()) or with a "
            f"ModelParallel. Here {param.path} {cause}. To keep the whole state on each device, "
            "set shard_state=False, on the inner_optimizer if there is a LossScaleOptimizer. "
            'state_dtype="int8" makes it smaller everywhere.'
        )


def _check_selectors(root: Stepper) -> None:
    """Not before the first step, since until then more models and variables may come."""
    steppers = root.steppers()
    if root.has_stepped and all(_accepts(each, each.selectors()) for each in steppers):
        return
    found = doubts_about(root)
    refusals = [doubt.message for doubt in found if doubt.refuses is not None]
    models = root.surroundings.models()
    awaits_a_model = len(models) > 1 and not all(map(root.host.weights_so_far, models))
    if refusals and not awaits_a_model:
        raise ValueError(refusals[0])
    if refusals:  # The check comes again with that model's variables.
        return
    for doubt in found:
        root.warn_once(doubt.message, doubt.message)
    for stepper in steppers:
        stepper.surroundings.accepted = list(flattened(stepper.selectors()))


def doubts_about(root: Stepper) -> list[Doubt]:
    """What of the tree's selectors and transforms has no effect on the known variables."""
    steppers = root.steppers()
    steppers = [each for each in steppers if each.choices() or each.settings.options.transforms]
    if not steppers:
        return []
    models = root.surroundings.models()
    in_models = [each for model in models for each in root.host.weights_so_far(model)]
    known = [*root.state.unretired_variables(), *in_models]
    variables = list({root.backend.key(variable): variable for variable in known}.values())
    paths_by_stepper = {stepper: stepper.paths(variables) for stepper in steppers}

    # What a MultiOptimizer passes on to every group need choose something in only one.
    in_use: set[tuple[str, str]] = set()
    for stepper, paths in paths_by_stepper.items():
        own = [path for path in paths if _may_train(root, stepper, path.variable)]
        for choice in stepper.choices():
            in_use |= choice.parts_in_use(own)

    found = []
    for stepper, paths in paths_by_stepper.items():
        own_doubts = doubts.empty_choices(stepper.choices(), in_use, paths)
        for doubt in [*own_doubts, *stepper.further_doubts(paths)]:
            is_excused = doubt.refuses is not None and _accepts(stepper, [doubt.refuses])
            found.append(Doubt(doubt.message) if is_excused else doubt)
    return list(dict.fromkeys(found))


def _may_train(root: Stepper, stepper: Stepper, variable: Variable) -> bool:
    """False only for a variable of another group."""
    return stepper.state.has(variable) or not root.state.has(variable)


def _accepts(stepper: Stepper, selectors: Sequence[Selector]) -> bool:
    """Whether they have been trained with, perhaps by the run that saved the config."""
    surroundings = stepper.surroundings
    if surroundings.saved_paths().are_checked:  # It has met no variable since it was loaded.
        return True
    return all(part in surroundings.accepted for part in flattened(selectors))
