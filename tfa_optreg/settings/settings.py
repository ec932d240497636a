"""`Settings`: an optimizer's arguments as they were given."""

import dataclasses
from collections.abc import Callable, Mapping

from tfa_optreg import fields, ops
from tfa_optreg.protocols import Config, Value, Variable, Varying
from tfa_optreg.rules.base import Rule, WrapperRule
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.selectors import Selector, VariablePath, matches
from tfa_optreg.settings import own_arguments
from tfa_optreg.step.formula import Formula
from tfa_optreg.step.operand import Treatment
from tfa_optreg.step.options import Options
from tfa_optreg.step.storage import packing

RATE = "learning_rate"


@dataclasses.dataclass(frozen=True)
class Settings:
    """A rule and the options. A rule's own field takes the place of an option of the same name.

    Attributes:
        undecayed: Selections of the variables given to the method `exclude_from_weight_decay`.
        decay_follows_rate: False under Addons' decay extension.
    """

    rule: Rule
    options: Options
    undecayed: tuple[Selector, ...] = ()
    decay_follows_rate: bool = True

    @classmethod
    def of(cls, rule_class: type[Rule], arguments: Mapping[str, Value]) -> "Settings":
        """Takes what it knows of these arguments, and raises if any of that is not valid."""
        own_names = fields.annotations(rule_class)
        rule = rule_class(**{name: arguments[name] for name in own_names})
        option_names = [name for name in fields.annotations(Options) if name not in own_names]
        options = {name: arguments[name] for name in option_names if name in arguments}
        if "exclude_from_weight_decay" in own_names:
            # A rule declares this only for its place in the signature. The option does the work.
            options["exclude_from_weight_decay"] = fields.values(rule)["exclude_from_weight_decay"]
        settings = cls(rule, Options(**options))
        settings._check_rule_against_options()
        return settings

    def _check_rule_against_options(self) -> None:
        rule_name = type(self.rule).__name__
        if self.options.lazy_update and not self.rule.supports_lazy:
            raise ValueError(f"{rule_name} needs whole variables, so lazy_update must be False.")
        if self.options.decay and RATE not in fields.annotations(type(self.rule)):
            raise ValueError(
                f"{rule_name} has no learning rate to decay. Received: decay={self.options.decay}"
            )
        for slot in self.rule.shared_slots():
            if slot.shape or slot.axes or slot.initial == "weight":
                raise ValueError(f"A shared slot is one number, but {rule_name} has {slot}.")

    def values(self) -> Config:
        return fields.values(self.options) | fields.values(self.rule)

    def replaced(self, **changes: Value) -> "Settings":
        """The same with other values for some arguments, which are checked."""
        fresh = self.of(type(self.rule), self.values() | changes)
        return dataclasses.replace(self, rule=fresh.rule, options=fresh.options)

    def varying(self) -> list[str]:
        """The arguments that may change from step to step."""
        rule_class = type(self.rule)
        own = [name for name in fields.varying(rule_class) if getattr(self.rule, name) is not None]
        if isinstance(self.rule, WrapperRule | MultiOptimizer):
            return own  # Their inner optimizers have the options.
        own_names = fields.annotations(rule_class)
        return own + [name for name in fields.varying(Options) if name not in own_names]

    # Selectors

    def selectors(self) -> dict[str, list[Selector]]:
        """Every selector, by the name of its argument."""
        values = self.values()
        found = {name: list(map(_selector_in, values[name])) for name in self._selecting()}
        return found | {"var_list": list(self.undecayed)}

    def with_selectors(self, change: Callable[[Selector], Selector]) -> "Settings":
        """The same, with `change` applied to every selector."""

        def changed(part: Selector | tuple[Selector, Value]) -> Selector | tuple[Selector, Value]:
            return (change(part[0]), part[1]) if isinstance(part, tuple) else change(part)

        values = self.values()
        changes = {name: tuple(map(changed, values[name])) for name in self._selecting()}
        undecayed = tuple(map(change, self.undecayed))
        return dataclasses.replace(self.replaced(**changes), undecayed=undecayed)

    def _selecting(self) -> list[str]:
        return list(dict.fromkeys(fields.selecting(Options) + fields.selecting(type(self.rule))))

    # What the arguments mean for one variable

    def treatment(self, path: VariablePath, variable: Variable) -> Treatment:
        return Treatment(
            formula=self.formula(path, variable),
            multiplier=self._multiplier(path),
            own_arguments=own_arguments.find(self.rule, path, ops.shape(variable)),
            is_lazy=self.options.lazy_update,
        )

    def formula(self, path: VariablePath, variable: Variable) -> Formula:
        options = self.options
        shape = ops.shape(variable)
        rule = self.rule_for(path, shape)
        has_16_bits = ops.dtype(variable) in ("float16", "bfloat16")
        return Formula(
            rule,
            decays=not matches(options.exclude_from_weight_decay + self.undecayed, path),
            decay_follows_rate=self.decay_follows_rate,
            has_multiplier=self._multiplier(path) is not None,
            clips_value=bool(options.clipvalue),
            clips_norm=bool(options.clipnorm),
            packings=packing.for_slots(rule.slots(), shape, options.state_dtype),
            rounds_at_random=options.stochastic_rounding and has_16_bits,
        )

    def rule_for(self, path: str, shape: tuple[int, ...]) -> Rule:
        rule = fields.unchecked_copy(self.rule, variable_shape=shape).for_variable(path, shape)
        # Again, because `dataclasses.replace` in `for_variable` would have lost it.
        return fields.unchecked_copy(rule, variable_shape=shape)

    def _multiplier(self, path: VariablePath) -> Varying:
        """None for a variable whose rate is not scaled."""
        for selector, factor in self.options.lr_multipliers:
            if matches([selector], path):
                is_one = isinstance(factor, float) and factor == 1
                return None if is_one else factor
        return None


def _selector_in(part: Selector | tuple[Selector, Value]) -> Selector:
    """An argument that chooses variables lists either selectors, or pairs that begin with one."""
    return part[0] if isinstance(part, tuple) else part
