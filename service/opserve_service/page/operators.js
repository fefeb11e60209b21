// Search the operators, read about one, and try it.
import { $, api, element, filledIn, kwargInput, option, reporting, showShape } from "./common.js";

const SAMPLE = "[[1, -2, 3], [-4, 5, 6]]";
let operators = [];

export async function loadOperators() {
  operators = (await api("GET", ["ops"])).ops;
  search();
}

function search() {
  const wanted = $("search").value.toLowerCase();
  const rank = ({ name, summary }) =>
    [name.toLowerCase() === wanted, name.toLowerCase().includes(wanted), summary.toLowerCase().includes(wanted)].indexOf(true);
  const found = operators.filter((op) => rank(op) >= 0).sort((a, b) => rank(a) - rank(b));
  $("op-list").replaceChildren(...found.map((op) => option(op.name)));
}

async function choose() {
  const name = $("op-list").value;
  const info = await api("GET", ["ops", name]);
  if (name !== $("op-list").value) return; // another was chosen meanwhile
  [$("op-name").textContent, $("op-doc").textContent, $("op").hidden] = [name, info.doc, false];
  const rows = info.kwargs.map((kwarg) => [kwarg.name, kwarg.type, kwargInput(kwarg)].map((cell) => element("td", {}, cell)));
  $("op-kwargs").replaceChildren(...rows.map((cells) => element("tr", {}, ...cells)));
  for (const id of ["op-inputs", "op-result", "as-curl", "as-python"]) $(id).replaceChildren();
  await showInputs();
}

const env = () => ({ kwargs: filledIn($("op-kwargs")), is_train: $("op-train").checked });

/** Kwargs decide which inputs there are, so this waits for the required ones. */
async function showInputs() {
  if ([...$("op-kwargs").querySelectorAll("[placeholder=required]")].some((input) => !input.value.trim())) return;
  const described = await api("POST", ["ops", $("op-name").textContent, "describe"], env());
  const present = new Map([...$("op-inputs").children].map((label) => [label.firstChild.data, label]));
  const names = [...described.arguments, ...described.aux];
  if (names.join() === [...present.keys()].join()) return;
  $("op-inputs").replaceChildren(...names.map((name) => present.get(name) ?? element("label", {}, name, element("textarea", { rows: 1 }, SAMPLE))));
}

function readTensor(area) {
  try {
    return JSON.parse(area.value.trim() || "null");
  } catch {
    throw new Error(`${area.previousSibling.data} must be a nested list of numbers, such as ${SAMPLE}`);
  }
}

async function run() {
  await showInputs();
  const name = $("op-name").textContent;
  const body = { inputs: [...$("op-inputs").querySelectorAll("textarea")].map(readTensor), ...env() };
  showCode(name, body);
  $("op-result").textContent = "";
  const { outputs } = await api("POST", ["ops", name, "forward"], body);
  const rounded = (x) => (typeof x === "number" && !Number.isInteger(x) ? +x.toPrecision(7) : x);
  $("op-result").textContent = outputs.map((x) => `${x.dtype} ${showShape(x.shape)}\n${x.data.map(rounded).join(", ")}`).join("\n\n");
}

function showCode(name, body) {
  const base = new URL(".", location).href.slice(0, -1);
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = sessionStorage.getItem("key") ? ` -H "Authorization: Bearer $OPSERVE_API_KEY"` : "";
  $("as-curl").textContent = `curl ${quoted(`${base}/v1/ops/${name}/forward`)}${key} \\\n  -H 'Content-Type: application/json' -d ${quoted(JSON.stringify(body))}`;
  const inputs = [...body.inputs.map((x) => (x === null ? "None" : JSON.stringify(x))), ...(body.is_train ? ["is_train=True"] : [])];
  const kwargs = Object.keys(body.kwargs).length ? `, **${JSON.stringify(body.kwargs)}` : "";
  $("as-python").textContent = `from opserve_client import Client\n\nop = Client(${JSON.stringify(base)}).op(${JSON.stringify(name)}${kwargs})\nprint(op(${inputs.join(", ")}))`;
}

$("search").oninput = search;
$("search").onkeydown = (event) => {
  if (event.key !== "Enter" || !$("op-list").length) return;
  $("op-list").selectedIndex = 0;
  reporting(choose)();
};
$("op-list").onchange = reporting(choose);
$("op-kwargs").onchange = reporting(showInputs);
$("op-form").onsubmit = reporting(run);
for (const button of document.querySelectorAll("[data-copy]")) {
  button.onclick = reporting(() => {
    getSelection().selectAllChildren($(button.dataset.copy)); // without TLS there is no clipboard to write to
    return navigator.clipboard?.writeText($(button.dataset.copy).textContent);
  });
}
