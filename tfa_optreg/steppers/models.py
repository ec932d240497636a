"""What a tree of steppers is told when a model takes it."""

from tfa_optreg.protocols import Model
from tfa_optreg.steppers.base import Stepper


def attach(root: Stepper, model: Model, may_have_changed: bool = False) -> None:
    """`may_have_changed` is for `compile`, before which a known model may get other layers."""
    for stepper in root.steppers():
        is_another = stepper.surroundings.model() is not model
        stepper.surroundings.attach(model)
        if is_another or may_have_changed:
            stepper.reread_model()


def retire_frozen(root: Stepper, model: Model) -> None:
    """Retires the variables that the model does not train, until they next get a gradient."""
    for stepper in root.steppers():
        if model.built and not stepper.state.is_empty():
            stepper.state.retire_all_but(model.trainable_variables)


def follow_jit_compile(root: Stepper, model_refuses_xla: bool) -> None:
    """A model's `jit_compile=False` turns ours off too, until it is compiled without that.

    An optimizer that asks for native loops keeps them.
    """
    for stepper in root.steppers():
        is_on = stepper.settings.options.jit_compile
        if is_on == "native":
            continue
        turns_off = model_refuses_xla and is_on
        turns_on_again = not (model_refuses_xla or is_on) and stepper.surroundings.model_refused_xla
        if turns_off or turns_on_again:
            stepper.arguments.replace_fixed(stepper.settings.replaced(jit_compile=turns_on_again))
            stepper.surroundings.model_refused_xla = turns_off
