"""Of the descriptions that give the same outputs, the one that a person would have written."""

from collections.abc import Iterator, Sequence

from shampoo_ref.conformance.identify.boxes import Observation
from shampoo_ref.conformance.identify.guesses import (
    ABSENT,
    Guess,
    changed,
    description_of,
    numbers_of,
)
from shampoo_ref.conformance.identify.search import Search, is_as_good, shortened
from shampoo_ref.conformance.model import Description

# Measured directly, or needed by every guess.
_KEPT = {"algorithm", "precision", "lr", "theta", "beta", "shrink", "maximize"}
_KEPT |= {"no_decay_on_first_step", "merge", "block_size", "max_dim", "refresh_every"}
_KEPT |= {"start_step", "left", "right", "linear", "cubic", "quintic", "graft"}
# How well `lr` is known, relative to itself.
_SLACK = {"float32": 2e-5, "float16": 2e-3, "bfloat16": 2.5e-2}
_NORM_EPS = ("norm_eps_added", "norm_eps_clamped")
_ORDER = ("lr", "betas", "eps", "delta", "weight_decay")


def with_fewer_numbers(search: Search, guess: Guess, evidence: Sequence[Observation]) -> Guess:
    """With a sum for a decay near 1, one exponent for two, and one ridge, if they fit as well."""
    now = search.score(guess, evidence)
    one_exponent = {"left": ABSENT, "right": ABSENT}
    options: list[Guess] = []
    if guess.get("beta", 0) > 0.9999:
        options.append({"summed_factors": True})
    if "left" in guess:
        options += [one_exponent | {"exponents": guess["left"]}, one_exponent]
    if "initial_factor" in guess and "relative_eps" not in guess:  # In a sum, it is a ridge.
        options.append({"initial_factor": ABSENT, "eps": guess["initial_factor"]})
    for changes in options:
        simpler = changed(now.guess, changes)
        fitted = search.fit(simpler, evidence, numbers_of(simpler), rounds=3)
        now = fitted if is_as_good(fitted, now, evidence) else now
    return now.guess


def plainest(search: Search, guess: Guess, evidence: Sequence[Observation], fits: bool) -> Guess:
    """Without what the evidence does not call for, and with short numbers."""
    polished = search.fit(guess, evidence, numbers_of(guess), rounds=3).guess
    polished = with_fewer_numbers(search, polished, evidence)
    pruned = search.prune(polished, evidence, [name for name in polished if name not in _KEPT])
    rounded = search.round(pruned, evidence)
    # In 16 bits, noise alone can tip one step either way, so the fresh probes decide.
    is_noisy = guess.get("precision", "float32") != "float32"
    return rounded if not fits or is_noisy or search.is_explained(rounded, evidence) else guess


def nearest_to(
    search: Search, guess: Guess, given: Guess, evidence: Sequence[Observation]
) -> Guess:
    """With each given setting that fits as well, and with short numbers for the others."""
    now = search.fit(guess, evidence, numbers_of(guess), rounds=3)
    for name in sorted((guess.keys() | given.keys()) - {"lr"}, key=lambda name: name in given):
        restored = changed(now.guess, {name: given.get(name, ABSENT)})
        others = [other for other in numbers_of(restored) if restored[other] != given.get(other)]
        if restored != now.guess:
            tried = search.fit(restored, evidence, others, rounds=3)
            now = tried if is_as_good(tried, now, evidence) else now
    kept = {name: value for name, value in given.items() if now.guess.get(name) == value}
    rounded = search.round(now.guess, evidence) | kept
    rates = [given["lr"], *(shortened("lr", rounded["lr"], digits) for digits in (1, 2, 3, 7))]
    scores = [search.score(rounded | {"lr": lr}, evidence, free_lr=False) for lr in rates]
    return next(each.guess for each in scores if is_as_good(each, scores[-1], evidence))


def tidied(guess: Guess) -> Description:
    if "DoubledExponent" in guess and isinstance(guess.get("exponents"), float):
        guess = changed(guess, {"DoubledExponent": ABSENT, "exponents": 2 * guess["exponents"]})
    slack = _SLACK[guess.get("precision", "float32")]
    readings = [_rounded(reading, slack) for reading in _readings(guess)]
    best = min(readings, key=_digits)
    if best["algorithm"] == "adamw_shampoo" and best["theta"] == 0 and "summed_factors" in best:
        if not best.keys() & {"p", "q", "momentum_after"}:
            gone = ("theta", "beta", "summed_factors", "nesterov", "bias_correction")
            classic = changed(best, dict.fromkeys(gone, ABSENT)) | {"algorithm": "shampoo"}
            is_averaged = best.get("graft") in ("adam", "rmsprop")
            best = classic | (
                {"graft_beta": best.get("graft_beta", best["beta"])} if is_averaged else {}
            )
    elif "summed_factors" in best and not _uses_beta(best):
        best = best | {"beta": 0.95}
    description = description_of(best)
    options = description.options
    for name in [*(name for name in _ORDER if name in options), *sorted(options.keys() - _ORDER)]:
        options[name] = options.pop(name)
    return description


def _uses_beta(guess: Guess) -> bool:
    if guess["algorithm"] == "soap":
        return "summed_squares" not in guess
    return guess.get("graft") in ("adam", "rmsprop") and "graft_beta" not in guess


def _readings(guess: Guess) -> Iterator[Guess]:
    """They all give the same outputs at a constant `lr`."""
    for reading in _momentum_readings(guess):
        yield reading
        if 0 < (shrink := reading.get("shrink", 0)) < 1:
            yield reading | {"decay_after_step": True, "lr": reading["lr"] / (1 - shrink)}


def _momentum_readings(guess: Guess) -> Iterator[Guess]:
    yield guess
    kept = 1 - guess.get("theta", 0)
    if guess.get("momentum_after") == "sum":
        yield guess | {"momentum_after": "average", "lr": guess["lr"] / kept}
    for name in guess.keys() & _NORM_EPS if "summed_momentum" not in guess else ():
        yield guess | {"summed_momentum": True, name: shortened(name, guess[name] / kept, 7)}


def _rounded(guess: Guess, slack: float) -> Guess:
    """With a short `lr`, and `weight_decay` in place of the measured ηλ."""
    rounded = guess | {"lr": _shortest(guess["lr"], slack * guess["lr"])}
    if shrink := rounded.pop("shrink", 0):
        # float32 holds 1 − ηλ to within this.
        rounded["weight_decay"] = _shortest(shrink / rounded["lr"], 7e-8 / rounded["lr"])
        if slack > 1e-3 and _length(rounded["lr"]) > 3:
            rounded["weight_decay"] = shortened("", shrink / rounded["lr"], 7)
    return rounded


def _shortest(value: float, slack: float) -> float:
    candidates = (shortened("", value, digits) for digits in (1, 2, 3))
    return next((x for x in candidates if abs(x - value) <= slack), shortened("", value, 7))


def _digits(guess: Guess) -> float:
    """A number that is not short counts the same however long it is, and a convention a little."""
    numbers = [guess[name] for name in ("lr", "weight_decay", *_NORM_EPS) if name in guess]
    powers = sum(f"{guess[name]:.2e}".startswith("1.00") for name in guess.keys() & _NORM_EPS)
    return float(sum(min(_length(number), 4) for number in numbers) - powers / 2 + len(guess) / 10)


def _length(number: float) -> int:
    return len(f"{number:.6e}".partition("e")[0].rstrip("0").replace(".", ""))
