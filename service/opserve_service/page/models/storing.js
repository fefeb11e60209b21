// Storing a model. Nothing is replaced, and no file is preferred to another, without asking.
import { api } from "../lib/api.js";
import { ask, h, select } from "../lib/dom.js";
import { textInput } from "../lib/forms.js";

/** What `send(name, headers, settings)` gives, under this name or one that the user prefers; null if they cancel. */
export async function storeAs(name, send, warning) {
  async function store(name, headers) {
    try {
      return await send(name, headers, {});
    } catch (error) {
      if (error.code !== "conflict" || !error.message.includes("would inherit")) throw error;
      const answer = await ask(`${name} can't keep its batching`, h("p", {}, error.message), { "Store without batching": "danger" });
      return answer ? send(name, headers, { batch_size: 1 }) : null;
    }
  }

  for (let [wanted, problem] = [name, null]; ; ) {
    const taken = new Set((await api("GET", ["graphs"])).graphs.map((graph) => graph.name));
    if (taken.has(name)) {
      let number = 2;
      while (taken.has(`${name}-${number}`)) number++;
      const other = textInput({ value: problem?.name ?? `${name}-${number}`, required: true });
      const content = [h("p", {}, "Replacing it can't be undone."), warning && h("p", { class: "problem" }, warning), h("label", {}, "Another name", other), h("p", { class: "problem", role: "alert" }, problem?.message)];
      const answer = await ask(`A model named ${name} is already stored`, content, { "Keep both": "primary", Replace: "danger" });
      if (!answer) return null;
      if (answer === "Replace") return store(name, {});
      name = other.value.trim();
      continue;
    }
    try {
      if (/\/|^\.*$/.test(name)) throw new Error(`'${name}' can't be stored: a name has letters, digits, _, . and -`); // nor be in a path
      return await store(name, { "if-none-match": "*" });
    } catch (error) {
      if (name !== wanted && error.message.includes("can't be stored")) [problem, name] = [{ name, message: error.message }, wanted];
      else if (error.code !== "digest_mismatch") throw error; // else someone has just taken the name
    }
  }
}

/** The only file, or the one that the user chooses; null if they cancel. The last is suggested. */
async function oneOf(files, title) {
  if (files.length < 2) return files[0];
  const sorted = files.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  const list = select(sorted.map((file) => file.name));
  list.selectedIndex = sorted.length - 1;
  return (await ask(title, h("label", {}, "File", list), { Upload: "primary" })) ? sorted[list.selectedIndex] : null;
}

/** Store the model among these files. It gives the name, and a sentence that says what was used. */
export async function upload(files) {
  const matching = (pattern) => files.filter((file) => pattern.test(file.name));
  const candidates = [/\.onnx$|-symbol\.json$/i, /\.json$/i].map(matching).find((found) => found.length);
  if (!candidates) {
    const names = files.map((file) => file.name).join(", ");
    throw new Error(`No model is among ${names}. Choose an .onnx file, or a -symbol.json together with its .params. Unpack an archive first.`);
  }
  const model = await oneOf(candidates, "Which model?");
  if (!model) return null;
  const [stem, isOnnx] = [model.name.replace(/(-symbol)?\.(json|onnx)$/i, ""), /\.onnx$/i.test(model.name)];
  const parts = [[isOnnx ? "onnx" : "symbol", model]];
  if (isOnnx) parts.push(...files.filter((file) => !/\.(onnx|json|params)$/i.test(file.name)).map((file) => ["data", file]));
  else {
    const all = matching(/\.params$/i);
    const own = all.filter((file) => file.name.replace(/(-\d+)?\.params$/i, "") === stem);
    const params = await oneOf(own.length ? own : all, "Which weights?");
    if (params === null) return null;
    if (params) parts.push(["params", params]);
  }
  const body = new FormData();
  for (const [key, file] of parts) body.append(key, file);
  // In a .params file, the count of arrays follows two other numbers of eight bytes.
  const arrays = new Uint8Array((await body.get("params")?.slice(16, 24).arrayBuffer()) ?? 0);
  const lacksWeights = !isOnnx && !arrays.some(Boolean);
  const warning = lacksWeights && "You chose no .params file that holds arrays, so replacing the stored model would lose its weights.";
  const wanted = stem.replace(/^[.-]|[^\w.-]/g, "_").slice(0, 100) || "model";
  function send(name, headers, settings) {
    for (const [key, value] of Object.entries(settings)) body.set(key, value);
    return api("PUT", ["graphs", name], { body, headers });
  }
  const stored = await storeAs(wanted, send, warning);
  const advice = lacksWeights ? " It has no weights: upload the symbol together with its .params file." : "";
  return stored && { name: stored.name, text: `Stored ${stored.name} from ${parts.map(([, file]) => file.name).join(" and ")}.${advice}` };
}
