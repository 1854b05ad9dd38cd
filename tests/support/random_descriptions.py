"""Descriptions with settings on no grid, and settings at which a wrong port shows."""

import random

import numpy as np

from shampoo_ref.conformance.conventions import acting
from shampoo_ref.conformance.identify.polynomials import SCHEDULES
from shampoo_ref.conformance.model import Description
from shampoo_ref.conformance.oracle.float64 import plain_of


class Draws(random.Random):
    def between(self, low, high):
        """Uniform in the logarithm."""
        return low * (high / low) ** self.random()

    def decay(self):
        return 1 - self.between(0.001, 0.4)

    def some(self, chance, **choices):
        return {name: value for name, value in choices.items() if self.random() < chance}

    def interval(self):
        return round(self.between(2, 1000 if self.random() < 0.15 else 30))


def draw(source):
    d = Draws(source.random())
    algorithm = d.choices(
        ["adamw_shampoo", "shampoo", "kl_shampoo", "soap", "muon", "full_matrix_adagrad"],
        [30, 12, 8, 24, 22, 4],
    )[0]
    options, conventions, mistakes = {"soap": _soap, "muon": _muon}.get(algorithm, _others)(
        d, algorithm
    )
    options = {"lr": d.between(1e-4, 0.1)} | options | d.some(0.15, block_size=d.randint(8, 300))
    if d.random() < 0.5:
        options["weight_decay"] = d.between(1e-3, 0.3)
        forms = [None, None, "decay_after_step", "coupled_decay"]
        forms += ["decay_in_momentum"] * ("momentum_after" in conventions)
        if form := d.choice(forms):
            conventions[form] = True
        conventions |= d.some(0.4 * (form != "coupled_decay"), no_decay_on_first_step=True)
    return Description(
        algorithm=algorithm,
        options=options,
        conventions=acting(conventions | d.some(0.03, maximize=True), algorithm, options),
        mistakes=mistakes,
    )


def _layout(d):
    if d.random() < 0.12:
        return {"max_dim": d.randint(8, 600)}
    return d.some(0.12, merge=d.randint(16, 400))


def _others(d, algorithm):
    if algorithm == "full_matrix_adagrad":
        return d.some(0.7, delta=d.between(1e-8, 0.1)), {}, []
    options = {"eps": d.between(1e-14, 1e-3)} | _layout(d)
    conventions = d.some(0.3, merge_from_front=True, graft_by_tensor=True, no_cap=True)
    if algorithm != "shampoo":
        options["betas"] = [1 - d.between(0.02, 0.5), d.decay()]
        options |= d.some(0.35, nesterov=True, bias_correction=True)
    if d.random() < 0.06:
        return options | {"diagonal": True, "graft_eps": d.between(1e-10, 1e-4)}, {}, []
    options |= d.some(0.4, refresh_every=d.interval())
    if "refresh_every" in options:
        conventions |= d.some(0.4, refresh_phase=d.randint(0, 1))
    if d.random() < 0.5:
        options["graft"] = d.choice(["adam", "rmsprop", "adagrad", "sgd"])
        options |= {"graft_eps": d.between(1e-10, 1e-4)} | d.some(0.5, graft_beta=d.decay())
        options |= d.some(0.4, start_step=d.interval())
        conventions |= d.choice([{}, {}, {}, {"eps_clamped": True}, {"eps_inside_root": True}])
    options |= d.some(0.1, relative_ridge=d.between(1e-6, 1e-2))
    if algorithm == "kl_shampoo":
        return options, conventions, []
    if d.random() < 0.25:
        is_sided = algorithm == "adamw_shampoo" and "merge" not in options and d.random() < 0.5
        sides = [{"p": 1.0}, {"q": 1.0}, {"p": d.uniform(1.2, 6)}]
        options |= d.choice(sides) if is_sided else {"exponents": d.uniform(0.15, 0.5)}
    if "relative_ridge" not in options:
        ridges = [{"relative_eps": True}, {"pseudo_inverse": d.between(1e-7, 1e-4)}]
        conventions |= d.choice(ridges) if d.random() < 0.25 else {}
    conventions |= d.some(0.1, initial_factor=d.between(1e-8, 1e-3), summed_factors=True)
    if algorithm == "adamw_shampoo" and d.random() < 0.35:
        conventions["momentum_after"] = d.choice(["sum", "average"])
        conventions |= d.some(0.5, separate_graft_momentum=True)
    return options, conventions, []


