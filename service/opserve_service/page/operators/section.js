// The list of operators with its search, beside the chosen one.
import { address } from "../lib/address.js";
import { api } from "../lib/api.js";
import { count, fill, h, note, withCode } from "../lib/dom.js";
import { operatorView } from "./operator.js";
import { ranked } from "./search.js";

export function operatorsSection() {
  const search = h("input", { type: "search", placeholder: "Search operators", "aria-label": "Search operators", oninput: list });
  const [links, found] = [h("nav", { "aria-label": "Operators" }), h("p", { class: "note", role: "status" })];
  const pane = h("section", { class: "pane" });
  const views = new Map(); // each keeps what was typed in it, and its own result
  let [operators, current, hasArrived] = [[], "", false];

  function list() {
    const link = ({ name, summary, origin }) =>
      h("a", { href: address("operators", name), tabindex: -1, "data-name": name }, h("b", {}, name, origin && h("i", {}, origin)), h("span", {}, summary.replaceAll("`", "")));
    fill(links, ranked(operators, search.value).map(link));
    found.textContent = links.firstChild ? count(links.children.length, "operator") : "No operator matches.";
    links.scrollTop = 0;
    mark();
  }

  /** The list is one stop for Tab, and the arrow keys move within it. */
  function mark() {
    const chosen = [...links.children].find((link) => link.dataset.name === current);
    for (const link of links.children) [link.ariaCurrent, link.tabIndex] = [link === chosen ? "page" : null, link === (chosen ?? links.firstChild) ? 0 : -1];
  }

  function onkeydown(event) {
    const inSearch = event.target === search;
    if (event.key === "Enter" && inSearch) return links.firstChild?.click();
    const next = { ArrowDown: inSearch ? links.firstChild : event.target.nextSibling, ArrowUp: inSearch ? null : (event.target.previousSibling ?? search) }[event.key];
    if (!next) return;
    event.preventDefault();
    next.focus();
  }

  async function show({ name, query }) {
    current = name;
    mark();
    fill(pane, !name && welcome());
    const { ops } = await api("GET", ["ops"], { query: { onnx: true } });
    if (JSON.stringify(ops) !== JSON.stringify(operators)) {
      operators = ops;
      list();
    }
    const isFirst = !hasArrived;
    hasArrived = true;
    if (!name) return;
    const info = await api("GET", ["ops", name]);
    if (name !== current) return;
    if (JSON.stringify(views.get(name)?.info) !== JSON.stringify(info)) views.set(name, operatorView(name, info));
    fill(pane, views.get(name).root);
    if (isFirst) links.querySelector("[aria-current]")?.scrollIntoView({ block: "nearest" });
    if (!isFirst) pane.querySelector("h2").focus();
    await views.get(name).open(query);
  }

  return { root: h("div", { class: "operators" }, h("aside", { onkeydown }, search, found, links), pane), show };
}

function welcome() {
  const tryOut = (name) => h("a", { href: address("operators", name) }, name);
  return h(
    "div",
    { class: "welcome" },
    h("h2", {}, "Try an operator"),
    h("p", {}, "Each opens with a sample that you can run and edit. Start with ", tryOut("softmax"), ", ", tryOut("FullyConnected"), " or ", tryOut("Convolution"), "."),
    h("p", {}, "To see, run or optimize an ONNX or MXNet model, go to ", h("a", { href: "#models" }, "Models"), "."),
    note(withCode("Your own operators come first in the list. Load them with `opserve serve --plugin FILE`.")),
  );
}
