"""The class that has an inner optimizer for each group of variables: MultiOptimizer."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

from tfa_optreg.addons.methods import MultiOptimizerMethods
from tfa_optreg.checks import NonNegative, clean
from tfa_optreg.hosts.internals import Ours
from tfa_optreg.protocols import Config
from tfa_optreg.registry.signatures import positional
from tfa_optreg.registry.templates.base import Template, members_of
from tfa_optreg.registry.templates.inner import inner_from
from tfa_optreg.saving.format1 import groups as format1_groups
from tfa_optreg.selectors import Selector, as_selector
from tfa_optreg.settings import saved_selectors
from tfa_optreg.settings.settings import Settings
from tfa_optreg.steppers import overriding
from tfa_optreg.steppers.groups import GroupStepper
from tfa_optreg.steppers.membership import Membership
from tfa_optreg.steppers.node import Inner
from tfa_optreg.steppers.sharpness import sharpness_in


class GroupsTemplate(Template):
    def first_parameters(self) -> list[Parameter]:
        return [positional("optimizers_and_layers", None), positional("optimizer_specs", None)]

    def options(self) -> tuple[str, ...]:
        return ("default", "global_clipnorm", "overrides")

    def option_descriptions(self) -> dict[str, str]:
        return {
            "overrides": "Other arguments for some variables. Every group's optimizer gets them."
        }

    def members(self) -> dict[str, Any]:
        return members_of(MultiOptimizerMethods)

    def stepper(self, optimizer: Ours, given: Config) -> GroupStepper:
        specs = _specs_from(given)
        membership = self._membership(specs)
        gets_overrides = bool(given["overrides"])
        inners = [inner_from(spec["optimizer"], optimizer, gets_overrides) for spec in specs]
        _check_together(inners)
        settings = Settings.of(self.rule, {"global_clipnorm": given["global_clipnorm"]})
        shares = [clean("rate_share", spec.get("rate_share", 1.0), NonNegative) for spec in specs]
        stepper = GroupStepper(settings, self.host, given["name"], inners, membership, shares)
        stepper.surroundings.note_config(given)
        overriding.add(stepper, given["overrides"])
        return stepper

    def _membership(self, specs: Sequence[Config]) -> Membership:
        selectors = [_selectors_of(spec) for spec in specs]
        default = next((group for group, spec in enumerate(specs) if spec.get("is_default")), None)
        if format1_groups.has_positions(specs):
            return format1_groups.MembershipByPosition(self.host.runtime, selectors, default, specs)
        membership = Membership(self.host.runtime, selectors, default)
        membership.saved_members = [spec.get("weights", ()) for spec in specs]
        return membership


def _specs_from(given: Config) -> list[Config]:
    """Each group as a dict, however the constructor was given them."""
    pairs = given["optimizers_and_layers"]
    if (pairs is None) == (given["optimizer_specs"] is None):
        raise RuntimeError("Give exactly one of optimizers_and_layers and optimizer_specs.")
    if pairs is None:
        specs = list(given["optimizer_specs"])
    else:
        specs = [{"optimizer": optimizer, "layers": layers} for optimizer, layers in pairs]
    if given["default"] is not None:
        specs.append({"optimizer": given["default"], "is_default": True})
    if not specs:
        raise ValueError("MultiOptimizer needs at least one optimizer.")
    return specs


def _selectors_of(spec: Config) -> list[Selector]:
    """A spec has "selectors" in our configs, "weights" in Addons', and "layers" from a pair."""
    if "selectors" in spec:
        saved = saved_selectors.from_config(list(spec["selectors"]))
        return [as_selector("selectors", part) for part in saved]
    layers = saved_selectors.from_config(spec.get("layers", []))
    parts = layers if isinstance(layers, list | tuple) else [layers]
    selectors = [as_selector("layers", part) for part in parts]
    return selectors + [saved_selectors.pattern_for(path) for path in spec.get("weights", ())]


def _check_together(inners: Sequence[Inner]) -> None:
    if len({id(inner.optimizer) for inner in inners}) < len(inners):
        raise ValueError(
            "Each group needs an optimizer of its own. List the layers that share one together."
        )
    if any(sharpness_in(inner.node) for inner in inners):
        raise TypeError(
            "Groups share one pass, so put the SAM around the MultiOptimizer. To leave some "
            'variables unperturbed, give it overrides={selector: {"rho": 0}}.'
        )
    if any(getattr(inner.optimizer, "loss_scale_factor", None) for inner in inners):
        raise ValueError(
            "Groups share one loss, so none can have a loss_scale_factor. Use a LossScaleOptimizer."
        )
