// Both Shampoos and full-matrix AdaGrad in float64, written from docs/specification.md.
// `o` holds the options by their names there; `s` is one block's state; k counts from 1.

import { blocksOf } from "./layout.mjs";
import {
  dot, eigh, map, matrix, mix, modeProduct, norm, reshape, scale, sum, unfold, zeros,
} from "./tensor.mjs";

const u = Number.EPSILON;

const DEFAULTS = {
  lr: 0.001, weight_decay: 0, betas: [0.95, 0.95], eps: 1e-12, p: null, q: null, delta: 0,
  exponents: null, merge: null, block_size: null, max_dim: 4096, nesterov: false,
  bias_correction: false, refresh_every: 1, start_step: null, graft: null, graft_eps: 1e-8,
  graft_beta: null, diagonal: false, batch_axes: [], relative_ridge: 0, graft_gain: 1,
};

export function gramUpdate(factor, g, axis, a, b) {
  const rows = unfold(g, axis);
  const gram =
    factor.shape.length === 1
      ? map(factor, (_, i) => dot(rows[i], rows[i]))
      : matrix(rows.length, (i, j) => dot(rows[i], rows[j]));
  return mix(a, factor, b, gram);
}

export function inverseRoot(factor, exponent, eps) {
  if (factor.shape.length === 1) return map(factor, (x) => (x + eps) ** -exponent);
  const ridge = Math.max(eps, 2 ** -42 * norm(factor));
  const { w, q } = eigh(factor);
  const powers = w.map((x) => (Math.max(x, 0) + ridge) ** -exponent);
  return matrix(w.length, (i, j) => sum(powers.map((x, l) => q[l][i] * x * q[l][j])));
}

/** One exponent for each axis. Zero marks an axis with no factor. */
function exponentsOf(shape, o) {
  if (Array.isArray(o.exponents)) return o.exponents;
  if (o.exponents !== null) return shape.map(() => o.exponents);
  if (shape.length !== 2) return shape.map(() => 1 / (2 * shape.length));
  const left = o.p !== null ? 1 / o.p : 1 - 1 / (o.q ?? 2);
  return [left / 2, (1 - left) / 2];
}

function refreshes(k, { refresh_every: every, start_step: S }) {
  const F = (step) => (Array.isArray(every) ? every.findLast(([from]) => from <= step)[1] : every);
  const isMultiple = k % F(k) === 0;
  return S === null ? k <= F(1) || isMultiple : k === S || (k > S && isMultiple);
}

/** Updates M, and returns the signal N. */
function signal(s, g, k, o) {
  const [theta] = o.betas;
  s.momentum = mix(theta, s.momentum ?? zeros(g.shape), 1 - theta, g);
  const n = o.nesterov ? mix(theta, s.momentum, 1 - theta, g) : s.momentum;
  if (!o.bias_correction && !o.diagonal) return n;
  return scale(1 / (1 - theta ** (o.nesterov ? k + 1 : k)), n);
}

/** Updates V, and returns the grafted method's direction D. */
function graftDirection(method, s, g, n, k, o) {
  n = scale(o.graft_gain, n);
  if (method === "sgd") return n;
  const [a, b] = method === "adagrad" ? [1, 1] : [o.graft_beta, 1 - o.graft_beta];
  s.squares = mix(a, s.squares ?? zeros(g.shape), b, map(g, (x) => x * x));
  const v = method === "adam" ? scale(1 / (1 - a ** k), s.squares) : s.squares;
  return map(n, (x, i) => x / (Math.sqrt(v.data[i]) + o.graft_eps));
}

