// Fields, and a form that runs a call: with progress, a way to stop it, and each error at its field.
import { button, duration, fill, h, newId, note, withCode } from "./dom.js";
import { isQuoted, parseLiteral } from "./literals.js";

export const STOPPING = 5000; // ms, within which a server ends a call whose client has left
let stoppedAt = -Infinity;

/** A control with its name, its meaning and a place for its error. */
export function field(name, control, { hint, doc, extras } = {}) {
  const id = (control.id = newId());
  control.setAttribute("aria-describedby", `${id}-problem ${id}-doc`);
  return h(
    "div",
    { class: "field", "data-name": name },
    h("div", { class: "caption" }, h("label", { for: id }, name), hint && h("span", { class: "hint" }, hint)),
    h("div", { class: "control" }, control, h("p", { class: "problem", role: "alert", id: `${id}-problem` }), extras),
    doc && h("p", { class: "note", id: `${id}-doc` }, withCode(doc)),
  );
}

export const textInput = (attributes) => h("input", { autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });

/** An error that belongs to a field. */
export const at = (place, error) => Object.assign(error, { place });

function inPython(value) {
  if (Array.isArray(value)) return `(${value.map(inPython).join(", ")}${value.length === 1 ? "," : ""})`;
  return { true: "True", false: "False", null: "None" }[JSON.stringify(value)] ?? String(value);
}

/** Fields for an operator's kwargs or a pass's options. `read` gives those that aren't blank. */
export function kwargFields(kwargs) {
  const inputs = new Map();
  const fields = kwargs.map(({ name, type, required, default: usual, doc }) => {
    const choices = type.startsWith("bool") ? ["True", "False"] : [...type.matchAll(/'([^']*)'/g)].map((match) => match[1]);
    const list = h("datalist", { id: newId() }, choices.map((value) => h("option", { value })));
    inputs.set(name, textInput({ placeholder: required ? "required" : inPython(usual), list: choices.length ? list.id : null }));
    return field(name, inputs.get(name), { hint: type, doc, extras: list });
  });
  const texts = new Set(kwargs.filter(({ type }) => /^str\b/.test(type)).map(({ name }) => name)); // whose spaces count
  const typed = () => Object.fromEntries([...inputs].map(([name, { value }]) => [name, texts.has(name) ? value : value.trim()]).filter(([, text]) => text));
  return {
    root: h("div", { class: "kwargs" }, fields),
    typed,
    read: () => Object.fromEntries(Object.entries(typed()).map(([name, text]) => [name, unquoted(text)])),
    write(values) {
      for (const [name, input] of inputs) input.value = Object.hasOwn(values, name) ? values[name] : "";
    },
  };
}

export function unquoted(text) {
  try {
    return isQuoted(text) ? parseLiteral(text) : text;
  } catch {
    return text; // the server says what it expected
  }
}

/** The field that an error is about: by its place among the inputs, or else the first that it names. */
function culprit(form, { place, message }) {
  const position = message.match(/^(inputs|out_grads)\[(\d+)\]/);
  if (place || position) return place ?? form.querySelectorAll(`.${position[1]} .field`)[position[2]];
  const words = message.match(/kwarg '([^']+)'/)?.slice(1) ?? message.replace(/^(pass )?\S+: /, "").match(/[\w./-]*\w/g) ?? [];
  const fields = [...form.querySelectorAll(".field")].filter((x) => x.dataset.name !== "a"); // more often the article
  return words.flatMap((word) => fields.filter((x) => x.dataset.name === word))[0];
}

export function clearProblems(form) {
  for (const problem of form.querySelectorAll(".problem")) problem.textContent = "";
  for (const control of form.querySelectorAll("[aria-invalid]")) control.ariaInvalid = null;
}

/** Show an error at its field, or else in `fallback`. It gives the element that holds it. */
export function showProblem(form, error, fallback) {
  const place = culprit(form, error);
  (place?.querySelector(".problem") ?? fallback).textContent = error.message;
  if (place) place.querySelector("input, textarea").ariaInvalid = "true";
  return place ?? fallback;
}

/**
 * A form with a button for each action. An action gets the options for its calls, and gives what to show as the
 * result. A newer one takes the place of one that is still running, and any edit marks the result as out of date.
 */
export function actionForm(content, actions, placeholder) {
  const problem = h("p", { class: "problem", role: "alert" });
  const [bar, status] = [h("progress", { "aria-label": "Progress" }), h("span", { role: "status" })];
  const stop = button("Stop", () => ([stoppedAt, status.textContent] = [performance.now(), "Stopping…"]) && running.abort());
  const working = h("div", { class: "row working", hidden: true }, bar, stop);
  const outdated = h("p", { class: "outdated", hidden: true }, "This result is from before your last change.");
  const shown = h("div", {}, placeholder && note(placeholder));
  const result = h("div", { class: "result" }, outdated, shown);
  const buttons = Object.keys(actions).map((text, index) => h("button", { value: text, class: index ? null : "primary" }, text));
  const form = h("form", { novalidate: true }, content, h("div", { class: "actions" }, problem, h("div", { class: "row" }, buttons, working, status)));
  let [running, edits, hasResult] = [null, 0, false];

  function onprogress({ done, total }) {
    if (total) Object.assign(bar, { max: total, value: done });
    if (done || total) status.textContent = total ? `${done} of ${total}` : `${done} done`;
  }

  async function perform(action) {
    running?.abort();
    const [own, started, editsBefore] = [(running = new AbortController()), performance.now(), edits];
    clearProblems(form);
    fill(shown);
    bar.removeAttribute("value");
    const waiting = started - stoppedAt < STOPPING ? "Waiting: the server may still be stopping the last call…" : "Working…";
    [working.hidden, outdated.hidden, hasResult, status.textContent] = [false, true, false, waiting];
    let [outcome, error] = [null, null];
    try {
      outcome = await action({ signal: own.signal, onprogress });
    } catch (caught) {
      error = caught;
    }
    if (running !== own) return;
    if (document.activeElement === stop) buttons[0].focus();
    [working.hidden, status.textContent] = [true, error?.name === "AbortError" ? "Stopped." : ""];
    if (error?.name === "AbortError") return;
    if (error) return reveal(showProblem(form, error, problem));
    if (!outcome) return;
    fill(shown, outcome);
    [hasResult, outdated.hidden] = [true, edits === editsBefore];
    status.textContent = `Done in ${duration((performance.now() - started) / 1000)}.`;
    if (result.getBoundingClientRect().top > innerHeight - 200) result.scrollIntoView({ block: "start" });
  }

  form.onsubmit = (event) => {
    event.preventDefault();
    perform(actions[(event.submitter ?? buttons[0]).value]);
  };
  form.onkeydown = (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    form.requestSubmit();
  };
  form.oninput = () => {
    edits++;
    outdated.hidden = !hasResult;
  };
  return { form, result, problem, buttons };
}

function reveal(place) {
  const details = place.closest("details");
  if (details) details.open = true;
  place.querySelector("input, textarea")?.focus({ preventScroll: true });
  place.scrollIntoView({ block: "center" });
}
