"""The kind of optimizer that gives each group of layers an optimizer of its own."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from tfa_optreg.hosts import serialization
from tfa_optreg.hosts.runtime import Pick, path_of
from tfa_optreg.hosts.serialization import as_numpy
from tfa_optreg.hosts.wrappers import Driver
from tfa_optreg.rules.arguments import Number
from tfa_optreg.step.step import Step


@dataclasses.dataclass
class _Groups:
    layers: list[list[Any]]
    paths: list[list[str]]
    saved_order: list[int]  # Each variable's group, from a config: layers may get other names when reloaded.
    chosen: dict[Hashable, int] = dataclasses.field(default_factory=dict)
    proportions: list[float] = dataclasses.field(default_factory=list)


class _Rate(float):
    """A number that Keras 2's callbacks can assign to, as they would to a variable."""

    dtype = np.dtype("float32")
    assign: Any

    def numpy(self) -> np.float32:
        return np.float32(self)


def _weights(layers: Any) -> list[Any]:
    return [weight for layer in (layers if isinstance(layers, list | tuple) else [layers]) for weight in layer.weights]


class Multi(Driver):
    _first_parameters = tuple(
        inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None)
        for name in ("optimizers_and_layers", "optimizer_specs")
    )

    def _inner_optimizers(self, given: dict[str, Any]) -> list[Any]:
        pairs, specs = given["optimizers_and_layers"], given["optimizer_specs"]
        if (pairs is None) == (specs is None):
            raise RuntimeError("Give exactly one of optimizers_and_layers and optimizer_specs.")
        specs = [{"optimizer": optimizer, "layers": layers} for optimizer, layers in pairs] if specs is None else specs
        if not specs:
            raise ValueError("MultiOptimizer needs at least one optimizer.")
        for spec in specs:
            _weights(spec.get("layers", []))
        positions = {position: index for index, spec in enumerate(specs) for position in spec.get("positions", ())}
        given["groups"] = _Groups(
            [spec.get("layers", []) for spec in specs],
            [[path.removesuffix(":0") for path in spec.get("weights", ())] for spec in specs],
            [index for _, index in sorted(positions.items())],
        )
        inners = [self._accept(spec["optimizer"]) for spec in specs]
        if len(set(map(id, inners))) < len(inners):
            raise ValueError("Each group needs an optimizer of its own. List the layers that share one together.")
        if any(getattr(inner, "loss_scale_factor", None) for inner in inners):
            raise ValueError("Groups share one loss, so none can have a loss_scale_factor. Use a LossScaleOptimizer.")
        return inners

    def _start(self, given: dict[str, Any]) -> None:
        super()._start(given)
        self._groups = given["groups"]

    def _hold_values(self) -> None:
        if hasattr(self, "_track_trackable"):
            for index, inner in enumerate(self._ledger.inners):
                self._track_trackable(inner, f"optimizer_{index}")

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        """An entry for `optimizer_specs`, from built layers."""
        return {"optimizer": optimizer, "weights": [path_of(weight) for weight in _weights(layers_or_model)]}

    @classmethod
    def maybe_initialize_optimizer_spec(cls, optimizer_spec: dict[str, Any]) -> dict[str, Any]:
        """The entry with its optimizer made, if it was still a config."""
        return serialization.decode_all(cls._host, optimizer_spec, None)

    def __getattr__(self, name: str) -> Any:
        # No property, because Keras would find the inner optimizers there and save them twice.
        if name == "optimizer_specs" and self._has_ledger():
            return self._specs()
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _specs(self) -> list[dict[str, Any]]:
        groups = zip(self._ledger.inners, self._groups.layers, self._groups.paths, strict=True)
        return [
            {"optimizer": inner, "weights": paths + [path_of(weight) for weight in _weights(layers)]}
            for inner, layers, paths in groups
        ]

    def get_config(self) -> dict[str, Any]:
        order = [self._groups.chosen[key] for key in self._ledger.items] or self._groups.saved_order
        specs = [
            {
                **spec,
                "optimizer": self._serialized(spec["optimizer"]),
                "positions": [p for p, i in enumerate(order) if i == index],
            }
            for index, spec in enumerate(self._specs())
        ]
        return {"name": self._name_in_config(), "optimizer_specs": specs}

    def _shares(self, variables: list[Any]) -> list[tuple[Any, list[Any]]]:
        groups, key = self._groups, self._runtime.key
        if not groups.chosen and len(groups.saved_order) == len(variables):
            groups.chosen = dict(zip(map(key, variables), groups.saved_order, strict=True))
        if new := [variable for variable in variables if key(variable) not in groups.chosen]:
            members = [set(map(key, _weights(layers))) for layers in groups.layers]
            groups.chosen |= {key(variable): self._group_of(variable, members) for variable in new}
        inners = enumerate(self._ledger.inners)
        return [(inner, [v for v in variables if groups.chosen[key(v)] == index]) for index, inner in inners]

    def _group_of(self, variable: Any, members: list[set[Hashable]]) -> int:
        path, key = path_of(variable), self._runtime.key(variable)
        found = [index for index, paths in enumerate(self._groups.paths) if key in members[index] or path in paths]
        if len(found) != 1:
            problem = f"is in groups {found}" if found else "is in no group; add its layer to one, or freeze it"
            raise ValueError(f"MultiOptimizer needs each variable in exactly one group, but {path} {problem}.")
        return found[0]

    def _head(self) -> list[Any]:
        return [self.iterations, *super()._head()]

    def _take_step(self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any) -> Any:
        read, counter = self._runtime.engine(self._ledger.settings.options).read, self.iterations

        def inner_steps() -> Any:
            return sum(read(inner.iterations) for inner in self._ledger.inners)

        def count(local: Step, pick: Pick) -> None:
            local.engine.when(inner_steps() > before, lambda: local.engine.increment(pick(counter)))

        gradient_of = dict(zip(map(self._runtime.key, variables), gradients, strict=True))
        result = before = inner_steps()
        for inner, share in self._shares(variables):
            if share:
                with self._runtime.after(result):
                    own = [gradient_of[self._runtime.key(variable)] for variable in share]
                    result = self._inner_step(inner, own, share, aggregate, decayed)
        with self._runtime.after(result):
            return self._on_steps(self._items_of(variables[:1]), count)

    def _rates(self) -> list[float]:
        rates = [(inner.learning_rate, inner.iterations) for inner in self._ledger.inners]
        return [float(as_numpy(rate(count) if callable(rate) else rate)) for rate, count in rates]

    @property
    def learning_rate(self) -> Any:
        """The first rate among the groups that is not zero. Setting it scales all of them in proportion."""
        if not self._has_ledger():
            raise AttributeError("learning_rate")
        rate = _Rate(next(filter(None, self._rates()), 0.0))
        rate.assign = lambda value: setattr(self, "learning_rate", value)
        return rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        value, rates = Number(0).clean("learning_rate", value), self._rates()
        if fixed := [
            type(inner).__name__ for inner in self._ledger.inners if not hasattr(inner.learning_rate, "assign")
        ]:
            raise TypeError(f"The groups' rates cannot be set, because {fixed[0]} has a schedule or no rate.")
        if any(rates):  # Remembered, so that a warm-up from zero keeps them.
            self._groups.proportions = [rate / next(filter(None, rates)) for rate in rates]
        for inner, proportion in zip(self._ledger.inners, self._groups.proportions or [1.0] * len(rates), strict=True):
            inner.learning_rate = value * proportion

    lr = learning_rate

    @property
    def skipped_steps(self) -> Any:
        """The steps that the groups have skipped, added up. Each group decides for itself."""
        return sum(int(as_numpy(getattr(inner, "skipped_steps", 0))) for inner in self._ledger.inners)

    def exclude_from_weight_decay(self, var_list: Iterable[Any] | None = None, var_names: Any = None) -> None:
        """Excludes variables from every group's weight decay."""
        variables = list(var_list or ())
        for inner in self._ledger.inners:
            inner.exclude_from_weight_decay(var_list=variables, var_names=var_names)
