"""Explain why a port fails the cases of a description: identify it, and list the differences."""

from collections.abc import Iterator, Sequence

from shampoo_ref.conformance.checking.results import Diagnosis
from shampoo_ref.conformance.checking.trial import Trial
from shampoo_ref.conformance.identify import identify, wording
from shampoo_ref.conformance.identify.boxes import BoxPort
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.port import Port, PortError


def diagnose_unlike(port: Port, trials: Sequence[Trial]) -> list[Diagnosis]:
    """For the trials whose vectors have `like`, and whose outputs could be compared."""
    wrong = [trial for trial in trials if trial.is_wrong]
    if not wrong or not (wanted := wrong[0].vector.like):
        return []
    case = wrong[0].vector.case
    settings = {} if isinstance(port, BoxPort) else {"algorithm": case.algorithm, **case.options}
    try:
        found = identify(port, progress=False, **settings)
        explanation = "\n  ".join(_lines(found.description, found.matches, wanted))
    except (ValueError, PortError) as error:
        explanation = f"It cannot be identified: {error}"
    diagnosis = Diagnosis(
        first=wrong[0].result,
        worst=max(wrong, key=lambda trial: trial.result.error or 0).result,
        failures=len(wrong),
        mistake=None,
        explanation=explanation,
    )
    return [diagnosis]


def _lines(found: Description, matches: bool, wanted: Description) -> Iterator[str]:
    contrasts = list(wording.contrasts(found, wanted))
    if not matches:
        yield "No description matches it, so it has a difference that is not in the vocabulary."
    if contrasts and matches:
        yield "It differs from the description in these ways:"
    elif contrasts:
        yield "The nearest one differs in these ways, of which some may only imitate that:"
    elif matches:
        yield "It matches the description on other probes, so look at what these cases share."
    yield from contrasts
