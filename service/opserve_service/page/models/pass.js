// Applying a pass: a verdict in words, and the model before and after with the changes marked.
import { address } from "../lib/address.js";
import { api } from "../lib/api.js";
import { button, count, fill, h, labelled, note, select, withCode } from "../lib/dom.js";
import { actionForm, at, field, kwargFields, STOPPING, textInput } from "../lib/forms.js";
import { showShape } from "../lib/literals.js";
import { drawing } from "./drawing.js";
import { downloadButtons } from "./overview.js";
import { storeAs } from "./storing.js";

const ROUNDING = 1e-3; // of the largest output

export function passPanel(model, passes) {
  const chooser = select(passes.map((pass) => pass.name));
  const [about, saveAs, verify] = [h("div"), textInput(), h("input", { type: "checkbox", checked: true })];
  const nameField = field("Save as", saveAs);
  const optionsOf = new Map(passes.map((pass) => [pass.name, kwargFields(pass.options)]));
  let [suggested, compared] = ["", null];

  function closeLast() {
    if (!compared) return;
    compared.root.remove();
    model.figure.mark(new Map());
    compared = null;
  }

  function choose(name) {
    chooser.value = name;
    fill(about, note(withCode(passes.find((pass) => pass.name === name).summary)), optionsOf.get(name).root);
    if (saveAs.value === suggested) saveAs.value = `${model.name}.${name}`;
    suggested = `${model.name}.${name}`;
  }

  async function apply({ signal }) {
    await model.settle();
    closeLast();
    const [before, steps] = [model.summary, [{ name: chooser.value, options: optionsOf.get(chooser.value).read() }]];
    async function store(save_as, headers, settings) {
      const digestNow = async () => (await model.section.list()).find(({ name }) => name === save_as)?.digest;
      const body = { passes: steps, save_as, shapes: before.shapes, verify: verify.checked, ...settings };
      const earlier = await digestNow();
      try {
        return await model.call("passes", body, { headers, signal });
      } catch (error) {
        // It may have been stored already, or be in the seconds that it takes to stop.
        for (const end = performance.now() + STOPPING; signal.aborted && performance.now() < end; ) {
          if ((await digestNow()) !== earlier) return model.section.go(save_as, `The pass had finished before it could be stopped, and saved ${save_as}.`);
          await new Promise((resolve) => setTimeout(resolve, 250));
        }
        throw error;
      }
    }
    const stored = await storeAs(saveAs.value.trim(), store).catch((error) => {
      throw error.message.includes("can't be stored") ? at(nameField, error) : error;
    });
    if (!stored) return null;
    const shapes = Object.fromEntries(stored.inputs.map(({ name }) => [name, before.shapes[name]]));
    const [after] = await Promise.all([api("POST", ["graphs", stored.name, "inspect"], { body: { shapes, digest: stored.digest } }), model.section.list()]);
    const [changes, isReplaced] = [compare(before, after), stored.name === model.name];
    if (isReplaced) await model.adopt(stored, shapes);
    compared = drawing(stored.name, model.showNode);
    model.stage[isReplaced ? "prepend" : "append"](compared.root);
    compared.draw(isReplaced ? before : after);
    const [left, right] = isReplaced ? [compared, model.figure] : [model.figure, compared];
    left.mark(changes.before, "Before");
    right.mark(changes.after, "After");
    return [
      verdict(stored.reports[0], changes),
      h("p", {}, "Saved as ", h("a", { href: address("models", stored.name), onclick: closeLast }, stored.name), "."),
      h("p", { class: "row" }, downloadButtons(after, "Download as ", async () => ({ ...(await api("GET", ["graphs", stored.name])), summary: after }))),
      button("Close the comparison", (event) => (closeLast(), event.target.remove(), saveAs.focus())),
    ];
  }

  const { form, result } = actionForm(
    [
      field("Pass", chooser),
      about,
      nameField,
      labelled("Verify on random inputs", verify),
      note("It uses the input shapes under “Model”. A size that is a number there may become fixed in the result."),
    ],
    { Apply: apply },
  );
  chooser.onchange = () => choose(chooser.value);
  choose("optimize");
  return {
    root: [form, result],
    prepare(name, options) {
      choose(name);
      optionsOf.get(name).write(options);
      form.dispatchEvent(new Event("input"));
      saveAs.focus();
    },
  };
}

