// The protocol of docs/porting.md:  shampoo-ref check --port "node examples/port/port.mjs"

import { createInterface } from "node:readline";
import { ALGORITHMS, OPTIONS, gramUpdate, inverseRoot, update } from "./optimizers.mjs";
import { mix, modeProduct } from "./tensor.mjs";

const PRIMITIVES = {
  gram_update: (x, o) => gramUpdate(x.factor, x.gradient, o.axis, o.keep, o.weight),
  inverse_root: (x, o) => inverseRoot(x.factor, o.exponent, o.eps),
  mode_product: (x, o) => modeProduct(x.tensor, x.matrix, o.axis),
};

const capabilities = {
  name: "example port",
  version: `Node ${process.versions.node}`,
  algorithms: Object.fromEntries([
    ...Object.keys(PRIMITIVES).map((name) => [name, null]),
    ...Object.keys(ALGORITHMS).map((name) => [name, OPTIONS]),
  ]),
  tiers: ["primitive", "step", "trajectory"],
  profiles: ["float64"],
  rules: ["raised_ridge_rule", "rank_rule", "quiet_rule"],
};

function outputs({ tier, algorithm, options, operands, param, gradients, ...start }) {
  if (tier === "primitive") return [{ result: PRIMITIVES[algorithm](operands, options) }];
  const states = [start.state];
  return gradients.map((gradient, i) => {
    const k = (start.steps_taken ?? 0) + i + 1;
    const delta = update(algorithm, options, param, gradient, states, k);
    param = mix(1, param, 1, delta);
    return tier === "step" ? { update: delta, ...states[0] } : { update: delta };
  });
}

function reply(message) {
  if (message.request === "capabilities") return { protocol: 1, capabilities };
  try {
    return { id: message.case.id, outputs: outputs(message.case) };
  } catch (error) {
    return { id: message.case.id, error: String(error) };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(reply(JSON.parse(line))));
}
