"""A description as a search holds it, and the changes that a search can make to it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from shampoo_ref.conformance.conventions import CONVENTIONS, acting
from shampoo_ref.conformance.conventions.shared import WITH_ROOTS
from shampoo_ref.conformance.family import family_for, load_family
from shampoo_ref.conformance.mistakes import SharedMistake
from shampoo_ref.conformance.model import Description

# One flat dict of the algorithm, the precision, options, conventions and mistakes. A list of
# numbers is spread over the keys in `_LISTS`. "shrink" is ηλ, where that was measured directly.
Guess = dict[str, Any]

ABSENT: Any = type("Absent", (), {})()
# An ε that is too small to show, which a search starts from.
NO_EPS = 1e-30
DECAYS = ("theta", "beta", "graft_beta", "factor_beta")
_LISTS = {
    "betas": ("theta", "beta"),
    "exponents": ("left", "right"),
    "coefficients": ("linear", "cubic", "quintic"),
}
# The powers of ten between which each small number is looked for.
RANGES = {
    **dict.fromkeys(["eps", "graft_eps", "initial_factor"], (-28, 1)),
    **dict.fromkeys(["delta", "norm_eps_added", "norm_eps_clamped"], (-15, 1)),
    **dict.fromkeys(["relative_ridge", "pseudo_inverse", "basis_shift"], (-10, 0)),
    "weight_decay": (-6, 0.5),
    "exponents": (-1.2, 0.2),
}
NUMBERS = (
    *DECAYS,
    *RANGES,
    *("left", "right", "p", "linear", "cubic", "quintic", "norm_safety_factor"),
)


class Move(NamedTuple):
    """Changes to a guess, and a number that must then be looked for."""

    changes: Guess
    number: str | None = None


def changed(guess: Guess, changes: Guess) -> Guess:
    return {name: value for name, value in (guess | changes).items() if value is not ABSENT}


def numbers_of(guess: Guess) -> list[str]:
    """Those that can be fitted."""
    return [
        name
        for name in NUMBERS
        if isinstance(guess.get(name), float) and (name in DECAYS or abs(guess[name]) > NO_EPS)
    ]


def description_of(guess: Guess) -> Description:
    options = dict(guess)
    algorithm, precision = options.pop("algorithm"), options.pop("precision", "float32")
    if shrink := options.pop("shrink", 0):
        options["weight_decay"] = shrink / options["lr"]
    if "theta" in options:
        options.setdefault("beta", 0.95)
    for name, parts in _LISTS.items():
        if parts[0] in options:
            options[name] = [options.pop(part) for part in parts]
    conventions = {name: options.pop(name) for name in guess if name in CONVENTIONS}
    mistakes = [name for name in guess if name[0].isupper() and options.pop(name)]
    return Description(
        algorithm=algorithm,
        options=options,
        conventions=conventions,
        mistakes=mistakes,
        precision=precision,
    )


def guess_of(description: Description) -> Guess:
    guess: Guess = {"algorithm": description.algorithm, "precision": description.precision}
    guess |= description.options | description.conventions
    for name, parts in _LISTS.items():
        values = guess.get(name)
        is_flat = isinstance(values, list) and not any(isinstance(x, list) for x in values)
        if is_flat and len(guess[name]) == len(parts):
            guess |= dict(zip(parts, map(float, guess.pop(name)), strict=True))
    return guess | dict.fromkeys(description.mistakes, True)


def switches(guess: Guess) -> Iterator[Move]:
    """Each flag or word of an option or a convention, set otherwise."""
    for name, values in _choices(guess).items():
        for value in values:
            if guess.get(name, ABSENT) != value or (name in guess and guess[name] is False):
                yield Move({name: value})
    if guess["algorithm"] == "muon":
        for scale in ("rows", "columns", "adamw", None) if "ratio_scale" in guess else ():
            yield Move({"scale": scale, "ratio_scale": ABSENT})
    elif guess["algorithm"] in WITH_ROOTS and not guess.keys() & {"exponents", "left", "p"}:
        yield Move({"exponents": 0.25})
    elif guess.get("exponents") == 0.5 and guess["algorithm"] != "kl_shampoo":
        yield Move({"exponents": ABSENT, "DoubledExponent": True})


def _choices(guess: Guess) -> dict[str, list[Any]]:
    algorithm = guess["algorithm"]
    found: dict[str, list[Any]] = {"state_dtype": [ABSENT, "float32"]}
    if "merge" not in guess or not isinstance(guess["merge"], int) or guess["merge"] < 16:
        found["merge"] = ["first", "last", 4, 6, 8, 9, 10, 12, 14, 15]
    if isinstance(guess.get("block_size"), list):  # An axis without fill hides its blocks.
        found["block_size"] = [size for size in guess["block_size"] if isinstance(size, int)]
    if algorithm in ("adamw_shampoo", "kl_shampoo"):
        found |= {"nesterov": [ABSENT, True], "bias_correction": [ABSENT, True]}
    if algorithm == "muon":
        found |= {"nesterov": [ABSENT, False], "scale": [ABSENT, "columns", "adamw", None]}
        found["iterations"] = [*range(1, 11), "exact"]
    options = description_of(guess).options
    for name, convention in CONVENTIONS.items():
        if name in guess or convention.concerns(algorithm, options):
            found[name] = [ABSENT, *convention.usual]
    return found


def scans(guess: Guess) -> Iterator[Move]:
    """Each number that the algorithm could have, in each of its forms."""
    algorithm, options = guess["algorithm"], description_of(guess).options
    if "shrink" not in guess:
        forms = ("coupled_decay", "decay_in_momentum")
        for form in _one_of(*forms[: 1 + ("momentum_after" in guess)]):
            yield Move(form, "weight_decay")
    if algorithm == "full_matrix_adagrad":
        yield Move({}, "delta")
    elif algorithm == "muon" and not guess.get("diagonal"):
        # Without Nesterov, a bias correction shows only beside an ε.
        corrections = _one_of("split_bias_correction") if guess.get("nesterov") is False else [{}]
        for form in corrections:
            yield Move(form | {"norm_eps_clamped": ABSENT}, "norm_eps_added")
            yield Move(form | {"norm_eps_added": ABSENT}, "norm_eps_clamped")
    elif algorithm in WITH_ROOTS and not guess.get("diagonal"):
        # KL-Shampoo's floor for float32 is high enough to pass for a relative ridge.
        plain = {"pseudo_inverse": ABSENT}
        plain |= {"state_dtype": ABSENT} if algorithm == "kl_shampoo" else {}
        yield Move(plain | {"relative_eps": ABSENT}, "eps")
        if "relative_eps" in guess:
            yield Move(plain | {"relative_eps": ABSENT, "eps": NO_EPS}, "relative_ridge")
        yield Move(plain, "relative_ridge")
        if guess.keys() & {"left", "exponents"} and algorithm != "kl_shampoo":
            # Smaller exponents can imitate a large ridge.
            yield Move(dict.fromkeys(["left", "right", "exponents"], ABSENT), "relative_ridge")
        yield Move(plain | {"relative_eps": True, "relative_ridge": ABSENT}, "eps")
        yield Move({"left": ABSENT, "right": ABSENT, "p": ABSENT}, "exponents")
    if acting({"eps_clamped": True}, algorithm, options):
        name = "graft_eps" if algorithm in WITH_ROOTS else "eps"
        for form in _one_of("eps_clamped", "eps_inside_root"):
            for place in _one_of("eps_after_correction") if algorithm == "soap" else [{}]:
                yield Move(form | place, name)
    for name in ("initial_factor", "pseudo_inverse", "basis_shift"):
        if CONVENTIONS[name].concerns(algorithm, options) and not guess.get("diagonal"):
            yield Move({"relative_ridge": ABSENT} if name == "pseudo_inverse" else {}, name)
    for name in DECAYS:
        if name in guess or (name, algorithm) == ("factor_beta", "soap"):
            yield Move({}, name)
    if "summed_factors" in guess:
        yield Move({"summed_factors": ABSENT}, "factor_beta" if algorithm == "soap" else "beta")


def mistakes(guess: Guess) -> Iterator[Move]:
    description = description_of(guess)
    for port in load_family(family_for(description.algorithm, description.options)).mistakes:
        if not issubclass(port, SharedMistake):  # No probe saves or schedules, or tells roundings.
            yield Move({port.__name__: ABSENT if port.__name__ in guess else True})


def _one_of(*names: str) -> list[Guess]:
    """None of these flags, or one."""
    none = dict.fromkeys(names, ABSENT)
    return [none, *(none | {name: True} for name in names)]