/** Marks for both drawings, by node name: "removed", "added", or "changed" in its arguments or weights. */
function compare(before, after) {
  const essence = (node) => JSON.stringify([node.kwargs, node.inputs.map((port) => port.source == null && [port.name, port.shape])]);
  const [old, kept] = [new Map(before.nodes.map((node) => [node.name, node])), new Set(after.nodes.map((node) => node.name))];
  const marks = { before: new Map(before.nodes.map((node) => [node.name, "removed"])), after: new Map() };
  for (const node of after.nodes) {
    // A layer that swallows the nodes after it takes the last one's name.
    let former = old.get(node.name);
    while (former && former.op !== node.op) {
      former = before.nodes[former.inputs.find((port) => port.source != null)?.source];
      if (kept.has(former?.name)) former = null;
    }
    if (!former) marks.after.set(node.name, "added");
    else if (essence(former) === essence(node)) marks.before.delete(former.name);
    else {
      marks.before.set(former.name, "changed");
      marks.after.set(node.name, "changed");
    }
  }
  return marks;
}

function verdict({ pass, before, after, skipped, verify }, changes) {
  const more = (a, b) => Object.entries(a.ops).map(([op, number]) => [number - (b.ops[op] ?? 0), op.replace("onnx::", "")]).filter(([number]) => number > 0);
  const listed = (label, pairs) => pairs.length > 0 && h("li", {}, `${label} ${pairs.map((pair) => pair.join(" × ")).join(", ")}.`);
  const changed = [...changes.after.values()].filter((mark) => mark === "changed").length;
  const [tone, answers] = agreement(verify, pass);
  const isSame = !changes.before.size && !changes.after.size && before.parameter_bytes === after.parameter_bytes;
  const headline =
    after.nodes !== before.nodes ? `${pass} took the model from ${before.nodes.toLocaleString("en")} to ${count(after.nodes, "node")}.`
    : isSame ? `${pass} left the nodes as they were.`
    : `${pass} changed the model, which still has ${count(after.nodes, "node")}.`;
  const bytes = (x) => (x.parameter_bytes < 1e5 ? count(x.parameter_bytes, "byte") : `${(x.parameter_bytes / 1e6).toFixed(1)} MB`);
  return [
    h("div", { class: `verdict ${tone}` }, h("b", {}, headline), h("p", {}, answers)),
    h(
      "ul",
      {},
      listed("Removed", more(before, after)),
      listed("Added", more(after, before)),
      changed > 0 && h("li", {}, `Changed the arguments or weights of ${count(changed, "node")}.`),
      bytes(before) !== bytes(after) && h("li", {}, `The weights went from ${bytes(before)} to ${bytes(after)}.`),
    ),
    skipped.length > 0 && h("details", {}, h("summary", {}, `It left ${count(skipped.length, "node")} alone`), h("ul", {}, skipped.map((x) => h("li", {}, h("code", {}, x.node), `: ${x.reason}`)))),
  ];
}

function agreement(verify, pass) {
  if (!verify) return ["", "The outputs were not compared."];
  const { max_difference: difference, max_magnitude: magnitude, shapes } = verify;
  const on = `on random ${Object.entries(shapes).slice(0, 4).map(([name, shape]) => `${name} ${showShape(shape)}`).join(", ")}`;
  if (!difference) return ["good", `The outputs are exactly the same ${on}.`];
  if (difference > 1e300) return ["bad", `The outputs changed in shape, in text, or to or from NaN, ${on}.`];
  const figures = `by up to about ${difference < 1e-3 ? difference.toExponential(1) : +difference.toPrecision(2)}, where the largest is about ${+magnitude.toPrecision(2)}`;
  if (pass === "quantize") return ["", `The outputs differ ${figures}, ${on}. Check the result on your own data.`];
  return difference <= ROUNDING * magnitude ? ["good", `The outputs are the same but for rounding ${on}: they differ ${figures}.`] : ["bad", `The outputs changed ${on}: they differ ${figures}.`];
}
