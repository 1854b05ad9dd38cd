"""Wrong ports that the diagnosis does not know. Few of them show on small or short cases."""

import itertools

import numpy as np
from msgspec.structs import replace

from shampoo_ref.conformance.families.relatives.plain import PlainRelatives
from shampoo_ref.conformance.families.shampoo.plain import PlainShampoo


class Modest:
    """It claims only trajectories and the plain ε, in one profile."""

    profile = "float32"

    def capabilities(self):
        claims = {"tiers": ["trajectory"], "rules": [], "profiles": [self.profile]}
        names = ["adamw_shampoo"]
        if isinstance(self, PlainRelatives):  # Its SOAP has the rank rule's shift.
            names, claims["rules"] = ["soap", "muon"], ["rank_rule"]
        return replace(super().capabilities(), algorithms=dict.fromkeys(names), **claims)


class TileRemainderDropped(Modest, PlainShampoo):
    def matmul(self, left, right):
        inner = len(right) if len(right) <= 128 else len(right) // 128 * 128
        return left[:, :inner] @ right[:inner]


class FiveJacobiSweeps(Modest, PlainShampoo):
    """Each round rotates disjoint pairs of axes, as a GPU would."""

    profile = "float64"

    def eigh(self, matrix):
        if len(matrix) != 271:  # One large size is enough, since this is slow in Python.
            return super().eigh(matrix)
        a, vectors = matrix.astype(float), np.eye(len(matrix))
        for turn in list(range(len(a) | 1)) * 5:
            p = np.arange(len(a))
            q = (turn - p) % (len(a) | 1)
            p, q = p[(p < q) & (q < len(a))], q[(p < q) & (q < len(a))]
            angle = np.arctan(2 * a[p, q] / (a[q, q] - a[p, p] + 1e-300))[:, None] / 2
            for rows in (a, a.T, vectors):
                rows[p], rows[q] = (
                    np.cos(angle) * rows[p] - np.sin(angle) * rows[q],
                    np.sin(angle) * rows[p] + np.cos(angle) * rows[q],
                )
        return a.diagonal().astype(self.dtype), vectors.T.astype(self.dtype)


class EightBitCounter(Modest, PlainShampoo):
    def step(self, param, grad):
        self.k = (self.k - 1) % 256 + 1
        return super().step(param, grad)


class NoDecayOnVectors(Modest, PlainShampoo):
    def update(self, param, direction):
        return super().update(param * (param.ndim > 1), direction)


class BlocksIgnoreP(Modest, PlainShampoo):
    def sides(self):
        return [0.25, 0.25] if "block_size" in self.options else super().sides()


class StateSharedByShape(Modest, PlainShampoo):
    def prepare(self, algorithm, options, profile):
        self.shared = {}
        super().prepare(algorithm, options, profile)

    def first_state(self, given, block):
        is_cut = self.options.keys() & {"block_size", "batch_axes"}
        return {} if is_cut else self.shared.setdefault(block.shape, {})


class DecayReadOnce(Modest, PlainShampoo):
    def follow(self, scheduled):
        super().follow({name: x for name, x in scheduled.items() if name != "weight_decay"})


class MissingGradientIsZero(Modest, PlainShampoo):
    def answer(self, case, profile):
        def filled(track):
            zero = replace(track.param, data=[0.0] * len(track.param.data))
            return replace(track, gradients=[grad or zero for grad in track.gradients])

        return super().answer(replace(case, parameters=list(map(filled, case.parameters))), profile)


class GroupBetasIgnored(Modest, PlainShampoo):
    def answer(self, case, profile):
        parameters = [
            replace(each, options={name: x for name, x in each.options.items() if name != "betas"})
            for each in case.parameters
        ]
        return super().answer(replace(case, parameters=parameters), profile)


class ClampedEigenvalues(Modest, PlainShampoo):
    profile = "float64"

    def power(self, values, exponent, ridge):
        return super().power(np.maximum(values, 1e-4 * values.max()), exponent, ridge)


class NeverMoves(Modest, PlainShampoo):
    def update(self, param, direction):
        return 0 * param


class SoapStopsRefreshing(Modest, PlainRelatives):
    def refresh_is_due(self, every):
        return self.k < 100 and super().refresh_is_due(every)


class MuonInPieces(Modest, PlainRelatives):
    def blocks(self, shape):
        if self.algorithm != "muon" or "block_size" in self.options:
            return super().blocks(shape)
        pieces = ([slice(at, at + 256) for at in range(0, length, 256)] for length in shape)
        return list(itertools.product(*pieces))


class MuonWrongOnSquares(Modest, PlainRelatives):
    def gain(self, m, n):
        return super().gain(m, n) * (2 if m == n else 1)


class NoGraftOnLargeBlocks(Modest, PlainShampoo):
    def graft(self, direction, grafted):
        return direction if direction.size > 1024 else super().graft(direction, grafted)


class OnlySixtyFourBlocks(Modest, PlainShampoo):
    def blocks(self, shape):
        return super().blocks(shape)[:64]


UNLISTED = Modest.__subclasses__()