def _soap(d, algorithm):
    options = {"betas": [1 - d.between(0.02, 0.5), d.decay()], "eps": d.between(1e-11, 1e-4)}
    options["refresh_every"] = 1 if d.random() < 0.2 else d.interval()
    options |= d.some(0.4, factor_beta=1 - d.between(0.005, 0.4)) | _layout(d)
    conventions = d.some(
        0.25,
        refresh_phase=d.randint(0, 1),
        refresh_before_step=True,
        step_on_first_gradient=True,
        basis_refresh=d.choice(["eigh", "qr_then_sort"]),
        unsorted_squares=True,
        eps_after_correction=True,
        eps_clamped=True,
    )
    conventions |= d.some(0.08, identity_first_basis=True, no_bias_correction=True)
    if d.random() < 0.1:
        conventions |= {"summed_squares": True, "summed_factors": True}
    mistakes = d.some(0.06, SoapCountsItsFirstStep=True, SoapStaleMomentum=True)
    return options, conventions, list(mistakes)


def _muon(d, algorithm):
    options = {"betas": [1 - d.between(0.01, 0.5), 0.95]} | d.some(0.3, nesterov=False)
    options["scale"] = d.choice(["rows", "columns", "adamw", None])
    kind = d.random()
    if kind < 0.2:
        options["coefficients"] = d.choice(list(SCHEDULES.values()))[:5]
    elif kind < 0.35:
        a, c = d.uniform(2, 3.6), d.uniform(0.5, 2.1)
        options["coefficients"] = [a, d.uniform(0.75, 1) - a - c, c]
    elif kind < 0.4:
        options["iterations"] = "exact"
    if "coefficients" not in options:
        options = d.some(0.4, iterations=d.randint(2, 10)) | options
    conventions = d.choice([{}, {}, {"nesterov_as_sum": True}, {"split_bias_correction": True}])
    if form := d.choice([None, "norm_eps_added", "norm_eps_clamped"]):
        conventions |= {form: d.between(1e-10, 1e-4)} | d.some(0.3, summed_momentum=True)
    conventions |= d.some(0.15, ratio_scale=True, norm_safety_factor=d.uniform(1.005, 1.1))
    return options, conventions, []


_AVERAGED = {"betas": [0.85, 0.97], "eps": 1e-6}
_SETTINGS = [
    ("adamw_shampoo", _AVERAGED | more)
    for more in (
        {},
        {"weight_decay": 0.1, "nesterov": True, "bias_correction": True},
        {"p": 3.0, "block_size": 8},
        {"exponents": [0.2, 0.4], "relative_ridge": 0.01},
        {"refresh_every": 5, "max_dim": 12},
        {"graft": "adam", "start_step": 7, "refresh_every": 4},
        {"merge": 24},
        {"merge": "first", "block_size": [6, 9]},
        {"diagonal": True, "graft": "sgd"},
    )
] + [
    ("full_matrix_adagrad", {"delta": 0.01}),
    ("soap", {"betas": [0.85, 0.97], "refresh_every": 3}),
    ("kl_shampoo", _AVERAGED),
    ("muon", {"betas": [0.85, 0.95]}),
]
_SHAPES = [((6, 6), 300), ((4, 6), 12), ((13, 12), 12), ((3, 9), 12), ((300, 5), 2), ((40, 40), 9)]


def where_it_shows(port, hidden):
    """The first algorithm and options at which a wrong port differs from the right one."""
    for shapes in (_SHAPES, [((7,), 8), ((2, 3, 5), 8), ((1, 5), 8), ((600, 9), 2)]):
        for algorithm, options in _SETTINGS:
            right, options = plain_of(algorithm), {"lr": 0.01} | options
            if issubclass(port, right) and any(
                _differ(*(hidden(each(), algorithm, options) for each in (port, right)), *size)
                for size in shapes
                if algorithm != "full_matrix_adagrad" or np.prod(size[0]) < 50
            ):
                return algorithm, options
    return None


def _differ(one, other, shape, steps):
    grads = np.random.default_rng(0).standard_normal((steps, *shape)).astype(np.float32) / 100
    try:
        *_, first = one(np.full(shape, 0.01, np.float32), grads)
        *_, second = other(np.full(shape, 0.01, np.float32), grads)
    except (ValueError, IndexError):
        return False
    return not np.linalg.norm(first - second) <= 1e-4 * np.linalg.norm(second)
