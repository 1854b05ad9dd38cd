// The options `batch_axes`, `merge` and `block_size` of docs/specification.md.

import { product, range } from "./tensor.mjs";

function mergedShape(shape, merge) {
  if (shape.length === 0) return [1];
  if (merge === null) return shape;
  if (merge === "first") return shape.length <= 2 ? shape : [shape[0], product(shape.slice(1))];
  if (merge === "last") return shape.length <= 2 ? shape : [product(shape.slice(0, -1)), shape.at(-1)];
  const merged = [];
  for (const length of shape.filter((d) => d !== 1).reverse()) {
    if (merged.length && length * merged[0] <= merge) merged[0] *= length;
    else merged.unshift(length);
  }
  return merged.length ? merged : [1];
}

function pieces(length, size) {
  const lengths = Array.isArray(size) ? size : range(Math.ceil(length / size)).map(() => size);
  const indices = range(length);
  return lengths.map((count) => indices.splice(0, count));
}

/** The flat positions that these axes of `shape` run through, in row-major order. */
function offsets(shape, axes) {
  const along = (axis) => range(shape[axis]).map((i) => i * product(shape.slice(axis + 1)));
  return axes.reduce((found, axis) => found.flatMap((at) => along(axis).map((i) => at + i)), [0]);
}

/** A parameter's blocks in row-major order: each one's shape, and its entries' flat positions. */
export function blocksOf(shape, { batch_axes, merge, block_size }) {
  if (product(shape) === 0) return [];
  const isBatch = (axis) => batch_axes.includes(axis) || batch_axes.includes(axis - shape.length);
  const axes = range(shape.length).filter((axis) => !isBatch(axis));
  let blocks = [{ shape: [], positions: [0] }];
  mergedShape(axes.map((axis) => shape[axis]), merge).forEach((length, axis) => {
    const size = Array.isArray(block_size) ? block_size[axis] : block_size;
    blocks = blocks.flatMap((block) =>
      pieces(length, size ?? length).map((piece) => ({
        shape: [...block.shape, piece.length],
        positions: block.positions.flatMap((outer) => piece.map((i) => outer * length + i)),
      })),
    );
  });
  const within = offsets(shape, axes);
  return offsets(shape, range(shape.length).filter(isBatch)).flatMap((start) =>
    blocks.map((block) => ({ ...block, positions: block.positions.map((i) => start + within[i]) })),
  );
}
