// The options `merge` and `block_size` of docs/specification.md.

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
  return range(Math.ceil(length / size)).map((i) => range(length).slice(i * size, (i + 1) * size));
}

/** A parameter's blocks in row-major order: each one's shape, and its entries' flat positions. */
export function blocksOf(shape, { merge, block_size }) {
  if (product(shape) === 0) return [];
  let blocks = [{ shape: [], positions: [0] }];
  for (const length of mergedShape(shape, merge)) {
    blocks = blocks.flatMap((block) =>
      pieces(length, block_size ?? length).map((piece) => ({
        shape: [...block.shape, piece.length],
        positions: block.positions.flatMap((outer) => piece.map((i) => outer * length + i)),
      })),
    );
  }
  return blocks;
}
