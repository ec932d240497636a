"""An optimizer's arguments as they were given, and what they mean for each variable."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from tfa_optreg import ops
from tfa_optreg.rules.arguments import Chosen, Path, kinds, matches, selecting, varying
from tfa_optreg.rules.base import Follower, Rule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.step import storage
from tfa_optreg.step.options import Options
from tfa_optreg.step.tasks import Recipe
from tfa_optreg.step.values import is_function, takes_step


@dataclasses.dataclass(frozen=True)
class Settings:
    """A rule and the options. A rule's own field takes the place of an option of the same name.

    Attributes:
        undecayed: The variables given to Keras's method `exclude_from_weight_decay`.
        decay_follows_rate: False under Addons' decay extension.
    """

    rule: Rule
    options: Options
    undecayed: tuple[Any, ...] = ()
    decay_follows_rate: bool = True

    @classmethod
    def of(cls, rule_class: type[Rule], values: dict[str, Any], **more: Any) -> "Settings":
        own = kinds(rule_class)
        rule = rule_class(**{name: values[name] for name in own})
        # A rule that declares the exclusions only gives them a place in its signature.
        names = [
            name
            for name in kinds(Options)
            if name not in own or name == "exclude_from_weight_decay"
        ]
        options = Options(
            **{
                name: getattr(rule, name) if name in own else values[name]
                for name in names
                if name in values
            }
        )
        if options.lazy_update and not rule.supports_lazy:
            raise ValueError(
                f"{rule_class.__name__} needs whole variables, so lazy_update must be False."
            )
        if options.decay and "learning_rate" not in own:
            raise ValueError(
                f"{rule_class.__name__} has no learning rate to decay. Received: decay={options.decay}"
            )
        for slot in rule.shared_slots():
            if slot.shape or slot.axes or slot.initial == "weight":
                raise ValueError(
                    f"A shared slot is one number, but {rule_class.__name__} has {slot}."
                )
        return cls(rule, options, **more)

    def values(self) -> dict[str, Any]:
        return {
            name: getattr(part, name)
            for part in (self.options, self.rule)
            for name in kinds(type(part))
        }

    def replaced(self, **changes: Any) -> "Settings":
        fresh = self.of(type(self.rule), self.values() | changes)
        return dataclasses.replace(self, rule=fresh.rule, options=fresh.options)

    def warn_about(self, name: str, is_saved: bool) -> None:
        """`is_saved` says whether the host ever writes a config."""
        value = self.values()[name]
        is_zero = value is None or (isinstance(value, float) and not value)
        messages = [self.rule._doubt(name)]
        if name in self.rule._options_without_effect and not is_zero:
            messages.append(
                f"{name} has no effect on {type(self.rule).__name__}. Received: {value!r}"
            )
        parts = [factor for _, factor in value] if name == "lr_multipliers" else [value]
        if is_saved and (name in self.varying() or name == "lr_multipliers"):
            messages += [_saving_problem(name, part) for part in parts if is_function(part)]
        for message in filter(None, messages):
            warnings.warn(message, stacklevel=2)

    def varying(self) -> list[str]:
        """The arguments that may change from step to step."""
        own = [name for name in varying(type(self.rule)) if getattr(self.rule, name) is not None]
        is_driver = isinstance(self.rule, Follower | MultiOptimizer)
        return own + [
            name
            for name in varying(Options)
            if name not in kinds(type(self.rule)) and not is_driver
        ]

    def selectors(self) -> dict[str, list[str | Chosen]]:
        """Every pattern and selection, by its argument's name."""
        values, names = self.values(), selecting(Options) + selecting(type(self.rule))
        found = {
            name: [part[0] if isinstance(part, tuple) else part for part in values[name]]
            for name in names
        }
        return found | {"var_list": list(self.undecayed)}

    def with_selectors(self, change: Callable[[Any], Any]) -> "Settings":
        """The same, with `change` applied to every pattern and selection."""

        def changed(part: Any) -> Any:
            return (change(part[0]), part[1]) if isinstance(part, tuple) else change(part)

        values = self.values()
        changes = {
            name: tuple(map(changed, values[name])) for name in self.selectors() if name in values
        }
        return dataclasses.replace(
            self.replaced(**changes), undecayed=tuple(map(change, self.undecayed))
        )

    def rule_for(self, path: str, shape: tuple[int, ...]) -> Rule:
        rule = self.rule._with(variable_shape=shape).for_variable(path, shape)
        return rule._with(
            variable_shape=shape
        )  # `dataclasses.replace` in `for_variable` would lose it.

    def factor(self, path: Path) -> Any:
        """A variable's multiplier, or None if it has none."""
        factor = next(
            (
                factor
                for selector, factor in self.options.lr_multipliers
                if matches([selector], path)
            ),
            1.0,
        )
        return None if isinstance(factor, float) and factor == 1 else factor

    def recipe(self, path: Path, variable: Any) -> Recipe:
        rule, options = self.rule_for(path, ops.shape(variable)), self.options
        return Recipe(
            rule,
            decays=not matches(options.exclude_from_weight_decay + self.undecayed, path),
            decay_follows_rate=self.decay_follows_rate,
            is_scaled=self.factor(path) is not None,
            clips_value=bool(options.clipvalue),
            clips_norm=bool(options.clipnorm),
            stored=storage.plan(rule.slots(), ops.shape(variable), options.state_dtype),
            rounds=options.stochastic_rounding and ops.dtype(variable) in ("float16", "bfloat16"),
        )


def _saving_problem(name: str, function: Any) -> str | None:
    if not takes_step(function):
        return f"{name} is a callable, so a saved model will hold only its value at that time."
    try:
        function.get_config()
    except (AttributeError, NotImplementedError):
        return f"{name} has no get_config, so a model with this optimizer cannot be saved. Use a schedule class."
    return None
