"""Take an optimizer through a trajectory, which may have several parameters and a schedule."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
import numpy as np

from shampoo_ref.conformance.model import PARAM_DTYPE, Case, Floats, Option, Outputs, Profile

# From one step's gradients and scheduled options, to the updates. Arrays are by parameter name.
Stepper = Callable[[dict[str, Floats | None], dict[str, Option]], dict[str, Floats]]


class Run(NamedTuple):
    """An optimizer at work on some parameters. `load` takes what another one's `save` gave."""

    step: Stepper
    save: Callable[[], Any]
    load: Callable[[Any], None]


def drive(case: Case, profile: Profile, start: Callable[[dict[str, Floats], Case], Run]) -> Outputs:
    """`start` makes one optimizer for each set of options, from its parameters and a case."""
    dtype, tracks = PARAM_DTYPE[profile], case.tracks()
    outputs: Outputs = [{} for _ in tracks[0].gradients]
    for own in {repr(track.options): track.options for track in tracks}.values():
        alike = [track for track in tracks if track.options == own]
        its_case = msgspec.structs.replace(case, options=case.options | own)
        run = start({track.name: track.param.numpy(dtype) for track in alike}, its_case)
        for k, output in enumerate(outputs):
            if k in case.resume_after:
                saved, params = run.save(), {}
                for track in alike:
                    moved = np.sum([step[track.name] for step in outputs[:k]], axis=0)
                    params[track.name] = case.stored(track.param.numpy() + moved, profile)
                run = start(params, its_case)
                run.load(saved)
            given = {track.name: track.gradients[k] for track in alike}
            grads = {name: grad.numpy(dtype) if grad else None for name, grad in given.items()}
            output.update(run.step(grads, case.scheduled(k)))
    return outputs
