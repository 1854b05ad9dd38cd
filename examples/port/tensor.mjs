// Dense tensors, as { shape, data } with row-major data, and a symmetric eigensolver.

export const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
export const range = (n) => Array.from({ length: n }, (_, i) => i);

export const zeros = (shape) => ({ shape, data: Array(product(shape)).fill(0) });
export const reshape = (t, shape) => ({ shape, data: t.data });
export const map = (t, f) => ({ shape: t.shape, data: t.data.map(f) });
export const scale = (a, t) => map(t, (x) => a * x);
export const mix = (a, s, b, t) => map(s, (x, i) => a * x + b * t.data[i]);
export const norm = (t) => t.data.reduce((a, x) => Math.hypot(a, x), 0); // cannot overflow
export const dot = (a, b) => sum(a.map((x, i) => x * b[i]));

export function matrix(n, entry) {
  return { shape: [n, n], data: range(n * n).map((i) => entry(Math.floor(i / n), i % n)) };
}

/** The rows of mat_axis(t). */
export function unfold(t, axis) {
  const stride = product(t.shape.slice(axis + 1));
  const rows = range(t.shape[axis]).map(() => []);
  t.data.forEach((x, i) => rows[Math.floor(i / stride) % rows.length].push(x));
  return rows;
}

/** t multiplied along one axis by a square matrix, or by a diagonal one given as a vector. */
export function modeProduct(t, p, axis) {
  const stride = product(t.shape.slice(axis + 1));
  const n = t.shape[axis];
  return map(t, (x, i) => {
    const j = Math.floor(i / stride) % n;
    if (p.shape.length === 1) return p.data[j] * x;
    return sum(range(n).map((l) => p.data[j * n + l] * t.data[i + (l - j) * stride]));
  });
}

/** Eigenvalues w and eigenvectors q (one to a row), by cyclic Jacobi rotations. */
export function eigh(symmetric) {
  const n = symmetric.shape[0];
  const a = unfold(symmetric, 0);
  const q = range(n).map((i) => range(n).map((j) => (i === j ? 1 : 0)));
  const negligible = 1e-3 * Number.EPSILON * norm(symmetric);
  for (let sweep = 0; sweep < 100; sweep++) {
    let settled = true;
    for (let i = 0; i < n; i++) {
      for (let j = i + 1; j < n; j++) {
        if (Math.abs(a[i][j]) <= negligible) continue;
        rotate(a, q, i, j);
        settled = false;
      }
    }
    if (settled) return { w: a.map((row, i) => row[i]), q };
  }
  throw new Error("the eigensolver did not converge");
}

/** The rotation that zeroes a[i][j], applied to both sides of a and to the rows of q. */
function rotate(a, q, i, j) {
  const cot = (a[j][j] - a[i][i]) / (2 * a[i][j]);
  const tan = (cot < 0 ? -1 : 1) / (Math.abs(cot) + Math.hypot(1, cot));
  const c = 1 / Math.hypot(1, tan);
  const s = tan * c;
  for (const m of [a, q]) {
    const [x, y] = [m[i], m[j]];
    for (let l = 0; l < x.length; l++) {
      const v = x[l];
      x[l] = c * v - s * y[l];
      y[l] = s * v + c * y[l];
    }
  }
  for (const row of a) {
    const v = row[i];
    row[i] = c * v - s * row[j];
    row[j] = s * v + c * row[j];
  }
  a[i][j] = a[j][i] = 0;
}
