"""A first guess at each algorithm, from probes that show a few of its settings at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shampoo_ref.conformance.conventions.shared import WITH_ROOTS
from shampoo_ref.conformance.identify import polynomials
from shampoo_ref.conformance.identify.boxes import (
    LOUD,
    Box,
    Observation,
    Probe,
    Unanswered,
    diagonal,
    mixed,
    single_entry,
)
from shampoo_ref.conformance.identify.guesses import (
    ABSENT,
    DECAYS,
    NO_EPS,
    Guess,
    changed,
    description_of,
    numbers_of,
)
from shampoo_ref.conformance.identify.prediction import norms, predict
from shampoo_ref.conformance.identify.search import Scored, Search
from shampoo_ref.conformance.identify.structure import LATEST, NEVER, Structure, find_blocks
from shampoo_ref.conformance.model import Floats

_STEPS = 14
# A fit this close is exact, up to float32's rounding.
_EXACT = 5e-5
_SCALES = 2.0 ** np.arange(4, -53, -4)
_FAINTEST = 2.0**-40
_FADED = 1e-15
_MUON_SIDE = 32
_RESTARTS = ((0.97, 0.8), (0.97, 0.99), (0.5, 0.7))
_NEARLY_A_SUM = 1 - 5e-6


class Candidate(NamedTuple):
    guess: Guess
    evidence: list[Observation]


def combinations(**choices: Iterable[Any]) -> list[Guess]:
    """The first values are the plainest, and so come first."""
    rows = itertools.product(*(enumerate(values) for values in choices.values()))
    ordered = sorted(rows, key=lambda row: sum(at > 0 for at, _ in row))
    return [{name: value for name, (_, value) in zip(choices, row, strict=True)} for row in ordered]


class Fitter:
    def __init__(
        self, box: Box, structure: Structure, search: Search, seed: int = 0, tries_kl: bool = True
    ) -> None:
        self.box, self.structure, self.search = box, structure, search
        self.random, self.tries_kl = np.random.default_rng(seed), tries_kl
        self.shape, self.corner = (structure.side,) * 2, structure.corner(4)
        self.single = self.observe(LOUD * single_entry(self.random, _STEPS), quiet=0)
        self.base: Guess = {"lr": 1.0, **structure.layout}
        self.scalars = [self.single]
        self.decays: list[Guess] = [{}]
        self._measure_direction_and_decay()

    def observe(self, grads: Floats, start: Any = 0, quiet: int | None = None) -> Observation:
        quiet = self.quiet if quiet is None else quiet
        return self.box.observe(Probe.corner(self.shape, grads, start, quiet))

    @property
    def quiet(self) -> int:
        """Zero gradients bring a late start near, at no cost to the model."""
        return self.structure.start - 4 if self.structure.start > 30 else 0

    def steps(self, after_start: int) -> int:
        return self.structure.start - 1 - self.quiet + after_start

    def candidates(self) -> Iterator[Candidate]:
        """The likeliest first. Each is the best of its kind, and may still be wrong."""
        structure = self.structure
        lengths = norms(self.single.updates + self.base.get("shrink", 0) * self.single.before)
        if not structure.mixes:
            yield from self.entrywise()
            return
        kinds: list[Callable[[], Iterator[Candidate]]] = [self.shampoo, self.soap]
        if structure.lags or lengths[0] < 1e-3 * lengths[1]:
            kinds.reverse()
        if (structure.start, structure.every) == (1, 1):
            is_level = lengths.min() > 0.5 * lengths.max()
            kinds.insert(0 if is_level else 2, self.muon)
        for kind in kinds:
            yield from kind()

    def small_numbers(self, guess: Guess) -> Iterator[tuple[Observation, bool]]:
        """Probes on which a ridge, a decay or an ε first shows, and then dominates.

        Each comes with whether it is a usual one. The others only settle what those have begun.
        """
        steps, side, is_soap = self.steps(6), self.corner, guess["algorithm"] == "soap"
        if "shrink" not in guess:
            start = self.random.uniform(1, 2, side) * np.eye(side)
            for scale in (2.0**-6, 2.0**-14):
                yield self.observe(scale * diagonal(self.random, 6, [1] * side), start, 0), True
        if guess["algorithm"] in WITH_ROOTS and not guess.get("diagonal"):
            for weak in 2.0 ** -np.arange(3, 14, 2):
                strengths = [1, weak, 0.8, 2 * weak][:side]
                yield self.observe(LOUD * diagonal(self.random, steps, strengths)), True
        if guess["algorithm"] == "kl_shampoo" and self.structure.every < NEVER:
            for scale in _SCALES[2::2]:
                yield self._after_fading(guess["beta"], scale), True
        # A solver that adds an ε of its own leaves SOAP's last entry in place, whatever its size.
        last = [np.array([length - 1]) for length in self.shape]
        for scale in _SCALES:
            if is_soap:
                grads = scale * single_entry(self.random, 7)
                seen = self.box.observe(Probe.scattered(self.shape, last, grads))
            else:
                seen = self.observe(scale * diagonal(self.random, steps, [1, 0.3, 0.1, 0.6][:side]))
            yield seen, bool(scale >= _FAINTEST)

    def _after_fading(self, beta: float, scale: float) -> Observation:
        """KL-Shampoo's initial I hides its ε, until many zero gradients have worn that away."""
        structure = self.structure
        wanted = min(math.log(_FADED) / math.log(max(beta, 0.1)), LATEST)
        cycles = math.ceil(max(wanted - structure.shown, 2) / structure.every)
        refresh = structure.shown + cycles * structure.every
        grads = scale * diagonal(self.random, 9, [1, 0.3, 0.1, 0.6][: self.corner])
        grads[:2] = 0  # The model must see a refresh before the roots whiten a gradient.
        return self.observe(grads, quiet=refresh - 2)

    def with_cutoff(self, guess: Guess) -> tuple[Guess, list[Observation]]:
        """With a pseudo-inverse's cutoff found by bisection, and a probe on either side of it."""

        def observe(share: float) -> Observation:
            return self.observe(LOUD * np.array([np.diag([1, share**0.5])] * self.steps(2)))

        low, high = guess["pseudo_inverse"] / 30, min(30 * guess["pseudo_inverse"], 0.5)
        forms = [description_of(guess | {"pseudo_inverse": cutoff}) for cutoff in (low / 2, 0.9)]
        while high > low * (1 + 1e-5):
            seen = observe(middle := (low * high) ** 0.5)
            kept, dropped = (np.linalg.norm(predict(form, seen) - seen.updates) for form in forms)
            low, high = (low, middle) if kept < dropped else (middle, high)
        around = [observe(low * (1 - 1e-4)), observe(high * (1 + 1e-4))]
        return guess | {"pseudo_inverse": low}, around

    def _measure_direction_and_decay(self) -> None:
        moves = self.single.updates.ravel()
        first = int(np.argmax(moves != 0))
        if moves[first] * self.single.probe.grads.ravel()[first] > 0:
            self.base["maximize"] = True
        # Beside so large a parameter, only a decay that is proportional to it shows.
        try:
            seen = self.observe(2.0**-10 * single_entry(self.random, 10), 2.0**30, quiet=0)
        except Unanswered:
            return
        with np.errstate(all="ignore"):
            rates = -seen.updates.ravel() / seen.before.ravel()
        shrink = float(np.mean(rates[1:]))
        if not shrink > 4e-8:
            return
        if np.ptp(rates[1:]) < 3e-7:
            self.base["shrink"] = shrink
            if rates[0] < shrink / 2:
                self.base["no_decay_on_first_step"] = True
        else:  # It passes through a momentum.
            self.scalars.append(seen)
            self.decays = [{"decay_in_momentum": True}, {"coupled_decay": True}]

    def _fits(
        self, base: Guess, variants: Iterable[Guess], evidence: list[Observation], names: list[str]
    ) -> Iterator[Scored]:
        """The variants that fit exactly, as they are found. Failing those, the best two."""
        tried = []
        for variant in variants:
            guess = changed(base, variant)
            if guess["algorithm"] == "kl_shampoo" and not self.tries_kl:
                continue
            free = [name for name in numbers_of(guess) if name in names]
            scored = self.search.fit(guess, evidence, free)
            if any(scored.guess.get(name, 0) > _NEARLY_A_SUM for name in DECAYS):
                continue  # Another variant has the sum itself.
            if scored.worst < _EXACT:
                yield scored
            tried.append(scored)
        if any(scored.worst < _EXACT for scored in tried):
            return
        # A cap or a sort can trap a fit, so the plainest and the best start again elsewhere.
        again = [*tried[:16], *sorted(tried, key=lambda scored: scored.cost)[:4]]
        for scored, (theta, beta) in itertools.product(again * ("theta" in names), _RESTARTS):
            guess = scored.guess | {"theta": theta, "beta": beta}
            tried.append(
                self.search.fit(guess, evidence, [n for n in numbers_of(guess) if n in names])
            )
            if tried[-1].worst < _EXACT:
                break
        yield from sorted(tried, key=lambda scored: scored.cost)[:2]

    # Shampoo

    def shampoo(self) -> Iterator[Candidate]:
        """One entry shows the momentum and the graft. A dense corner then shows the roots."""
        steps = self.steps(_STEPS)
        dense = self.observe(LOUD * mixed(self.random, steps, (self.corner,) * 2))
        base = self.base | {"algorithm": "adamw_shampoo", "eps": NO_EPS, "theta": 0.8, "beta": 0.9}
        if self.structure.every > 1:
            base["refresh_every"] = self.structure.every
        names = ["theta", "beta", "graft_beta", "exponents", "weight_decay"]
        for scalar in self._fits(base, self._on_one_entry(), self.scalars, names):
            evidence = [dense, *self.scalars]
            variants = self._on_a_corner(scalar.guess)
            free = ["beta", "exponents", "p", "left", "right"]
            if scalar.worst >= _EXACT:
                free = [*free, *names]
            for scored in self._fits(scalar.guess, variants, evidence[:1], free):
                refitted = self.search.fit(scored.guess, evidence, numbers_of(scored.guess))
                yield Candidate(refitted.guess, evidence)

    def _schedules(self, has_graft: bool) -> list[Guess]:
        """Those that fit the start and the refreshes that were seen."""
        start, every, shown = self.structure.start, self.structure.every, self.structure.shown
        started = {"start_step": start} if has_graft and start > 1 else {}
        if every == 1:
            return [started]
        phase = {"refresh_phase": shown % every if every < NEVER else start}
        is_ours = shown % every == 0 and (has_graft or start == 1)
        found: list[Guess] = [started, started | phase] if is_ours else [started | phase]
        if has_graft:
            return [*found, phase if start > 1 else {"start_step": 1}]
        return [*found, *(schedule | {"no_cap": True} for schedule in found)]

    def _on_one_entry(self) -> Iterator[Guess]:
        momenta = combinations(
            momentum_after=[ABSENT, "sum"], nesterov=[ABSENT, True], bias_correction=[ABSENT, True]
        )
        momenta.append({"nesterov": True, "bias_correction": True, "split_bias_correction": True})
        grafts: list[Guess] = [
            {"graft": "adam", "graft_eps": NO_EPS, "graft_beta": 0.95},
            {"graft": "rmsprop", "graft_eps": NO_EPS, "graft_beta": 0.95},
            {"graft": "sgd"},
            {"graft": "adagrad", "graft_eps": NO_EPS},
        ]
        kl: Guess = {"algorithm": "kl_shampoo", "exponents": 0.5}
        roots: list[Guess] = [{}, {"summed_factors": True}, kl, {"exponents": 0.3}]
        roots.append({"summed_factors": True, "exponents": 0.3})
        can_lack_graft = self.structure.start == 1 or self.structure.every > 1
        schedules = self._schedules(has_graft=False) if can_lack_graft else []
        ungrafted = [root | schedule for root in roots for schedule in schedules]
        cheap = 2 * len(schedules)
        for group in (ungrafted[:cheap], grafts, ungrafted[cheap:]):
            for momentum, variant, decay in itertools.product(momenta, group, self.decays):
                is_late = momentum.get("momentum_after") == "sum"
                if is_late and variant.get("algorithm") == "kl_shampoo":
                    continue
                if is_late or "decay_in_momentum" not in decay:
                    # Until the start, one entry's step is the grafted method's.
                    start = {"start_step": NEVER} if "graft" in variant else {}
                    yield variant | momentum | start | (decay and decay | {"weight_decay": 0.01})

    def _on_a_corner(self, guess: Guess) -> Iterator[Guess]:
        has_graft, is_late = "graft" in guess, "momentum_after" in guess
        exponent = guess.get("exponents", 0.25)
        sides = {"exponents": ABSENT, "left": 1.1 * exponent, "right": 0.9 * exponent}
        if not has_graft:
            forms: list[Guess] = (
                [{}, sides] if "exponents" in guess else [{}, {"p": 1.0}, {"q": 1.0}, {"p": 3.0}]
            )
            yield from forms
            return
        schedules = [{"start_step": ABSENT} | each for each in self._schedules(has_graft=True)]
        if is_late and self.structure.start > 1:
            schedules += [each | {"separate_graft_momentum": True} for each in schedules]
        kl: Guess = {"algorithm": "kl_shampoo", "exponents": 0.5}
        summed = {"summed_factors": True}
        forms = [{}, summed, kl, {"exponents": 0.3}, {"p": 1.0}, {"q": 1.0}, {"p": 3.0}, sides]
        forms += [summed | form for form in forms[3:]] + [kl | sides]
        for form, schedule in itertools.product(forms, schedules):
            if not (is_late and "algorithm" in form):
                yield form | schedule

    # SOAP

    def soap(self) -> Iterator[Candidate]:
        """On one entry it is Adam. A dense corner then shows what becomes of its bases."""
        structure, every = self.structure, self.structure.every
        base = self.base | {"algorithm": "soap", "eps": NO_EPS, "theta": 0.8, "beta": 0.9}
        base["refresh_every"] = every
        phase = (structure.shown - structure.lags) % every
        if phase != 1 % every:
            base["refresh_phase"] = phase
        if not structure.lags and every < NEVER:
            base["refresh_before_step"] = True
        adams = combinations(
            step_on_first_gradient=[ABSENT, True],
            summed_squares=[ABSENT, True],
            no_bias_correction=[ABSENT, True],
        )
        faults = combinations(
            SoapCountsItsFirstStep=[ABSENT, True], SoapDropsSquares=[ABSENT, True]
        )
        variants = (adam | fault for fault in faults for adam in adams)
        scalar = next(self._fits(base, variants, self.scalars, ["theta", "beta"]), None)
        if scalar is None:
            return

        dense = self.observe(self._turning_gradients(), quiet=0)
        bases = [
            refresh | start | squares
            for start in ({}, {"identity_first_basis": True})
            if "identity_first_basis" in start or structure.start <= 2
            for refresh in (
                {},
                {"basis_refresh": "eigh"},
                {"basis_refresh": "qr_then_sort"},
                {"SoapRisingOrder": True},
            )
            for squares in combinations(
                unsorted_squares=[ABSENT, True], SoapStaleMomentum=[ABSENT, True]
            )
        ]
        factors: list[Guess] = [{"factor_beta": scalar.guess["beta"]}, {"summed_factors": True}]
        if "summed_squares" in scalar.guess:
            factors.reverse()
        tried = [
            self.search.score(changed(scalar.guess, basis | factor), [dense], free_lr=False)
            for basis in bases
            for factor in [*factors, *({"factor_beta": beta} for beta in (0.7, 0.93, 0.99))]
        ]
        distinct = {round(scored.cost, 9): scored.guess for scored in reversed(tried)}
        ranked = [distinct[cost] for cost in sorted(distinct)]
        for scored in self._fits({}, ranked[:12], [dense], ["factor_beta"]):
            yield Candidate(scored.guess, [self.single, dense])

    def _turning_gradients(self) -> Floats:
        """Their strong and weak directions change places, so that a refresh has to sort."""
        structure, side = self.structure, self.corner
        refreshed = structure.start if structure.every == NEVER else structure.shown
        if structure.every <= 6:
            refreshed += 2 * structure.every
        steps = max(_STEPS, refreshed + 5)
        strengths = np.geomspace(1, 0.3, side)
        grads = mixed(self.random, steps, (side, side), swing=0.2)
        grads[1:] *= 2 * np.outer(strengths[::-1], np.roll(strengths, 1))
        grads[0] = np.diag(strengths) / 2  # A step on it is then exact, and no rounding noise.
        return LOUD * grads

    # Muon

    def muon(self) -> Iterator[Candidate]:
        """First steps show what becomes of each singular value. A run then shows the momentum."""
        structure = self.structure
        side = min(_MUON_SIDE, structure.piece(0), structure.piece(1))
        shape = (max(_MUON_SIDE, structure.side),) * 2

        def observe(grads: Floats) -> Observation:
            return self.box.observe(Probe.corner(shape, grads))

        base = self.base | {"algorithm": "muon", "theta": 0.95}
        base["precision"] = self._precision(observe, side)
        firsts = []
        for _ in range(max(6, (96 if base["precision"] == "float32" else 640) // side)):
            values = np.exp(self.random.uniform(-self.random.uniform(2, 9), 0, side))
            values[0] = 10 ** self.random.uniform(0, 1)
            firsts.append(observe(LOUD * np.diag(values)[None]))
        inputs = [
            seen.probe.grads[0].diagonal() / np.linalg.norm(seen.probe.grads) for seen in firsts
        ]
        outputs = [seen.updates.reshape(side, side).diagonal() for seen in firsts]
        iteration = polynomials.best(np.concatenate(inputs), np.concatenate(outputs), base)
        guess = self.search.fit(base | iteration, firsts, numbers_of(iteration)).guess

        grads = mixed(self.random, 2 * _STEPS, (min(side, 16),) * 2, swing=0.8)
        grads[[0, 9]] *= 8  # Their fading shows θ, even through bfloat16's noise.
        dense = observe(LOUD * grads)
        forms: list[Guess] = [{}, {"nesterov": False}, {"nesterov_as_sum": True}]
        forms.append({"split_bias_correction": True})
        # The iteration's ripples would trap a fit, but its singular vectors follow θ smoothly.
        steps = dense.updates + base.get("shrink", 0) * dense.before
        left, _, right = np.linalg.svd(np.nan_to_num(steps).reshape(grads.shape))
        polar = Observation(dense.probe, 0 * dense.before, (left @ right).reshape(steps.shape))
        fitted = []
        for form in forms:
            exact = changed(base, form | {"iterations": "exact", "shrink": ABSENT})
            scanned = self.search.scan(exact, [polar], "theta").guess
            theta = self.search.fit(scanned, [polar], ["theta"]).guess["theta"]
            fitted.append(self.search.fit(guess | form | {"theta": theta}, [dense], ["theta"]))
        best = min(fitted, key=lambda each: each.cost + 0.05 * len(each.guess))
        yield Candidate(self.search.score(best.guess, [dense, *firsts]).guess, [dense, *firsts[:6]])

    def _precision(self, observe: Callable[[Floats], Observation], side: int) -> str:
        """Over so small a change, a smooth step has no second difference, but rounding does."""
        noise = []
        for _ in range(3):
            grads = LOUD * mixed(self.random, 1, (side, side))
            change = 2.0**-9 * self.random.uniform(-1, 1, grads.shape)
            low, middle, high = (observe(grads * (1 + t * change)).updates for t in (-1, 0, 1))
            noise.append(np.linalg.norm(low + high - 2 * middle) / (np.linalg.norm(middle) or 1))
        typical = float(np.median(noise))
        return "bfloat16" if typical > 1e-2 else "float16" if typical > 5e-4 else "float32"

    # Those without fill

    def entrywise(self) -> Iterator[Candidate]:
        """AdamW, or else a grafted method whose Shampoo has not started."""
        dense = self.observe(LOUD * mixed(self.random, _STEPS, (2, 2)))
        base = self.base | {"algorithm": "adamw_shampoo", "theta": 0.8, "beta": 0.9}
        adamw = {"diagonal": True, "graft_eps": NO_EPS}
        variants = [
            adamw,
            adamw | {"nesterov": True},
            adamw | {"nesterov": True, "split_bias_correction": True},
            *(each for each in self._on_one_entry() if "graft" in each),
        ]
        names = ["theta", "beta", "graft_beta", "weight_decay"]
        for scored in self._fits(base, variants, self.scalars, names):
            yield Candidate(scored.guess, [dense, *self.scalars])

    def adagrad(self) -> Candidate:
        """It flattens each block, so it has no fill. But one entry's gradient moves the others."""
        self.find_adagrad_blocks(40)
        side = self.structure.corner(2)
        dense = self.observe(LOUD * mixed(self.random, _STEPS, (side, side)))
        guess = self.base | self.structure.layout | {"algorithm": "full_matrix_adagrad"}
        return Candidate(self.search.score(guess, [self.single]).guess, [self.single, dense])

    def find_adagrad_blocks(self, length: int) -> None:
        def extent(axis: int, length: int) -> int:
            grads = np.zeros((2, length, 1))
            grads[0, :, 0], grads[1, 0, 0] = np.linspace(1, 2, length), 5
            grads = grads.mT if axis else grads
            seen = self.box.observe(Probe.corner(grads.shape[1:], LOUD * grads))
            moved = np.abs(seen.updates[1] + self.base.get("shrink", 0) * seen.before[1])
            return int(np.flatnonzero(moved > 1e-4 * moved.max()).max(initial=0)) + 1

        find_blocks(self.structure, length, extent)


def has_not_started(guess: Guess) -> bool:
    return bool(guess.get("start_step", 0) > LATEST + 1)
