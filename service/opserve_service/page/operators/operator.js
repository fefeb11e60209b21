// One operator: its description, a form that starts with a sample, and its results and gradients.
import { remember } from "../lib/address.js";
import { api } from "../lib/api.js";
import { fill, h, labelled, note, released, withCode } from "../lib/dom.js";
import { actionForm, at, clearProblems, field, kwargFields, showProblem, textInput, unquoted } from "../lib/forms.js";
import { tensorInput } from "../tensors/input.js";
import { filled, fromWire, isFloating, toWire } from "../tensors/tensor.js";
import { tensorView } from "../tensors/view.js";
import { snippets } from "./snippets.js";

const EXPLAINED_AT_FIELDS = /^(Args|Arguments|Keyword Args|Parameters):?\n/;

function heading(name, { name: canonical, doc, origin }) {
  const paragraph = (text) => (/\n( |-)/.test(text) ? h("pre", { class: "wrapped" }, text) : h("p", {}, withCode(text)));
  return [
    h("h2", { tabindex: -1 }, name, origin && h("i", {}, origin)),
    canonical !== name && note(`Another name for ${canonical}.`),
    h("div", { class: "prose" }, doc.split(/\n\s*\n/).filter((text) => !EXPLAINED_AT_FIELDS.test(text)).map(paragraph)),
  ];
}

/** Fields by name, of which some are shown. One that is hidden keeps its value for when it returns. */
function tensorList(kind, options) {
  const [root, made] = [h("div", { class: kind }), new Map()];
  const list = { root, fields: [] };
  list.show = (names) => {
    for (const name of names) if (!made.has(name)) made.set(name, tensorInput(name, options(name)));
    const fields = names.map((name) => made.get(name));
    if (fields.length !== list.fields.length || fields.some((x, place) => x !== list.fields[place])) {
      for (const old of list.fields) if (!fields.includes(old)) old.root.remove();
      fields.forEach((x, place) => root.children[place] === x.root || root.insertBefore(x.root, root.children[place]));
    }
    list.fields = fields;
  };
  list.read = () => Promise.all(list.fields.map((x) => x.read()));
  return list;
}

