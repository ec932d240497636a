"""The kind of optimizer that steps by a rule."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from tfa_optreg import hosts
from tfa_optreg.hosts import evaluation
from tfa_optreg.hosts.base import Hosted
from tfa_optreg.hosts.runtime import path_of
from tfa_optreg.hosts.serialization import library_of
from tfa_optreg.rules.arguments import Patterns, clean, kinds
from tfa_optreg.rules.averages import AveragedOptimizerWrapper
from tfa_optreg.step import step, tasks


class _Exclusions(tuple[str, ...]):
    """`exclude_from_weight_decay` is both an argument, which reads back as patterns, and a method of Keras's."""

    add: Callable[..., None]

    def __call__(self, var_list: Iterable[Any] | None = None, var_names: Patterns = None) -> None:
        self.add(var_list, var_names)


class RuleOptimizer(Hosted):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self._has("for_training") and self._host != "v1":
            evaluation.follow_fit(self._host)

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: dict[str, Any] | None = None) -> Any:
        """A new optimizer with the arguments that `get_config` gave."""
        if config == {} and cls._host in ("keras2", "keras3") and "_rule_class" in vars(cls):
            # This is how Keras 2 and early Keras 3 make an optimizer from a name like "tfa_optreg>AdamW".
            return hosts.create_by_name(library_of(cls._host).utils.get_registered_name(cls), host=cls._host)
        return super().from_config(config, custom_objects)

    def _take_step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        gradients = self._runtime.combined(gradients, self._ledger.settings.options.loss_scale_factor, aggregate)
        items = self._with_gradients(gradients, variables)
        if decayed:
            chosen = set(map(self._runtime.key, decayed))
            for key, item in items.items():
                items[key] = dataclasses.replace(item, recipe=dataclasses.replace(item.recipe, decays=key in chosen))
        counter = self.iterations
        return self._on_steps(items.values(), lambda local, pick: local.apply(pick(counter)))

    def _assign_averages(self, variables: list[Any]) -> Any:
        items = self._items_of(variables)
        if self._ledger.settings.options.use_ema:
            recipe = tasks.Recipe(AveragedOptimizerWrapper())
            items = [tasks.Item(recipe, item.variable, {"average": item.option_slots[step.EMA]}) for item in items]
        return self._run(tasks.to_evaluation, items)

    @property
    def learning_rate(self) -> Any:
        """The rate: its variable if it is a number, else its present value."""
        if not self._has_ledger():
            raise AttributeError("learning_rate")
        if "learning_rate" not in kinds(self._rule_class):
            return 1.0  # Keras's callbacks log every optimizer's rate.
        rate = self._argument("learning_rate")
        if not callable(rate) or self._host in ("legacy", "v1"):
            return rate
        return step.current(rate, self._runtime.engine(self._ledger.settings.options).read(self.iterations))

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if "learning_rate" not in kinds(self._rule_class):
            raise AttributeError(f"{type(self).__name__} has no learning rate to set.")
        self._set_argument("learning_rate", value)

    lr = learning_rate

    @property
    def skipped_steps(self) -> Any:
        """How many steps `skip_nonfinite` has skipped."""
        return self._ledger.shared.get(step.SKIPPED_STEPS, 0)

    @property
    def exclude_from_weight_decay(self) -> Any:
        """The patterns. Call it, with `var_list` or `var_names`, to exclude more before the first step."""
        exclusions = _Exclusions(self._argument("exclude_from_weight_decay"))
        exclusions.add = self._exclude
        return exclusions

    @exclude_from_weight_decay.setter
    def exclude_from_weight_decay(self, patterns: Patterns) -> None:
        self._set_argument("exclude_from_weight_decay", patterns)

    def _exclude(self, variables: Iterable[Any] | None, patterns: Patterns) -> None:
        if self._ledger.stepped:
            raise ValueError("exclude_from_weight_decay() can only be called before the first step.")
        chosen = {self._runtime.key(variable): path_of(variable) for variable in variables or ()}
        self.exclude_from_weight_decay += clean("var_names", patterns, Patterns)
        self._ledger.undecayed.update(chosen)
        self._replan()