/** Updates each factor as A ← aA + b·Gram, and multiplies N by the roots. */
function precondition(s, g, n, k, o, a, b) {
  exponentsOf(g.shape, o).forEach((exponent, i) => {
    if (exponent === 0) return;
    const d = g.shape[i];
    const empty = zeros(d > o.max_dim ? [d] : [d, d]);
    const factor = (s[`factor${i}`] = gramUpdate(s[`factor${i}`] ?? empty, g, i, a, b));
    let root = s[`root${i}`] ?? empty;
    if (refreshes(k, o)) {
      const corrected = o.bias_correction ? scale(1 / (1 - a ** k), factor) : factor;
      root = inverseRoot(corrected, exponent, Math.max(o.eps, o.relative_ridge * norm(corrected)));
    }
    if (o.refresh_every !== 1 || o.start_step !== null) s[`root${i}`] = root;
    n = modeProduct(n, root, i);
  });
  return n;
}

/** The least norm that fresh roots could give the direction. */
function shortest(s, n, k, o, a) {
  const correction = o.bias_correction ? 1 - a ** k : 1;
  return exponentsOf(n.shape, o).reduce((least, exponent, i) => {
    if (exponent === 0) return least;
    const { shape, data } = s[`factor${i}`];
    const trace = sum(shape.length === 1 ? data : data.filter((_, j) => j % (shape[0] + 1) === 0));
    return least * ((1 + o.relative_ridge) * trace / correction + o.eps) ** -exponent;
  }, norm(n));
}

function cap(s, direction, n, k, o, a) {
  if (o.refresh_every === 1) return direction;
  const length = norm(direction);
  const least = Math.min(length, shortest(s, n, k, o, a));
  let c = s.refresh_norm?.data[0] ?? 0;
  if (refreshes(k, o)) c = 16 * length < c ? c : length;
  else if (least > 16 * c) c = least;
  s.refresh_norm = { shape: [], data: [c] };
  return length > c ? scale(c / length, direction) : direction;
}

function shampooDirection(s, g, n, k, o, a, b) {
  if (o.diagonal) return graftDirection("adam", s, g, n, k, o);
  const direction = precondition(s, g, n, k, o, a, b);
  if (o.graft === null) return cap(s, direction, n, k, o, a);
  const d = graftDirection(o.graft, s, g, n, k, o);
  if (k < (o.start_step ?? 1)) return d;
  return norm(direction) === 0 ? direction : scale(norm(d) / norm(direction), direction);
}

/** Each algorithm updates a block's state, and returns its direction U. */
export const ALGORITHMS = {
  adamw_shampoo(s, g, k, o) {
    const [, beta] = o.betas;
    o = { ...o, graft_beta: o.graft_beta ?? beta };
    return shampooDirection(s, g, signal(s, g, k, o), k, o, beta, 1 - beta);
  },

  shampoo(s, g, k, o) {
    return shampooDirection(s, g, g, k, { ...o, graft_beta: o.graft_beta ?? 0.999 }, 1, 1);
  },

  full_matrix_adagrad(s, block, k, o) {
    const d = block.data.length;
    const g = reshape(block, [d]);
    s.factor = gramUpdate(s.factor ?? zeros([d, d]), g, 0, 1, 1);
    const c = u ** 0.75 * norm(s.factor);
    const { w, q } = eigh(s.factor);
    const h = w.map((x) => o.delta + (x > c ? Math.sqrt(x) : 0));
    const weights = h.map((x, j) => (x > Math.sqrt(c) ? dot(q[j], g.data) / x : 0));
    return map(block, (_, i) => sum(weights.map((x, j) => x * q[j][i])));
  },
};

/** The update Δ of step k. `states` has one object for each block, and is changed in place. */
export function update(algorithm, options, x, g, states, k) {
  const o = { ...DEFAULTS, ...options };
  const direction = zeros(x.shape);
  blocksOf(x.shape, o).forEach(({ shape, positions }, b) => {
    const block = { shape, data: positions.map((i) => g.data[i]) };
    const result = ALGORITHMS[algorithm]((states[b] ??= {}), block, k, o);
    positions.forEach((position, i) => (direction.data[position] = result.data[i]));
  });
  return mix(-o.lr, direction, -o.lr * o.weight_decay, x);
}
