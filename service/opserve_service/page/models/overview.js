// A model as a whole: its size, its inputs' shapes, its files, and deleting it.
import { api, send } from "../lib/api.js";
import { ask, button, download, facts, fill, h, note } from "../lib/dom.js";
import { at, clearProblems, field, showProblem, textInput } from "../lib/forms.js";
import { parseShape, showShape } from "../lib/literals.js";

const FILES = { onnx: ["ONNX", ".onnx"], symbol: ["MXNet symbol", "-symbol.json"], params: ["MXNet params", "-0000.params"] };

export const compact = (number) => number.toLocaleString("en", { notation: number < 10_000 ? "standard" : "compact", maximumSignificantDigits: 4 }).replace("B", "G");

/** A button that is busy while its action runs, and has the action's error after it. */
function attempt(text, action, attributes) {
  const problem = h("span", { class: "problem", role: "alert" });
  const made = button(text, async () => {
    if (made.ariaBusy) return;
    [made.ariaBusy, problem.textContent] = ["true", ""];
    await action().catch((error) => (problem.textContent = error.message));
    made.ariaBusy = null;
  }, attributes);
  return [made, problem];
}

/** One for each file that its format's own tools open. `current()` gives the model's name, inputs and summary. */
export function downloadButtons({ is_mxnets }, prefix, current) {
  async function save(format) {
    const { name, inputs, summary, failed } = await current();
    const shapes = JSON.stringify(Object.fromEntries(inputs.filter(({ shape }) => !shape).map((x) => [x.name, summary.shapes[x.name]])));
    const response = await send("GET", ["graphs", name, "file"], { query: { format, shapes, digest: summary.digest } }).catch(failed);
    download(name + FILES[format][1], await response.blob());
  }
  return Object.entries(FILES).filter(([format]) => is_mxnets || format === "onnx").map(([format, [title]]) => attempt(prefix + title, () => save(format)));
}

export function deleteButton({ name, section }) {
  async function remove() {
    if (!(await ask(`Delete ${name}?`, h("p", {}, "Programs that call it will fail. This can't be undone."), { Delete: "danger" }))) return;
    await api("DELETE", ["graphs", name]);
    await section.go("", `Deleted ${name}.`);
  }
  return attempt("Delete this model", remove, { class: "danger" });
}

export function overviewPanel(model) {
  const [about, problem] = [h("div"), h("p", { class: "problem", role: "alert" })];
  const inputs = model.inputs.map(({ name, dtype }) => {
    const shape = model.summary.shapes[name];
    const input = textInput({ value: shape?.length ? shape.join(", ") : shape && "()", placeholder: model.figure.find(name).outputs[0].shape ? "follows from the others" : "such as N, 3, 224, 224" });
    return { name, input, root: field(name, input, { hint: dtype }) };
  });
  const typed = () => Object.fromEntries(inputs.filter((x) => x.input.value.trim()).map((x) => [x.name, parseShape(x.input.value)]));
  let applied = JSON.stringify(typed());

  function describe() {
    const { nodes, parameters, flops, outputs, constraints, missing_ops } = model.summary;
    const ports = new Map(nodes.flatMap((node) => node.outputs).map((port) => [port.name, port]));
    fill(
      about,
      constraints.length > 0 && note(`The sizes must satisfy ${constraints.join("; ")}.`),
      !parameters && inputs.some((x) => !x.input.value) && note("This model has no weights of its own. Any that it needs are among its inputs."),
      h("h3", {}, "Outputs"),
      outputs.map((name) => h("p", { class: "port" }, h("b", {}, name), " ", h("span", { class: "hint" }, ports.get(name)?.dtype, " ", showShape(ports.get(name)?.shape)))),
      h("h3", {}, "Size"),
      facts([
        ["Nodes", nodes.filter((node) => node.op !== "input").length.toLocaleString("en")],
        ["Parameters", compact(parameters)],
        ["FLOPs", flops == null ? "known once every size is a number" : compact(flops)],
      ]),
      missing_ops.length > 0 && h("p", { class: "problem" }, `This server lacks the operators ${missing_ops.join(", ")}. The model runs only up to them.`),
    );
  }

  async function apply() {
    const shapes = typed();
    clearProblems(form);
    if (JSON.stringify(shapes) === applied) return;
    try {
      await model.reshape(shapes);
    } catch (error) {
      showProblem(form, inputs.length === 1 ? at(inputs[0].root, error) : error, problem);
      throw new Error(`The input shapes under “Model” don't fit: ${error.message}`);
    }
    applied = JSON.stringify(shapes);
    describe();
  }

  const suggested = new Map(inputs.map(({ name, input }) => [name, input.value]));
  const saved = () => Object.fromEntries(inputs.filter((x) => x.input.value !== suggested.get(x.name)).map((x) => [`~shape.${x.name}`, x.input.value]));

  function restore(query) {
    for (const { name, input } of inputs) input.value = query[`~shape.${name}`] ?? input.value;
    return apply().catch(() => {}); // which has shown it
  }

  const onsubmit = (event) => {
    event.preventDefault();
    apply().catch(() => {}); // which has shown it
  };
  const form = h("form", { onsubmit }, inputs.map((x) => x.root), problem, inputs.length > 0 && h("button", {}, "Show shapes"));
  describe();
  const downloads = h("div", { class: "row" }, downloadButtons(model.summary, "", () => apply().then(() => model)));
  const root = [h("h3", {}, "Input shapes"), note("A size is a number or a name.", model.inputs.some(({ shape }) => !shape) && " The model's file doesn't give them all, so check these guesses."), form, about, h("h3", {}, "Download"), downloads, h("p", { class: "row" }, deleteButton(model))];
  return { root, apply, saved, restore };
}
