"""Take an optimizer through a trajectory, which may have several parameters and a schedule."""

from collections.abc import Callable

import msgspec

from shampoo_ref.conformance.model import PARAM_DTYPE, Case, Floats, Option, Outputs, Profile

# From one step's gradients and scheduled options, to the updates. Arrays are by parameter name.
Stepper = Callable[[dict[str, Floats | None], dict[str, Option]], dict[str, Floats]]


def drive(
    case: Case, profile: Profile, start: Callable[[dict[str, Floats], Case], Stepper]
) -> Outputs:
    """`start` makes one optimizer for each set of options, from its parameters and a case."""
    dtype, tracks = PARAM_DTYPE[profile], case.tracks()
    outputs: Outputs = [{} for _ in tracks[0].gradients]
    for own in {repr(track.options): track.options for track in tracks}.values():
        alike = [track for track in tracks if track.options == own]
        params = {track.name: track.param.numpy(dtype) for track in alike}
        step = start(params, msgspec.structs.replace(case, options=case.options | own))
        for k, output in enumerate(outputs):
            given = {track.name: track.gradients[k] for track in alike}
            grads = {name: grad.numpy(dtype) if grad else None for name, grad in given.items()}
            output.update(step(grads, case.scheduled(k)))
    return outputs
