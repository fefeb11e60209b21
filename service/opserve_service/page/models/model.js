// One model: its drawing, beside tabs for the whole, a node, running it, and passes.
import { remember } from "../lib/address.js";
import { api } from "../lib/api.js";
import { button, fill, h, newId, note } from "../lib/dom.js";
import { drawing } from "./drawing.js";
import { nodePanel } from "./node.js";
import { deleteButton, overviewPanel } from "./overview.js";
import { passPanel } from "./pass.js";
import { runPanel } from "./run.js";

function tabs(titles, onchoose) {
  const panels = Object.fromEntries(titles.map((title) => [title, h("div", { role: "tabpanel", id: newId(), "aria-label": title })]));
  const buttons = titles.map((title) => button(title, () => choose(title), { role: "tab", "aria-controls": panels[title].id }));

  function choose(chosen) {
    titles.forEach((title, place) => {
      panels[title].hidden = title !== chosen;
      Object.assign(buttons[place], { ariaSelected: String(title === chosen), tabIndex: title === chosen ? 0 : -1 });
    });
    onchoose(chosen);
  }

  function onkeydown(event) {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    const next = step && buttons.at((buttons.indexOf(event.target) + step) % buttons.length);
    next?.focus();
    next?.click();
  }
  return { root: h("aside", {}, h("div", { role: "tablist", onkeydown }, buttons), Object.values(panels)), panels, choose };
}

/** `section` has `go(name, notice)`, and `list()` to read the stored names again. */
export function modelView({ name, digest }, section) {
  const [root, stage] = [h("div", { class: "model" }), h("div", { class: "stage" })];
  const state = { tab: "Model" };
  const keep = () => parts?.run && !isOpening && remember("models", name, { ...state, ...parts.overview.saved(), ...parts.run.saved() });
  const side = tabs(["Model", "Node", "Run", "Passes"], (tab) => ((state.tab = tab), keep()));
  root.oninput = keep;
  const figure = drawing(name, showNode);
  let [parts, loading, isOpening] = [null, null, false];

  /** What the tabs share. `summary` is the server's account of the graph under the shapes that the user gave. */
  const model = {
    name,
    section,
    figure,
    stage,
    summary: null,
    digest,
    /** Every request is for the graph that is drawn. */
    call: (route, body, options) => api("POST", ["graphs", name, route], { body: { ...body, digest: model.digest }, ...options }).catch(model.failed),
    failed(error) {
      if (error.code !== "digest_mismatch" || error.message.includes("If-None-Match")) throw error;
      section.go(name, `${name} has been replaced on the server. This is the new one.`);
      throw new Error(`${name} has been replaced.`);
    },
    /** Go on with the version that a pass has just stored under this name. */
    async adopt(stored, shapes) {
      const typed = parts.run.saved();
      [model.digest, parts] = [stored.digest, { pass: parts.pass }];
      await model.reshape(shapes);
      describe((await api("GET", ["graphs", name])).inputs);
      parts.run.restore(typed);
      keep();
    },
    async reshape(shapes) {
      model.summary = await model.call("inspect", { shapes });
      figure.draw(model.summary);
      parts?.run?.update();
      if (figure.chosen()) showNode(figure, figure.chosen(), false);
    },
    /** Take up any shapes that were typed but not yet applied. */
    settle: () => parts.overview.apply(),
    showTab: side.choose,
    showNode,
    runTo: (outputs) => (side.choose("Run"), parts.run.wantOutputs(outputs)),
    extract: (outputs) => (side.choose("Passes"), parts.pass.prepare("extract", { outputs })),
  };

  /** `from` is this model's drawing, or that of a pass's result. */
  function showNode(from, node, bringForward = true) {
    fill(side.panels.Node, nodePanel(model, from, node));
    if (from === figure) state.node = node.name;
    if (bringForward) side.choose("Node");
  }

  function describe(inputs) {
    model.inputs = inputs;
    Object.assign(parts, { overview: overviewPanel(model), run: runPanel(model) });
    fill(side.panels.Model, parts.overview.root);
    fill(side.panels.Node, note("Click a node, or find one by name, to see its arguments, shapes and weights."));
    fill(side.panels.Run, parts.run.root);
  }

  async function load() {
    fill(root, note("Reading the model…"));
    const [info, { passes }] = await Promise.all([api("GET", ["graphs", name]), api("GET", ["passes"]), model.reshape({})]);
    parts = { pass: passPanel(model, passes) };
    describe(info.inputs);
    fill(side.panels.Passes, parts.pass.root);
    fill(stage, figure.root);
    fill(root, stage, side.root);
  }

  async function open({ tab = state.tab, node = state.node, ...query }) {
    try {
      await (loading ??= load());
    } catch (error) {
      loading = null;
      return fill(root, h("div", { class: "welcome" }, h("p", { class: "problem", role: "alert" }, error.message), deleteButton(model)));
    }
    isOpening = true;
    side.choose(Object.hasOwn(side.panels, tab) ? tab : "Model");
    parts.run.restore(query);
    await parts.overview.restore(query);
    isOpening = false;
    const found = node && figure.find(node);
    if (found) showNode(figure, found, false);
    keep();
    figure.reveal(found);
  }

  return { root, open, isCurrent: (now) => now === model.digest };
}
