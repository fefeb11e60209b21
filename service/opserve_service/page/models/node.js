// One node: its arguments, its inputs and outputs with their shapes, and its weights.
import { api } from "../lib/api.js";
import { button, facts, fill, h, note, withCode } from "../lib/dom.js";
import { showShape } from "../lib/literals.js";
import { fromWire, sizeOf } from "../tensors/tensor.js";
import { tensorView } from "../tensors/view.js";
import { compact } from "./overview.js";

const SHOWN_UNASKED = 64; // elements of a weight
const ONNX_BOOKKEEPING = ["input_count", "output_count", "absent", "captures"];

export function nodePanel(model, figure, node) {
  const typeOf = (port) => h("span", { class: "hint" }, port.dtype, " ", showShape(port.shape));
  const link = (other) => button(other.name, () => figure.choose(other, true), { class: "link" });

  function weight(port) {
    const holder = h("div");
    async function load() {
      fill(holder, note("Reading…"));
      try {
        const { outputs } = await api("POST", ["graphs", figure.name, "forward"], { body: { inputs: {}, outputs: [port.name], digest: figure.digest } });
        fill(holder, tensorView(port.name, fromWire(outputs[0])));
      } catch (error) {
        fill(holder, h("p", { class: "problem" }, error.code === "digest_mismatch" ? "This version is no longer stored." : error.message));
      }
    }
    if (port.shape && sizeOf(port.shape) <= SHOWN_UNASKED) load();
    else fill(holder, h("code", {}, port.name), " ", button("Show values", load, { class: "quiet", "aria-label": `Show values of ${port.role}` }));
    return holder;
  }

  const inputs = node.inputs.map((port) =>
    h("div", { class: "port" }, h("b", {}, port.role), " ", typeOf(port), port.source == null ? weight(port) : h("div", {}, "from ", link(figure.nodes()[port.source]))));
  const outputs = node.outputs.map((port) => {
    const users = figure.nodes().filter((other) => other.inputs.some((x) => x.name === port.name));
    return h("div", { class: "port" }, h("b", {}, port.name), " ", typeOf(port), users.map((user) => h("div", {}, "to ", link(user))));
  });
  const isOnnx = node.op.startsWith("onnx::");
  const kwargs = Object.entries(node.kwargs).filter(([key, text]) => text !== "None" && !(isOnnx && ONNX_BOOKKEEPING.includes(key)));
  const [summary, table] = [h("p", { class: "note" }), facts(kwargs.map(([key, text]) => [key, h("code", {}, text)]))];
  const isOperator = !["input", "output"].includes(node.op);
  if (isOperator && !isOnnx) {
    api("GET", ["ops", node.op]).then(
      (info) => {
        fill(summary, withCode(info.doc.split("\n\n")[0]));
        for (const term of table.querySelectorAll("dt")) term.title = info.kwargs.find((x) => x.name === term.textContent)?.doc ?? "";
      },
      (error) => fill(summary, error.code === "not_found" ? "This server lacks the operator." : error.message),
    );
  }

  const names = node.outputs.map((port) => port.name).join(", ");
  const costs = [node.parameters > 0 && `${compact(node.parameters)} parameters`, node.flops > 0 && `${compact(node.flops)} FLOPs`].filter(Boolean);
  return [
    h("h2", {}, node.op.replace("onnx::", "")),
    h("p", {}, h("code", {}, node.name), figure !== model.figure && ` in ${figure.name}`),
    summary,
    costs.length > 0 && note(costs.join(" · ")),
    isOperator && figure === model.figure && h("div", { class: "row" }, button("Run up to here", () => model.runTo(names)), button("Extract up to here", () => model.extract(names))),
    kwargs.length > 0 && [h("h3", {}, "Arguments"), table],
    inputs.length > 0 && [h("h3", {}, "Inputs"), inputs],
    outputs.length > 0 && [h("h3", {}, "Outputs"), outputs],
  ];
}
