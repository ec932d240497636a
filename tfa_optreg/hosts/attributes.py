"""An optimizer's arguments as its attributes, which can be read and set."""

from collections.abc import Iterable

from tfa_optreg.hosts.internals import Ours, stepper_of, synced_stepper_of
from tfa_optreg.protocols import Value, Variable, is_variable
from tfa_optreg.selectors import LayerClass, Predicate, Selection, Selector
from tfa_optreg.settings.settings import RATE
from tfa_optreg.steppers.base import Stepper

_EXCLUSIONS = "exclude_from_weight_decay"


def for_argument(name: str) -> property:
    """Before an optimizer is started, it is the API's own constructor that reads and sets these."""

    def read(optimizer: Ours) -> Value:
        if not optimizer._is_started():
            if name == RATE:
                raise AttributeError(name)
            return None
        value = synced_stepper_of(optimizer).get(name)
        if name == "lr_multipliers":
            return {_as_given(selector): factor for selector, factor in value}
        if name == "overrides":
            return [(_as_given(selector), dict(arguments)) for selector, arguments in value]
        return value

    def write(optimizer: Ours, value: Value) -> None:
        if optimizer._is_started():
            synced_stepper_of(optimizer).set(name, value)

    getter = _Exclusions.of if name == _EXCLUSIONS else read
    return property(getter, write, doc=getter.__doc__ or f"The argument `{name}`.")


def _as_given(selector: Selector) -> object:
    """A layer, a class or a function as itself. Whatever this gives can be a key of a dict."""
    if isinstance(selector, Predicate):
        return selector.function
    if isinstance(selector, LayerClass):
        return selector.cls or selector
    if not isinstance(selector, Selection) or len(selector.holders) != 1:
        return selector
    (holder,) = selector.holders
    return selector if is_variable(holder) else holder


class _Exclusions(tuple[Selector, ...]):
    """`exclude_from_weight_decay` is an argument that reads as its patterns, and also a method."""

    _stepper: Stepper

    @classmethod
    def of(cls, optimizer: Ours) -> "_Exclusions":
        """The patterns. Call it, with `var_list` or `var_names`, to exclude more before a step."""
        stepper = stepper_of(optimizer)
        patterns = stepper.get(_EXCLUSIONS)
        # A stock optimizer inside a wrapper has only the method.
        exclusions = cls(patterns if isinstance(patterns, tuple | list) else ())
        exclusions._stepper = stepper
        return exclusions

    def __call__(self, var_list: Iterable[Variable] | None = None, var_names: Value = None) -> None:
        """Excludes more variables from weight decay, as Keras's method does.

        Args:
            var_list: The variables themselves.
            var_names: Patterns that are searched in the variables' paths.
        """
        self._stepper.exclude_from_decay(list(var_list or ()), var_names)
