"""What all our optimizers do: hold arguments and state, and hand them to the step."""

import contextlib
import inspect
import numbers
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from tfa_optreg import ops
from tfa_optreg.core import deciders, selections
from tfa_optreg.core.arguments import RATE, Arguments
from tfa_optreg.core.node import Entry, Inner, Node, Role
from tfa_optreg.core.runtime import Pick, Platform, path_of
from tfa_optreg.core.settings import Settings
from tfa_optreg.core.state import Layout, State, shared_slots, sum_plan
from tfa_optreg.rules.arguments import Chosen, Path, kinds, matches
from tfa_optreg.rules.base import defines
from tfa_optreg.step import storage, tasks
from tfa_optreg.step.step import EMA, SKIPS_IN_A_ROW, Step
from tfa_optreg.step.tasks import COUNT, STREAM, Item
from tfa_optreg.step.values import is_schedule


class Stepper(Node):
    """A subclass supplies `_step`, which is one step with gradients that are all present.

    Attributes:
        has_stepped: Whether a step has run or been traced, after which only variables can carry a change.
        totals: The variables in which steps are measured, while they are.
        saved_listing: From a config, until the variables are known. See `selections`.
        added: Gives the variables that a subclass of the optimizer has added.
    """

    hidden: tuple[
        str, ...
    ] = ()  # Attributes that `get` serves, but that Keras must not find by `dir`.

    def __init__(
        self, settings: Settings, platform: Platform, name: str, inners: Sequence[Inner] = ()
    ) -> None:
        self.kind, self.name, self.inners = type(settings.rule).__name__, name, inners
        self.platform, self.runtime = platform, platform.runtime
        self.arguments, self.state = Arguments(settings, platform, name), State(platform, name)
        self.has_stepped = self.is_inner = self._model_refuses_xla = False
        self.saved_listing = selections.Listing()
        self.added: Callable[[], list[Any]] = list
        self._model: Callable[[], Any] = lambda: None
        self._retired: set[Hashable] = set()
        self._warned: set[str] = set()
        self.totals: dict[str, Any] = {}
        self._kernels: dict[Any, Any] = {}
        for node in self.ours()[1:]:
            node.is_inner = True

    @property
    def settings(self) -> Settings:
        return self.arguments.settings

    @property
    def iterations(self) -> Any:
        return self.state.iterations

    def count_in(self, variable: Any) -> None:
        """Counts steps in the caller's variable, as Estimators ask."""
        if self.state.items or (self.state.count is not None and not self.platform.lists_rate()):
            raise RuntimeError(
                "iterations cannot be replaced once it is in use. Use iterations.assign."
            )
        self.state.count = variable

    def ours(self) -> list["Stepper"]:
        """This optimizer and the inner ones that are ours."""
        return [node for node in self.tree() if isinstance(node, Stepper)]

    def has(self, method: str) -> bool:
        return defines(self.settings.rule, method)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, stacklevel=2)

    # The model

    @property
    def model(self) -> Any:
        """The Keras model that holds this optimizer, if that is known."""
        return self._model()

    def attach(self, model: Any, retire: bool = False) -> None:
        """With `retire`, variables that the model does not train count as frozen until they get a gradient."""
        for node in self.ours():
            node._model = weakref.ref(model)
            if retire and node.state.items and model.built:
                node._retired = node.state.items.keys() - set(
                    map(self.runtime.key, model.trainable_variables)
                )

    def refuse_xla(self, refuses: bool) -> None:
        """Follows a model's `jit_compile=False`, until it is compiled without."""
        for node in self.ours():
            if refuses == node.settings.options.jit_compile and (
                refuses or node._model_refuses_xla
            ):
                node.arguments.settings, node._model_refuses_xla = (
                    node.settings.replaced(jit_compile=not refuses),
                    refuses,
                )

    def rename(self, name: str) -> None:
        for entry in self.entries():
            self.platform.rename(
                entry.variable, path_of(entry.variable).replace(self.name, name, 1)
            )
        self.name = self.state.name = self.arguments.name = name

    def known_variables(self, more: Iterable[Any] = ()) -> list[Any]:
        """The model's variables, frozen ones too, or else all that this optimizer has met."""
        in_model = self.platform.weights_of(self.model) if self._has_built_model() else []
        chosen = [
            v
            for selector in self.selectors()
            if isinstance(selector, Chosen)
            for v in selector.variables()
        ]
        found = [*in_model, *(item.variable for item in self.unretired()), *more, *chosen]
        return list({self.runtime.key(v): v for v in found if hasattr(v, "assign")}.values())

    def _has_built_model(self) -> bool:
        return self.model is not None and bool(self.model.built)

    def unretired(self) -> list[Item]:
        return [item for key, item in self.state.items.items() if key not in self._retired]

    def trained(self, variables: Iterable[Any] | None = None) -> list[Item]:
        """The items that are not frozen: all, or those of the given variables."""
        keys = (
            None
            if variables is None
            else {self.runtime.key(v) for v in variables if hasattr(v, "assign")}
        )
        return [
            item
            for key, item in self.state.items.items()
            if key not in self._retired
            and getattr(item.variable, "trainable", True)
            and (keys is None or key in keys)
        ]

    # Arguments

    def get(self, name: str) -> Any:
        def assign(value: Any) -> Any:
            is_number = isinstance(value, numbers.Real | np.ndarray)
            return self.set(name, value) if is_number else self.arguments.adjust(name, value)

        return self.arguments.get(name, assign)

    def set(self, name: str, value: Any) -> Any:
        settings = self.settings.replaced(**{name: value})
        old, new = self.arguments.present(name), settings.values()[name]
        if new is old or (
            isinstance(new, float | int | str | tuple) and type(new) is type(old) and new == old
        ):
            return None
        settings.warn_about(name, self.platform.saves_configs)
        # A callback may set a rate or a momentum at every batch, which must not cost a look at each variable.
        keeps_plans = name in self.settings.varying() and _is_same_kind(
            name, self.settings.values()[name], new
        )
        if self.has_stepped and self.arguments.can_adjust(name, new):
            if self._may_decide_slots(name) and not keeps_plans:
                self._check_state(settings, name, value, may_spare=True)
            return self.arguments.adjust(name, new)
        if self.has_stepped:
            raise AttributeError(
                f"{name} cannot be changed after the first step to {value!r}, because a traced step would not follow. "
                "Rates, decays and momentum coefficients can be set to a number. For the rest, make a new optimizer."
            )
        if keeps_plans:
            return self.arguments.configure(settings, name)
        self._check_state(settings, name, value)
        self.arguments.configure(settings, name)
        return self.replan()

    def _may_decide_slots(self, name: str) -> bool:
        """Whether a rule's slots may depend on this argument, as on a momentum."""
        return name != RATE and name in kinds(type(self.settings.rule))

    def inner_arguments(self) -> frozenset[str]:
        """The further attributes that `get` and `set` pass on."""
        return frozenset()

    def given_rate(self) -> Any:
        return self.arguments.present(RATE) if RATE in self.settings.values() else None

    def rate_decay(self) -> float:
        return self.settings.options.decay

    def _check_state(
        self, settings: Settings, name: str, value: Any, may_spare: bool = False
    ) -> None:
        variables = [item.variable for item in self.state.items.values()]
        for variable, path in zip(variables, self._paths(variables, settings), strict=True):
            new, old = (
                {*layout.own.items(), *layout.added.items(), *shared_slots(side), layout.is_random}
                for side in (settings, self.settings)
                for layout in [Layout.of(side, variable, path)]
            )
            if new != old and not (
                may_spare and not value
            ):  # A momentum that becomes 0 keeps its slot.
                raise AttributeError(
                    f"{name}={value!r} needs other state than this optimizer was built with."
                )

    def replan(self) -> None:
        self.state.replan(
            self.settings, self._paths([item.variable for item in self.state.items.values()])
        )

    def selectors(self) -> list[str | Chosen]:
        return [selector for found in self.settings.selectors().values() for selector in found]

    def _paths(self, variables: Sequence[Any], settings: Settings | None = None) -> list[Path]:
        found = (s for part in (settings or self.settings).selectors().values() for s in part)
        selectors = dict.fromkeys(s for s in (*found, *self.selectors()) if isinstance(s, Chosen))
        members = {
            selector: set(map(self.runtime.key, selector.variables())) for selector in selectors
        }
        paths = [Path(path_of(variable)) for variable in variables]
        asks = self.model is not None and self.has("for_variable")
        layers = self.platform.layer_classes(self.model) if asks else {}
        for path, key in zip(paths, map(self.runtime.key, variables), strict=True):
            path.layer = layers.get(key)
            path.chosen_by = frozenset(
                selector for selector, keys in members.items() if key in keys
            )
        return paths

    def _resolve_config(self, new: Sequence[Any]) -> None:
        """Gives a config's selectors their meaning, now that there are variables."""
        listing, self.saved_listing = self.saved_listing, selections.Listing()
        if listing.in_model_order is None and self.platform.weights_keep_order:
            listing = listing._replace(in_model_order=True)
        automatic = self.platform.automatic_names(self.model) if self._has_built_model() else None
        self._resolve(selections.resolver(listing, self.known_variables(new), automatic))

    def listing(self, known: Sequence[Any]) -> selections.Listing:
        """The paths that a config's selections refer to."""
        if self.saved_listing.paths:
            return self.saved_listing
        in_model_order = self._has_built_model()
        goes_without_saying = in_model_order and self.platform.weights_keep_order
        return selections.Listing(
            tuple(map(path_of, known)), None if goes_without_saying else in_model_order
        )

    def _resolve(self, resolver: Callable[[Any], Any]) -> None:
        self.arguments.settings = self.settings.with_selectors(resolver)

    def config(self) -> dict[str, Any]:
        """The present arguments, and what their selections need in order to survive."""
        known = self.known_variables() if self.selectors() and not self.saved_listing.paths else []

        def saved(value: Any) -> Any:
            is_list = isinstance(value, tuple)
            return (
                [saved(part) for part in value]
                if is_list
                else selections.saved(value, known, self.runtime.key)
            )

        config = {name: saved(self.arguments.present(name)) for name in self.settings.values()}
        undecayed = (
            {selections.UNDECAYED: saved(self.settings.undecayed)}
            if self.settings.undecayed
            else {}
        )
        return config | undecayed | self.listing(known).config()

    def config_of(self, signature: inspect.Signature) -> dict[str, Any]:
        """`config`, without the options that a class with this signature does not take."""
        return {
            n: v
            for n, v in self.config().items()
            if n in signature.parameters or n not in self.settings.values()
        }

    # State

    def build(self, variables: Sequence[Any]) -> None:
        given = {self.runtime.key(variable): variable for variable in variables}
        new = [variable for key, variable in given.items() if key not in self.state.items]
        for variable in new:
            if ops.dtype(variable) not in ("float16", "bfloat16", "float32", "float64"):
                raise TypeError(
                    f"Only floating-point variables can be trained, but {path_of(variable)} is {ops.dtype(variable)}."
                )
        if new and self.saved_listing.paths:
            self._resolve_config(new)
        if self.has_stepped and 0 < len(new) == len(given) and not self.is_inner:
            message = f"This {self.kind} has trained none of these variables, so it seems to be reused for another model."
            self.warn_once(
                "reuse",
                f"{message} Its count and rate carry on. Make a new optimizer for each model.",
            )
        self._retired -= given.keys()
        _ = self.iterations
        self.arguments.make_variables()
        for inner, share in self.shares(list(given.values())):
            if share:
                with self.platform.naming(inner.node.name):
                    inner.node.build(share)
        if new:
            self.state.add(zip(new, self._paths(new), strict=True), self.settings)
            self.put_in_order(list(given.values()))
            self._rename_repeats()

    def put_in_order(self, variables: Sequence[Any]) -> None:
        """Keras 3 hands over gradients in the order of the latest build."""
        if len(variables) == len(self.unretired()):
            self.state.put_first(map(self.runtime.key, variables))

    def make_head(self) -> None:
        """Makes the state that needs no variable to be known."""
        for node in self.ours():
            _ = node.iterations
            node.arguments.make_variables()

    def ema_slots(self) -> list[Any]:
        """The averages of `use_ema`, in the order of `unretired`. Raises AttributeError if there are none."""
        entries = [
            e for _, e in self.all_entries() if e.name in (EMA, "_model_variables_moving_average")
        ]
        averages = {self.runtime.key(entry.owner): entry.variable for entry in entries}
        if not averages:
            raise AttributeError("This optimizer keeps no averages. Pass use_ema=True.")
        # Swapping a variable with a copy of itself leaves it alone.
        return [
            averages.get(self.runtime.key(item.variable))
            if self.runtime.key(item.variable) in averages
            else self._copy(item)
            for item in self.unretired()
        ]

    def _copy(self, item: Item) -> Any:
        with self.runtime.creating(beside=item.variable):
            shape, dtype = ops.shape(item.variable), ops.dtype(item.variable)
            return self.platform.new_variable(
                self.name, "copy", item.variable, shape, dtype, item.variable
            )

    def _rename_repeats(self) -> None:
        """Keras's state trees, and `.h5` files around a LossScaleOptimizer, hold state by its path."""
        seen: set[str] = set()
        for index, (_, entry) in enumerate(self.all_entries()):
            if path_of(entry.variable) in seen and entry.role is not Role.HYPER:
                self.platform.rename(entry.variable, f"{path_of(entry.variable)}_{index}")
            seen.add(path_of(entry.variable))

    def shares(self, variables: Sequence[Any]) -> list[tuple[Inner, list[Any]]]:
        """Each inner optimizer with the variables that it trains."""
        return [(inner, list(variables)) for inner in self.inners]

    def entries(self) -> list[Entry]:
        arguments, items = self.arguments, self.state.items.values()
        entries = (
            [] if self.state.count is None else [Entry(Role.COUNT, "iterations", self.state.count)]
        )
        for name, variable in arguments.held.items():
            if self.platform.lists_rate() and not is_schedule(self.settings.values()[name]):
                entries.append(Entry(Role.RATE, name, variable))
            elif arguments.is_held(name):
                entries.append(Entry(Role.HYPER, name, variable))
        by_name: dict[str, list[Entry]] = {}
        for item, slots in [(item, item.slots) for item in items] + [
            (item, item.option_slots) for item in items
        ]:
            for name, slot in slots.items():
                role = Role.TALLY if name in (COUNT, STREAM) else Role.SLOT
                by_name.setdefault(name, []).append(Entry(role, name, slot, item.variable))
        entries += [entry for found in by_name.values() for entry in found]
        for name, variable in self.state.shared.items():
            entries.append(
                Entry(Role.TALLY if name == SKIPS_IN_A_ROW else Role.SLOT, name, variable)
            )
        if not self.runtime.is_graph():
            changes = [name for name in arguments.adjustable() if name in arguments.changes]
            entries += [Entry(Role.CHANGE, name, arguments.changes[name]) for name in changes]
        return entries + [
            Entry(Role.ADDED, str(index), variable) for index, variable in enumerate(self.added())
        ]

    def converted(self, variable: Any, arrays: dict[str, Any]) -> dict[str, Any]:
        """A variable's saved arrays in the form that they are stored in here, whatever `state_dtype` they had."""
        slots = storage.decode(storage.plan_of(arrays), arrays)
        plan = self.state.items[self.runtime.key(variable)].recipe.stored + sum_plan(
            self.settings, variable
        )
        is_whole = all(
            np.shape(slots.get(name, 0)) == ops.shape(variable)
            for stored in plan
            for name in stored.names
        )
        return storage.encode(plan, slots, None) if is_whole else {}

    def reset(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            if entry.role in (Role.COUNT, Role.SLOT, Role.TALLY):
                self.runtime.fill(entry.variable, self.state.initial(entry.variable))

    # Steps

    def apply(
        self, pairs: Sequence[tuple[Any, Any]], aggregate: bool, decayed: Sequence[Any] | None
    ) -> Any:
        """One step, on variables that are built. `decayed`, if given, lists the only variables to decay in it."""
        present = {self.runtime.key(pair[1]): pair for pair in pairs if pair[0] is not None}
        missing = [path_of(variable) for gradient, variable in pairs if gradient is None]
        if not present:
            raise ValueError(f"No gradients provided for any variable: {missing}.")
        if len(present) + len(missing) < len(pairs):
            raise ValueError("A variable is listed twice. Sum its gradients and list it once.")
        if missing:
            self.warn_once(
                str(missing), f"Gradients do not exist for {missing}. Does the loss depend on them?"
            )
        if not self.has_stepped:
            self._check_selectors()
        gradients, variables = map(list, zip(*present.values(), strict=True))
        self._warn_if_not_lazy(gradients)
        result = self._step(
            list(map(self.runtime.standard, gradients)), variables, aggregate, decayed
        )
        self.has_stepped = True
        return result

    def _step(
        self, gradients: list[Any], variables: list[Any], aggregate: bool, decayed: Any
    ) -> Any:
        raise NotImplementedError

    def _warn_if_not_lazy(self, gradients: list[Any]) -> None:
        if self.runtime.has_sparse_steps or not any(map(self.runtime.is_sparse, gradients)):
            return
        if any(node.settings.options.lazy_update for node in self.ours()):
            message = "lazy_update needs the TensorFlow backend. Here a sparse gradient updates every row."
            self.warn_once("lazy", message)

    def reading_ahead(self, gradients: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        """A scope for this optimizer's step, and those of its inner ones."""
        if not self.runtime.wants_deciders() or not (
            self.inners or deciders.are_needed(self.settings, self.state)
        ):
            return contextlib.nullcontext()
        nodes = self.ours()
        found = [deciders.of(node.arguments, node.state, node.iterations) for node in nodes]
        skips = any(node.settings.options.skip_nonfinite for node in nodes)
        counts = [node.iterations for node in self.tree()]
        return self.runtime.reading_ahead(
            deciders.joined(found, counts, gradients if skips else ())
        )

    def _check_selectors(self) -> None:
        in_model = (
            [v for v in self.model.weights if hasattr(v, "assign")]
            if self.model is not None
            else []
        )
        paths = (
            self._paths([*(item.variable for item in self.unretired()), *in_model])
            if self.selectors()
            else []
        )
        for name, selectors in self.settings.selectors().items():
            for index, selector in enumerate(selectors):
                found = [path for path in paths if matches([selector], path)]
                subject = (
                    f"The pattern {selector!r}" if isinstance(selector, str) else f"Entry {index}"
                )
                if not found and (isinstance(selector, str) or (in_model and selector.holders)):
                    hint = "A layer or a nested model can be given as itself."
                    self.warn_once(
                        subject + name,
                        f"{subject} in {name} matches no variable. Paths look like: {paths[:5]}. {hint}",
                    )
                elif (
                    found
                    and name == "lr_multipliers"
                    and all(matches(selectors[:index], path) for path in found)
                ):
                    self.warn_once(
                        subject + name,
                        f"{subject} in {name} has no effect: earlier ones match all of its variables.",
                    )

    def on_steps(self, items: Collection[Item], action: Callable[[Step, Pick], None]) -> Any:
        """Calls `action` with a `Step` for each copy of the items that the caller should update."""
        rule, options, values = self.settings.rule, self.settings.options, self.arguments.for_step()
        compiles = all(node.settings.options.jit_compile for node in self.ours()) and not getattr(
            self.model, "run_eagerly", False
        )

        def on_copy(pick: Pick) -> None:
            def picked(variables: dict[str, Any]) -> dict[str, Any]:
                return {name: pick(variable) for name, variable in variables.items()}

            local = [
                item._replace(
                    variable=pick(item.variable),
                    slots=picked(item.slots),
                    option_slots=picked(item.option_slots),
                    constraint=getattr(item.variable, "constraint", None),
                )
                for item in items
            ]
            engine, shared = (
                self.runtime.engine(options, compiles, self._kernels),
                picked(self.state.shared),
            )
            action(
                Step(
                    engine,
                    rule,
                    options,
                    values,
                    local,
                    shared,
                    self.platform.ema_copies_first,
                    picked(self.totals),
                ),
                pick,
            )

        return self.runtime.on_copies([item.variable for item in items], on_copy)

    def run(self, task: tasks.Task, items: list[Item]) -> Any:
        """Performs a task outside training."""
        count, items = self.iterations, [item for item in items if not item.is_scale]
        return self.on_steps(items, lambda step, _: step.run(task, step.engine.read(count)))

    def switch(self, task: tasks.Task, variables: Sequence[Any] | None = None) -> None:
        """Moves the weights of every schedule-free rule in this tree to their training or evaluation point."""
        for node in self.ours():
            if (
                node.has("for_training")
                and (items := node.trained(variables))
                and not self.runtime.is_graph()
            ):
                node.run(task, items)


def _is_same_kind(name: str, old: Any, new: Any) -> bool:
    """Whether two values of an argument need the same state and code. A zero may spare those, unless it is a rate."""
    return (
        isinstance(old, float)
        and isinstance(new, float)
        and (name == RATE or bool(old) == bool(new))
    )
