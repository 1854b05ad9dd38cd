"""What the suite asks of an implementation."""

import abc
from typing import Literal

import msgspec

from shampoo_ref.conformance.model import (
    DEFAULT_FEATURES,
    Case,
    Conventions,
    Feature,
    Option,
    Outputs,
    Profile,
    Rule,
    Tier,
    Vector,
)

# All that a claim can mean in protocol 1, whatever is declared later.
_OPTIONS_1 = frozenset(
    {"lr", "betas", "eps", "delta", "weight_decay", "p", "q", "exponents", "merge", "block_size"}
    | {"max_dim", "nesterov", "bias_correction", "refresh_every", "start_step", "diagonal"}
    | {"graft", "graft_beta", "graft_eps", "factor_beta", "iterations", "scale"}
    | {"l1", "l2_norm", "squared_l2", "radius", "lower", "upper"}
    | {"axis", "keep", "weight", "exponent"}
)
_WORDS_1 = frozenset(
    {"first", "last", "adam", "rmsprop", "adagrad", "sgd", "exact", "rows", "columns", "adamw"}
)


PER_AXIS = "block_size_per_axis"
EXACT = "iterations=exact"


def claim_for(name: str, value: object) -> str:
    """Two values need code of their own, so the option's name alone does not claim them."""
    if name == "iterations" and value == "exact":
        return EXACT
    return PER_AXIS if name == "block_size" and isinstance(value, list) else name


class PortError(Exception):
    """The port could not answer. The case fails with this message."""


class PortStopped(PortError):
    """The port can answer no more. This case fails, and the rest are not asked."""


class NotCovered(Exception):
    """The port lacks something that `Capabilities` cannot say. The case is not covered."""


class Unavailable(Exception):
    """The port cannot run on this machine, such as for want of a package."""


class Capabilities(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a port has. Any other case is reported as not covered, and never as passed.

    `algorithms` maps each algorithm or primitive to its options, or to null for all of them.
    "graft" claims every value of that option, and "graft=adam" only one. `orders` lists the
    numbers of axes that a parameter may have, or is null for any. A port with the papers' plain ε
    claims no `rules`, and "raised_ridge_rule" includes "ridge_rule". `features` says what a port of
    protocol 2 is asked. `conventions` are the legitimate ways in which it differs from us.
    """

    name: str
    version: str = ""
    algorithms: dict[str, list[str] | None]
    tiers: list[Tier] = msgspec.field(default_factory=lambda: ["trajectory"])
    profiles: list[Profile] = msgspec.field(default_factory=lambda: ["float64"])
    rules: list[Rule] = []
    orders: list[int] | None = None
    protocol: Literal[1, 2] = 1
    features: list[Feature] = msgspec.field(default_factory=lambda: list(DEFAULT_FEATURES))
    conventions: Conventions = {}

    def has_option(self, algorithm: str, name: str, value: Option) -> bool:
        claim = claim_for(name, value)
        is_new = name not in _OPTIONS_1 or (isinstance(value, str) and value not in _WORDS_1)
        if (is_new or claim == PER_AXIS) and self.protocol == 1:
            return False
        claimed = self.algorithms[algorithm]
        return claimed is None or claim in claimed or f"{name}={value}" in claimed

    def has_feature(self, feature: Feature) -> bool:
        return self.protocol > 1 and feature in self.features

    def has_rule(self, rule: Rule) -> bool:
        return rule in self.rules or (rule == "ridge_rule" and "raised_ridge_rule" in self.rules)

    def lacks(self, vector: Vector, profile: Profile) -> str | None:
        """The first thing that the vector needs and the port does not claim."""
        case, tracks = vector.case, vector.case.tracks()
        if case.algorithm not in self.algorithms:
            return f"algorithm {case.algorithm}"
        if case.tier not in self.tiers:
            return f"tier {case.tier}"
        if profile not in self.profiles:
            return f"profile {profile}"
        if case.parameters and self.protocol == 1:
            return "protocol 2"
        # A port that is held to a description may have its settings built in.
        for options in () if vector.like else (case.options, *(track.options for track in tracks)):
            for name, value in options.items():
                if not self.has_option(case.algorithm, name, value):
                    return (
                        f"option {name}={value}"
                        if isinstance(value, str)
                        else f"option {claim_for(name, value)}"
                    )
        for order in (len(track.param.shape) for track in tracks):
            if self.orders is not None and order not in self.orders:
                return f"order {order}"
        lacking = [feature for feature in case.features() if not self.has_feature(feature)]
        return next(iter([*lacking, *(r for r in vector.rules if not self.has_rule(r))]), None)


class Port(abc.ABC):
    """An implementation under test. Whatever opens one closes it: the runner does not."""

    # On how many threads `answer` may run at once.
    threads = 1

    @abc.abstractmethod
    def capabilities(self) -> Capabilities:
        """Raise `Unavailable` if the port cannot run here, or `PortError` if it is broken."""

    @abc.abstractmethod
    def answer(self, case: Case, profile: Profile) -> Outputs:
        """One dict for each step, as `Case` describes, computed in the profile's dtypes.

        The runner checks names, shapes and NaNs, and turns any exception into a failure.
        """
