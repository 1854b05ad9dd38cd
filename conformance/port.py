"""What the suite asks of an implementation."""

import abc

import msgspec

from shampoo_ref.conformance.model import Case, Outputs, Profile, Rule, Tier, Vector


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
    claims no `rules`, and "raised_ridge_rule" includes "ridge_rule".
    """

    name: str
    version: str = ""
    algorithms: dict[str, list[str] | None]
    tiers: list[Tier] = msgspec.field(default_factory=lambda: ["trajectory"])
    profiles: list[Profile] = msgspec.field(default_factory=lambda: ["float64"])
    rules: list[Rule] = []
    orders: list[int] | None = None

    def lacks(self, vector: Vector, profile: Profile) -> str | None:
        """The first thing that the vector needs and the port does not claim."""
        case = vector.case
        if case.algorithm not in self.algorithms:
            return f"algorithm {case.algorithm}"
        if case.tier not in self.tiers:
            return f"tier {case.tier}"
        if profile not in self.profiles:
            return f"profile {profile}"
        if (claimed := self.algorithms[case.algorithm]) is not None:
            for name, value in case.options.items():
                if name not in claimed and f"{name}={value}" not in claimed:
                    return f"option {name}={value}" if isinstance(value, str) else f"option {name}"
        if case.param and self.orders is not None and len(case.param.shape) not in self.orders:
            return f"order {len(case.param.shape)}"
        rules = [*self.rules, *["ridge_rule"] * ("raised_ridge_rule" in self.rules)]
        return next((rule for rule in vector.rules if rule not in rules), None)


class Port(abc.ABC):
    """An implementation under test. Whatever opens one closes it: the runner does not."""

    # Whether `answer` may run on several threads at once, one for each profile.
    concurrent = False

    @abc.abstractmethod
    def capabilities(self) -> Capabilities:
        """Raise `Unavailable` if the port cannot run here, or `PortError` if it is broken."""

    @abc.abstractmethod
    def answer(self, case: Case, profile: Profile) -> Outputs:
        """One dict for each step, as `Case` describes, computed in the profile's dtypes.

        The runner checks names, shapes and NaNs, and turns any exception into a failure.
        """
