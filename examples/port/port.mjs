// The protocol of docs/porting.md:  shampoo-ref check --port "node examples/port/port.mjs"

import { createInterface } from "node:readline";
import { ALGORITHMS, gramUpdate, inverseRoot, update } from "./optimizers.mjs";
import { map, mix, modeProduct, zeros } from "./tensor.mjs";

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
  features: [
    "several_parameters", "own_options", "schedules", "missing_gradients", "mixed_shapes", "resume",
    "refresh_schedules", "bfloat16_parameters", "float16_parameters",
  ],
};

/** To the nearest number of 16 bits, with ties to even. */
const ROUNDINGS = {
  float16: Math.f16round,
  bfloat16(x) {
    const split = x * (2 ** 45 + 1); // Veltkamp's splitting keeps the leading 53 − 45 bits.
    return split - (split - x);
  },
};

/** Takes a step of a 16-bit parameter, and returns how far it moves. */
function stepWithCarry(round, x, run, step) {
  const exact = map(x, (value, i) => {
    const carried = value + (run.carry?.data[i] ?? 0);
    return round(carried) === value ? carried : value;
  });
  const target = mix(1, exact, 1, step(exact));
  const moved = map(x, (value, i) => round(value + round(round(target.data[i]) - value)));
  run.carry = map(mix(1, target, -1, moved), Math.fround);
  return mix(1, moved, -1, x);
}

/** Each parameter has its own options, and a run with its own state and count. */
function train({ algorithm, options, schedule = {}, param_dtype, ...given }, saved) {
  const parameters = given.parameters ?? [{ ...given, name: "update" }];
  const runs = saved ?? parameters.map(() => ({ states: [given.state], k: given.steps_taken ?? 0 }));
  const outputs = parameters[0].gradients.map((_, i) => {
    const now = Object.fromEntries(Object.entries(schedule).map(([name, of]) => [name, of[i]]));
    const skip = parameters.some((p) => p.gradients[i]?.data.some((x) => !Number.isFinite(x)));
    const advance = (p, run) => {
      if (skip || p.gradients[i] === null) return zeros(p.param.shape);
      const o = { ...options, ...p.options, ...now };
      const step = (x) => update(algorithm, o, x, p.gradients[i], run.states, ++run.k);
      const round = ROUNDINGS[param_dtype];
      const delta = round ? stepWithCarry(round, p.param, run, step) : step(p.param);
      p.param = mix(1, p.param, 1, delta);
      return delta;
    };
    return Object.fromEntries(parameters.map((p, at) => [p.name, advance(p, runs[at])]));
  });
  if (given.tier === "step") Object.assign(outputs[0], runs[0].states[0]);
  return { outputs, runs };
}

function reply({ request, case: given, save, saved }) {
  if (request === "capabilities") return { protocol: 2, capabilities };
  const { id, tier, algorithm, operands, options } = given;
  try {
    if (tier === "primitive") return { id, outputs: [{ result: PRIMITIVES[algorithm](operands, options) }] };
    const { outputs, runs } = train(given, saved);
    return save ? { id, outputs, saved: runs } : { id, outputs };
  } catch (error) {
    return { id, error: String(error) };
  }
}

for await (const line of createInterface({ input: process.stdin })) {
  console.log(JSON.stringify(reply(JSON.parse(line))));
}
