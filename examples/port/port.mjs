// The protocol of docs/porting.md:  shampoo-ref check --port "node examples/port/port.mjs"

import { createInterface } from "node:readline";
import { ALGORITHMS, gramUpdate, inverseRoot, update } from "./optimizers.mjs";
import { mix, modeProduct, zeros } from "./tensor.mjs";

const PRIMITIVES = {
  gram_update: (x, o) => gramUpdate(x.factor, x.gradient, o.axis, o.keep, o.weight),
  inverse_root: (x, o) => inverseRoot(x.factor, o.exponent, o.eps),
  mode_product: (x, o) => modeProduct(x.tensor, x.matrix, o.axis),
};

const COMMON = ["lr", "weight_decay", "batch_axes", "merge", "block_size", "block_size_per_axis", "on_nonfinite"];

const capabilities = {
  name: "example port",
  version: `Node ${process.versions.node}`,
  algorithms: {
    ...Object.fromEntries(Object.keys({ ...PRIMITIVES, ...ALGORITHMS }).map((name) => [name, null])),
    full_matrix_adagrad: [...COMMON, "delta"], // It has no composite step.
  },
  tiers: ["primitive", "step", "trajectory"],
  profiles: ["float64"],
  rules: ["raised_ridge_rule", "rank_rule", "quiet_rule"],
};

/** The outputs of a case with several parameters. Each has its own options, state and count. */
function several({ algorithm, options, parameters, schedule = {} }) {
  const runs = parameters.map((given) => ({ ...given, states: [], k: 0 }));
  return parameters[0].gradients.map((_, i) => {
    const now = Object.fromEntries(Object.entries(schedule).map(([name, of]) => [name, of[i]]));
    const skip = runs.some((run) => run.gradients[i]?.data.some((x) => !Number.isFinite(x)));
    const step = (run) => {
      if (skip || run.gradients[i] === null) return zeros(run.param.shape);
      const o = { ...options, ...run.options, ...now };
      const delta = update(algorithm, o, run.param, run.gradients[i], run.states, ++run.k);
      run.param = mix(1, run.param, 1, delta);
      return delta;
    };
    return Object.fromEntries(runs.map((run) => [run.name, step(run)]));
  });
}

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
  if (message.request === "capabilities") return { protocol: 2, capabilities };
  try {
    return { id: message.case.id, outputs: (message.case.parameters ? several : outputs)(message.case) };
  } catch (error) {
    return { id: message.case.id, error: String(error) };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(reply(JSON.parse(line))));
}