export function operatorView(name, info) {
  if (info.name === "Custom" || info.kwargs.some((kwarg) => kwarg.type === "graph")) {
    const rows = info.kwargs.map((kwarg) => h("p", {}, h("code", {}, kwarg.name), " ", withCode(kwarg.doc ?? "")));
    return { info, root: h("div", {}, heading(name, info), note("It is only used as a node of a model, so it has no sample."), rows), open() {} };
  }
  const call = (route, body, options) => api("POST", ["ops", name, route], { body, ...options });
  let [described, docs, latest, opened, isOpening] = [null, {}, null, null, false];

  const kwargs = kwargFields(info.kwargs);
  const unlisted = textInput({ placeholder: "name=value; other=value" });
  const takesAny = info.origin === "plugin" && !info.kwargs.length; // a class need not list its kwargs
  const [train, seed] = [h("input", { type: "checkbox" }), textInput({ size: 14, inputmode: "numeric", placeholder: "any" })];
  const seedField = field("seed", seed, { doc: "The same seed gives the same random numbers." });
  const inputs = tensorList("inputs", (input) => ({ doc: docs[input], hint: described.aux.includes(input) && "state", placeholder: "none" }));
  const outGrads = tensorList("out_grads", () => ({ placeholder: "all ones" }));
  const gradientPart = h("details", { hidden: true }, h("summary", {}, "Gradients of the outputs, for backward"), outGrads.root);
  const [code, tier] = [snippets(name), h("p", { class: "note" })];

  function env() {
    const pairs = unlisted.value.split(";").filter((x) => x.trim()).map((x) => x.split(/=(.*)/s).map((part) => part.trim()));
    if (!/^\d*$/.test(seed.value.trim())) throw at(seedField, new Error("A seed is a whole number."));
    return {
      kwargs: { ...Object.fromEntries(pairs.map(([key, text = ""]) => [key, unquoted(text)])), ...kwargs.read() },
      ...(train.checked && { is_train: true }),
      ...(seed.value.trim() && { seed: Number(seed.value) }),
    };
  }

  /** Show the inputs that the kwargs call for. Those that the user hasn't touched get samples that fit the rest. */
  async function fit() {
    const own = await Promise.all(inputs.fields.map((x) => (x.isOwn() ? x.read().catch(() => null) : null)));
    const shapes = own.map((x) => x?.shape ?? null);
    const now = env();
    const [description, sample] = await Promise.all([call("describe", now), call("sample", { kwargs: now.kwargs, shapes })]);
    await released();
    [described, docs] = [description, sample.docs];
    inputs.show([...described.arguments, ...described.aux]);
    inputs.fields.forEach((x, place) => sample.inputs[place] && x.offer(fromWire(sample.inputs[place])));
    outGrads.show(described.outputs.map((output) => `${output}_grad`));
    seedField.hidden = !described.resources.includes("random") && !seed.value;
    for (const part of [gradientPart, ...buttons.slice(1)]) part.hidden = !described.backward_dependency;
    await showCode();
    const tensors = info.origin ? await inputs.read().catch(() => null) : null;
    const specs = tensors && { shapes: tensors.map((x) => x?.shape ?? null), dtypes: tensors.map((x) => x?.dtype ?? null) };
    const { compiled, reason } = specs ? await call("describe", { ...now, ...specs }).catch(() => ({})) : description;
    await released();
    fill(tier, compiled ? "It is compiled, for inputs like these." : reason && withCode(`It runs by value, at NumPy's speed, because of ${reason}`));
  }

  const body = async () => ({ inputs: (await inputs.read()).map((x) => x && toWire(x)), ...env() });
  const showCode = () => body().catch(() => null).then(code.show);
  const saved = () => Object.assign(
    kwargs.typed(),
    Object.fromEntries(Object.entries({ "~kwargs": unlisted.value, "~seed": seed.value, "~train": train.checked && "1" }).filter(([, x]) => x)),
    ...[...inputs.fields, ...outGrads.fields].map((x) => x.saved()),
  );

  /** One at a time, so that the newest has the last word. */
  const refit = () => (latest = Promise.resolve(latest).catch(() => {}).then(fit));

  async function check() {
    const error = await refit().then(() => null, (caught) => caught);
    await released();
    clearProblems(kwargs.root);
    problem.textContent = "";
    if (error) showProblem(form, error, problem);
  }

  async function request() {
    await opened;
    await refit();
    return body();
  }

  const views = (names, tensors) => tensors.map((tensor, place) => tensor && tensorView(names[place], fromWire(tensor)));
  const blocks = (rows, title) => Object.entries(rows).map(([a, row]) => views(Object.keys(row).map((b) => title(a, b)), Object.values(row)));
  const approximate = () => described.approximate_gradient && note("These are estimates, by finite differences.");
  const results = (reply) => [
    h("h3", {}, "Outputs"),
    views(described.outputs, reply.outputs),
    reply.aux && [h("h3", {}, "States after the call"), views(described.aux, reply.aux)],
    reply.seed != null && note(`Seed ${reply.seed}. Enter it under “seed” for the same numbers again.`),
  ];

  /** Forward, and a gradient for each of its outputs. */
  async function weighted(options) {
    const [body, given] = [await request(), await outGrads.read()];
    const forward = await call("forward", body, options);
    const ones = ({ dtype, shape }) => (isFloating(dtype) ? filled(dtype, shape, () => 1) : null);
    const out_grads = forward.outputs.map((output, place) => given[place] ?? ones(output)).map((x) => x && toWire(x));
    return { forward, isGiven: given.some(Boolean), body: { ...body, seed: forward.seed, out_grads } };
  }

  async function gradients(options) {
    const { forward, isGiven, body } = await weighted(options);
    const { in_grads } = await call("backward", body, options);
    const without = described.arguments.filter((_, place) => !in_grads[place]);
    return [
      results(forward),
      h("h3", {}, "Gradients"),
      note(isGiven ? "For the gradients of the outputs that you gave." : "Backward, with ones as the outputs' gradients."),
      described.backward_dependency.out_grads.length > 0 && approximate(), // a loss head's backward is exact
      views(described.arguments, in_grads),
      without.length > 0 && note(`No gradient: ${without.join(", ")}.`),
    ];
  }

  async function jacobian(options) {
    const reply = await call("jacobian", await request(), options);
    return [results(reply), h("h3", {}, "Jacobian"), note("The output's axes come first, and then the input's."), approximate(), blocks(reply.jacobian, (y, x) => `∂${y}/∂${x}`)];
  }

  async function hessian(options) {
    const { isGiven, body } = await weighted(options);
    const reply = await call("hessian", body, options);
    const of = isGiven ? "Of the outputs' sum, weighted by the gradients that you gave." : "Of the sum of all outputs.";
    return [h("h3", {}, "Hessian"), note(of), approximate(), blocks(reply.hessian, (a, b) => `∂²/∂${a}∂${b}`)];
  }

  const { form, result, problem, buttons } = actionForm(
    [
      h("h3", {}, "Inputs"),
      inputs.root,
      h("h3", {}, "Arguments"),
      kwargs.root,
      h("div", { class: "kwargs" }, takesAny && field("kwargs", unlisted, { doc: "Any that it takes without listing them." }), seedField),
      labelled("Training mode", train),
      gradientPart,
    ],
    { Run: async (options) => results(await call("forward", await request(), options)), Gradients: gradients, Jacobian: jacobian, Hessian: hessian },
    "Results appear here.",
  );
  seedField.hidden = true;
  form.addEventListener("change", check);
  form.addEventListener("input", () => (isOpening || remember("operators", name, saved()), showCode()));

  /** Start from what the address keeps or, the first time that it has nothing, from the sample. */
  async function open(query) {
    if (Object.keys(query).length) {
      isOpening = true;
      if (JSON.stringify(query) !== JSON.stringify(saved())) form.dispatchEvent(new Event("input"));
      kwargs.write(query);
      [unlisted.value, seed.value, train.checked] = [query["~kwargs"] ?? "", query["~seed"] ?? "", "~train" in query];
      if (Object.keys(query).some((key) => key.startsWith("~dtype."))) await refit().catch(() => {}); // `check` shows it
      for (const input of [...inputs.fields, ...outGrads.fields]) input.restore(query);
      isOpening = false;
    } else if (!described) {
      const { kwargs: offered } = await call("sample", {});
      kwargs.write({ ...offered, ...kwargs.typed() });
    } else remember("operators", name, saved());
    await check();
  }

  const root = h("div", {}, heading(name, info), tier, h("div", { class: "columns" }, form, h("div", {}, result, code.root)));
  return { info, root, open: (query) => (opened = open(query).catch((error) => fill(problem, error.message))) };
}
