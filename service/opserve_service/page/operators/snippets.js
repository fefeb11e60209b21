// The call that the form holds, as a curl command and as Python.
import { hasKey } from "../lib/api.js";
import { button, fill, h, note } from "../lib/dom.js";

const LONGEST = 20_000;

function asCurl(base, name, body) {
  const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
  const key = hasKey() ? ` -H "Authorization: Bearer $OPSERVE_API_KEY"` : "";
  const url = `${base}/v1/ops/${encodeURIComponent(name)}/forward`;
  return `curl ${quoted(url)}${key} \\\n  -H 'Content-Type: application/json' \\\n  -d ${quoted(JSON.stringify(body))}`;
}

function inPython({ dtype, shape, data }) {
  const values =
    dtype === "bytes" ? `np.array([base64.b64decode(x) for x in ${JSON.stringify(data)}], object)`
    : typeof data === "string" ? `np.frombuffer(base64.b64decode("${data}"), "${dtype}")`
    : dtype === "string" ? `np.array(${JSON.stringify(data)}, "T")`
    : dtype.startsWith("complex") ? `np.array(${JSON.stringify(data)}, float).view(complex).astype("${dtype}")`
    : `np.array(${JSON.stringify(data)}, "${dtype}")`;
  return shape.length === 1 ? values : `${values}.reshape(${shape.join(", ") || "()"})`;
}

function asPython(base, name, { inputs, kwargs, is_train, seed }) {
  const isPlain = (key) => /^[A-Za-z_]\w*$/.test(key) && key !== "lambda";
  const given = Object.entries(kwargs).map(([key, value]) => (isPlain(key) ? `${key}=${JSON.stringify(value)}` : `**${JSON.stringify({ [key]: value })}`));
  const passed = [...inputs.map((x) => (x ? inPython(x) : "None")), is_train && "is_train=True", seed != null && `seed=${seed}`].filter(Boolean);
  return [
    ...(passed.some((x) => x.includes("base64.")) ? ["import base64"] : []),
    "import numpy as np\nfrom opserve_client import Client\n",
    `op = Client(${JSON.stringify(base)}).op(${[JSON.stringify(name), ...given].join(", ")})`,
    `print(op(${passed.map((x) => `\n    ${x},`).join("")}\n))`,
  ].join("\n");
}

export function snippets(name) {
  const [root, base] = [h("div", { class: "snippets", hidden: true }), new URL(".", location).href.slice(0, -1)];
  const parts = Object.entries({ curl: asCurl, Python: asPython }).map(([title, write]) => {
    const [text, holder] = [h("pre", { tabindex: 0, class: "wrapped", "aria-label": `The call in ${title}` }), h("div")];
    const copy = button(`Copy ${title}`, () => {
      getSelection().selectAllChildren(text); // without TLS there is no clipboard to write to
      navigator.clipboard?.writeText(text.textContent).catch(() => {});
    });
    root.append(h("details", {}, h("summary", {}, `As ${title}`), holder));
    return (body) => {
      text.textContent = write(base, name, body);
      fill(holder, text.textContent.length > LONGEST ? note("The inputs are too large to show as code.") : [text, copy]);
    };
  });
  return {
    root,
    /** Without a body, the form holds no call. */
    show(body) {
      root.hidden = !body;
      for (const part of body ? parts : []) part(body);
    },
  };
}
