"""Say what any optimizer computes, from its outputs alone. See docs/identify.md."""

import contextlib
import dataclasses
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from shampoo_ref.conformance.identify import wording
from shampoo_ref.conformance.identify.boxes import box_of
from shampoo_ref.conformance.identify.investigation import Findings, investigate
from shampoo_ref.conformance.identify.storing import write_description
from shampoo_ref.conformance.model import Conventions, Description, Option, Reach

__all__ = ["Identification", "identify"]


@dataclasses.dataclass(frozen=True, repr=False)
class Identification:
    """What `identify` found. It prints as a few sentences.

    Without a match, the description is the nearest that was found.
    """

    findings: Findings

    @property
    def description(self) -> Description:
        return self.findings.description

    @property
    def algorithm(self) -> str:
        return self.description.algorithm

    @property
    def options(self) -> dict[str, Option]:
        """Ours. Any other has its default."""
        return self.description.options

    @property
    def conventions(self) -> Conventions:
        return self.description.conventions

    @property
    def mistakes(self) -> list[str]:
        return self.description.mistakes

    @property
    def reach(self) -> Reach:
        return self.description.reach

    @property
    def matches(self) -> bool:
        """Whether this description, mistakes included, reproduces fresh probes."""
        return self.findings.matches

    @property
    def conforms(self) -> bool:
        """Whether it matches with no mistake."""
        return self.matches and not self.mistakes

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the description as JSON, which `--like` takes. It must be a match."""
        if not self.matches:
            raise ValueError("no description matches this optimizer, so there is none to save")
        write_description(self.description, path)

    def __repr__(self) -> str:
        return wording.report(self.findings)


def identify(optimizer: Any, *, progress: bool = True, **settings: Any) -> Identification:
    """Find the algorithm, options, conventions and mistakes that reproduce an optimizer.

    `optimizer` is one of these, at the settings that you use:

    - a function from a list of parameters to a new Torch optimizer;
    - an optax transformation;
    - a generator `train(param, gradients)`, which yields the parameter after each step;
    - a port, which is sent `settings` as its `algorithm` and options.

    It raises a ValueError if the optimizer cannot step a small float32 matrix. `progress` prints
    each stage to standard error.
    """
    box = box_of(optimizer, settings)
    with _without_logs():
        return Identification(investigate(box, _reporter() if progress else lambda stage: None))


def _reporter() -> Callable[[str], None]:
    began = time.monotonic()

    def report(stage: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {stage}", file=sys.stderr, flush=True)

    return report


@contextlib.contextmanager
def _without_logs() -> Iterator[None]:
    """The optimizer is built a hundred times, and some log the same note each time."""
    before = logging.root.manager.disable
    logging.disable(max(before, logging.WARNING))
    try:
        yield
    finally:
        logging.disable(before)
