// A field for one tensor: typed values, or a file.
import { button, fileButton, fill, h, select } from "../lib/dom.js";
import { at, field } from "../lib/forms.js";
import { showShape } from "../lib/literals.js";
import { imageSource } from "./image.js";
import { readNpy, readNpz } from "./npy.js";
import { fromText } from "./table.js";
import { ARRAYS, converted } from "./tensor.js";
import { written } from "./view.js";

const DTYPES = [...Object.keys(ARRAYS).filter((name) => !name.startsWith("complex")), "string", "bytes"];
const LONGEST_KEPT = 2000; // characters, in the address

async function decoded(file) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error("This is not a .npy or .npz file, an image, or text in UTF-8. With the dtype bytes, it is sent as it is.");
  }
}

/** `like()` gives a shape that suits the input, if one is known; with `resize`, an image is given that size. */
export function tensorInput(name, { dtype: declared, doc, hint, placeholder, like = () => null, resize = false }) {
  const area = h("textarea", { rows: 1, spellcheck: "false", autocapitalize: "off", wrap: "off", placeholder });
  const dtype = select(DTYPES, { "aria-label": `dtype of ${name}` });
  const [chosen, about] = [h("div", { class: "chosen" }), h("span", { class: "hint" })];
  const tools = h("div", { class: "row tools" }, dtype, fileButton("File…", ([file]) => choose(file), { "aria-label": `File for ${name}` }), about);
  const root = field(name, area, { doc, hint, extras: [chosen, tools] });
  let [source, isOwn, offered, fileName, isDtypeSet] = [null, false, null, null, Boolean(declared)];
  dtype.oninput = () => (isDtypeSet = true);
  if (DTYPES.includes(declared)) dtype.value = declared;

  async function sourceOf(file) {
    const bytes = async () => new Uint8Array(await file.arrayBuffer());
    if (dtype.value === "bytes") return bytes().then((item) => ({ read: () => ({ dtype: "bytes", shape: [1], data: [item] }) }));
    if (/\.np[yz]$/i.test(file.name)) {
      const tensor = /y$/i.test(file.name) ? readNpy(await bytes()) : await readNpz(await bytes(), name);
      if (!isDtypeSet && DTYPES.includes(tensor.dtype)) dtype.value = tensor.dtype;
      return { read: (wanted) => converted(tensor, wanted), dtype: tensor.dtype };
    }
    if (file.type.startsWith("image/")) return imageSource(file, dtype.value, like() ?? offered, resize);
    const text = await decoded(file);
    return { read: (wanted) => fromText(text, wanted, true) };
  }

  function choose(file, reading = file && sourceOf(file)) {
    // Until a file has been read, the input is that reading; one that fails stays its error.
    [source, fileName] = [reading, file?.name];
    area.hidden = Boolean(file);
    const remove = button("Remove", () => (choose(null), area.focus()), { "aria-label": `Remove ${file?.name}` });
    fill(chosen, file && h("div", { class: "row" }, h("b", {}, file.name), remove));
    const own = source;
    own?.then(({ controls }) => own === source && controls && chosen.append(controls), () => {});
    for (const type of ["input", "change"]) area.dispatchEvent(new Event(type, { bubbles: true }));
  }

  /** The tensor, or null if the field is blank. */
  async function read() {
    try {
      const tensor = source ? (await source).read(dtype.value) : area.value.trim() ? fromText(area.value, dtype.value) : null;
      const own = (await source)?.dtype ?? tensor?.dtype;
      about.textContent = tensor ? `${tensor.dtype} ${showShape(tensor.shape)}${own === tensor.dtype ? "" : `, converted from ${own}`}` : "";
      return tensor;
    } catch (error) {
      about.textContent = "";
      throw at(root, error);
    }
  }

  const fitRows = () => (area.rows = Math.min(8, area.value.split("\n").length));
  root.oninput = () => ((isOwn = true), fitRows());
  root.onchange = () => read().catch((error) => (root.querySelector(".problem").textContent = error.message));
  root.addEventListener("input", () => (root.querySelector(".problem").textContent = ""));
  root.ondragover = (event) => event.preventDefault();
  root.ondrop = (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    event.stopPropagation();
    choose(event.dataTransfer.files[0]);
  };

  return {
    root,
    read,
    isOwn: () => isOwn,
    /** What the address keeps of it. */
    saved() {
      const missing = fileName ?? (area.value.length > LONGEST_KEPT && "the long value that was typed");
      return isOwn ? { [`~dtype.${name}`]: dtype.value, [`${missing ? "~missing" : "~input"}.${name}`]: missing || area.value } : {};
    },
    restore(query) {
      const [text, missing, kept] = ["input", "missing", "dtype"].map((key) => query[`~${key}.${name}`]);
      if ((text ?? missing) == null || Object.entries(this.saved()).every(([key, value]) => query[key] === value) && isOwn) return;
      if (DTYPES.includes(kept)) dtype.value = kept;
      [area.value, isOwn] = [text ?? "", true];
      choose(missing && { name: missing }, missing && Promise.reject(new Error(`The link doesn't hold ${missing}. Choose a file, or remove it.`)));
    },
    /** Show a sample, unless the user has given a value of their own. */
    offer(tensor) {
      if (isOwn) return;
      [area.value, dtype.value, offered] = [written(tensor, Infinity), tensor.dtype, tensor.shape];
      about.textContent = `${tensor.dtype} ${showShape(tensor.shape)}`;
      fitRows();
    },
  };
}
