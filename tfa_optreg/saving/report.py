"""Says in words what a plan does not restore."""

from tfa_optreg.saving.plan import Fit, LoadPlan
from tfa_optreg.saving.present import PresentState
from tfa_optreg.saving.saved import SavedState

_IF_NOTHING_WAS_UNFROZEN = (
    "If you unfroze nothing, check model.trainable_weights: Keras 3's load_model thaws attention "
    "layers and drops their LoRA. To keep those, build the model, compile it, and call "
    "load_weights."
)


def warning_for(plan: LoadPlan, saved: SavedState, present: PresentState) -> str | None:
    """None if there is nothing to warn about."""
    findings = _findings(plan, saved, present)
    if not findings:
        return None
    sentences = [f"Loading the state of {present.kinds[0]}: {'; '.join(findings)}."]
    if not plan.restores_step_count:
        sentences.append("The step count and rate are as configured.")
    elif not plan.restores_arguments:
        sentences.append("The rate is as configured.")
    if plan.fit is Fit.LAYERS_UNFROZEN_SINCE:
        sentences.append(_IF_NOTHING_WAS_UNFROZEN)
    return " ".join(sentences)


def _findings(plan: LoadPlan, saved: SavedState, present: PresentState) -> list[str]:
    if plan.fit is Fit.ANOTHER_OPTIMIZER:
        saver = " over ".join(saved.kinds or ["another optimizer, or for other variables"])
        return [f"it was saved by {saver}, so all state starts fresh"]
    findings = []
    if plan.rests_on_names and not present.knows_model:
        findings.append(
            "the weights are not those that it was saved with, so their names and order identify it"
        )
    if saved.variables:
        for reason, paths in _fresh_paths(plan, present).items():
            findings.append(f"{len(paths)} variables {reason}, and start fresh: {paths[:5]}")
    if plan.dropped_variables:
        findings.append(
            f"the state of {plan.dropped_variables} variables that are not trained here is dropped"
        )
    if plan.dropped_slots:
        findings.append(f"the slots {list(plan.dropped_slots)} are not used here, and are dropped")
    return findings


def _fresh_paths(plan: LoadPlan, present: PresentState) -> dict[str, list[str]]:
    """The trained variables that get no saved slots, by the reason."""
    restored = {match.present for match in plan.matches}
    by_reason: dict[str, list[str]] = {}
    for index, variable in enumerate(present.variables):
        if variable.is_trained and index not in restored:
            reason = "have changed since" if index in plan.changed else "have none that fits"
            by_reason.setdefault(reason, []).append(variable.path)
    return by_reason
