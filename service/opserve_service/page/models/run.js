// Running a model on files, typed values or random data, with the time by node.
import { api } from "../lib/api.js";
import { button, count, duration, fill, h, labelled, note } from "../lib/dom.js";
import { actionForm, at, field, textInput } from "../lib/forms.js";
import { showShape } from "../lib/literals.js";
import { tensorInput } from "../tensors/input.js";
import { fromWire, random, toWire } from "../tensors/tensor.js";
import { tensorView } from "../tensors/view.js";

const ROWS_AT_FIRST = 10;

export function runPanel(model) {
  const [sizeFields, sizeRow] = [new Map(), h("div", { class: "row sizes" })];
  const [wanted, timed] = [textInput({ placeholder: "the model's own" }), h("input", { type: "checkbox", checked: true })];
  const inputs = model.inputs.map(({ name, dtype }) => {
    const input = tensorInput(name, { dtype, hint: " ", placeholder: "random data; or type values", like: () => sized(name, {}), resize: true });
    return { name, dtype, ...input };
  });

  /** An input's shape, with each name as another input has it, or else as the user chose. */
  function sized(name, learned) {
    return model.summary.shapes[name]?.map((dim) => (typeof dim === "number" ? dim : (learned[dim] ?? Number(sizeFields.get(dim)?.value || NaN))));
  }

  function update() {
    const { sizes } = model.summary;
    const names = Object.keys(sizes);
    for (const name of names) if (!sizeFields.has(name)) sizeFields.set(name, textInput({ size: 4, inputmode: "numeric", value: sizes[name] }));
    fill(sizeRow, names.length > 0 && note("Sizes for random data:"), names.map((name) => labelled(name, sizeFields.get(name))));
    for (const { name, root } of inputs) root.querySelector(".hint").textContent = showShape(model.figure.find(name).outputs[0].shape);
  }

  async function tensors() {
    const [given, learned] = [await Promise.all(inputs.map((input) => input.read())), {}];
    given.forEach((tensor, place) => tensor?.shape.forEach((size, axis) => (learned[model.summary.shapes[inputs[place].name]?.[axis]] = size)));
    const shapes = Object.fromEntries(inputs.map(({ name }, place) => [name, given[place]?.shape ?? sized(name, learned)]));
    if (!Object.values(shapes).every((shape) => (shape ?? []).every((size) => Number.isInteger(size) && size >= 0))) {
      throw new Error("For random data, each named size needs a whole number.");
    }
    const inferred = Object.values(shapes).includes(undefined) ? await api("POST", ["graphs", model.name, "infer_shape"], { body: { shapes } }) : {};
    return inputs.map(({ name, dtype, root }, place) => {
      try {
        if (given[place]) return { name, tensor: given[place] };
        const shape = shapes[name] ?? inferred.arguments[name] ?? inferred.aux[name];
        if (!shape?.every(Number.isInteger)) throw new Error("For random data, give this input's shape under “Model”.");
        return { name, tensor: random(dtype, shape), isRandom: true };
      } catch (error) {
        throw at(root, error);
      }
    });
  }

  /** The drawing shows the names of nodes, and the server takes those of their outputs. */
  function outputNames() {
    const ports = new Set(model.summary.nodes.flatMap((node) => node.outputs.map((port) => port.name)));
    const names = wanted.value.split(",").map((name) => name.trim().replace(/^(["'])(.*)\1$/, "$2")).filter(Boolean);
    return names.flatMap((name) => (ports.has(name) ? name : (model.figure.find(name)?.outputs.map((port) => port.name) ?? name)));
  }

  async function run(options) {
    await model.settle();
    const [used, outputs] = [await tensors(), outputNames()];
    const body = { inputs: Object.fromEntries(used.map((x) => [x.name, toWire(x.tensor)])), ...(outputs.length && { outputs }) };
    const reply = await model.call("forward", body, options).catch((error) => {
      throw error.message.startsWith("no output named") ? at(wanted.closest(".field"), error) : error;
    });
    // The first run plans and warms the caches, so it is the second that is timed.
    const { profile } = timed.checked ? await model.call("forward", { ...body, profile: true }, options) : {};
    model.figure.showTimes(profile ?? []);
    const madeUp = used.filter((x) => x.isRandom).map((x) => `${x.name} ${showShape(x.tensor.shape)}`);
    return [
      h("h3", {}, "Outputs"),
      madeUp.length > 0 && note(`With random ${madeUp.slice(0, 4).join(", ")}${madeUp.length > 4 ? ` and ${madeUp.length - 4} more` : ""}.`),
      reply.outputs.map((tensor, place) => tensorView(reply.output_names[place], fromWire(tensor), { ranked: true })),
      reply.seed != null && note(`Seed ${reply.seed}.`),
      profile?.length > 0 && times(model.figure, profile),
    ];
  }

  const { form, result } = actionForm(
    [h("h3", {}, "Inputs"), inputs.map((x) => x.root), sizeRow, field("Outputs", wanted, { hint: "any nodes' names" }), labelled("Time each node", timed)],
    { Run: run },
  );
  update();
  return {
    root: [form, result],
    update,
    saved: () => Object.assign(wanted.value ? { outputs: wanted.value } : {}, ...inputs.map((input) => input.saved())),
    restore(query) {
      wanted.value = query.outputs ?? wanted.value;
      for (const input of inputs) input.restore(query);
    },
    wantOutputs(names) {
      wanted.value = names;
      form.requestSubmit();
    },
  };
}

function times(figure, profile) {
  const total = profile.reduce((sum, row) => sum + row.seconds, 0);
  const rows = profile.toSorted((a, b) => b.seconds - a.seconds);
  const line = ({ node, op, kind, seconds }) =>
    h(
      "tr",
      {},
      h("td", {}, button(node, () => figure.reveal(figure.find(node)), { class: "link" }), h("div", { class: "hint" }, `${op.replace("onnx::", "")} · ${kind}`)),
      h("td", {}, duration(seconds), h("progress", { value: seconds, max: rows[0].seconds, "aria-hidden": "true" })),
      h("td", {}, `${((100 * seconds) / total).toFixed(1)}%`),
    );
  const body = h("tbody", {}, rows.slice(0, ROWS_AT_FIRST).map(line));
  const more = button(`Show all ${rows.length}`, () => (fill(body, rows.map(line)), more.remove()));
  return [
    h("h3", {}, "Time by node"),
    note(`${duration(total)} in ${count(rows.length, "step")}. Nodes that run as one kernel count under one name.`),
    h("table", { class: "times" }, h("thead", {}, h("tr", {}, ["Node", "Time", "Share"].map((title) => h("th", {}, title)))), body),
    rows.length > ROWS_AT_FIRST && more,
  ];
}
