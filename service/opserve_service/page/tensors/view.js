// A tensor in its shape, much as NumPy prints it.
import { button, download, h, note } from "../lib/dom.js";
import { showShape } from "../lib/literals.js";
import { writeNpy } from "./npy.js";
import { plot } from "./plot.js";
import { isFloating, isText, sizeOf } from "./tensor.js";

const MOST_SHOWN = 200;
const LONGEST_BYTES = 200;

const NARROWED = { float16: Math.f16round, float32: Math.fround, complex64: Math.fround };

/** The fewest digits that give the same number in its dtype. A whole number has all of its own. */
function exact(x, dtype) {
  if (typeof x === "bigint" || Number.isSafeInteger(x)) return String(x);
  if (!Number.isFinite(x)) return String(x).replace("Infinity", "inf").toLowerCase();
  let digits = NARROWED[dtype] ? 1 : 17;
  while (digits < 17 && NARROWED[dtype](+x.toPrecision(digits)) !== x) digits++;
  const shortest = +x.toPrecision(digits);
  return Number.isInteger(shortest) ? shortest.toExponential() : String(shortest);
}

const about = (x, digits) => (+x.toPrecision(digits) === x ? exact(x) : `≈ ${+x.toPrecision(digits)}`);

function item({ dtype, data }, at) {
  if (dtype === "string") return JSON.stringify(data[at]);
  if (dtype === "bytes") {
    const shown = (x) => (x >= 32 && x < 127 && x !== 34 && x !== 92 ? String.fromCharCode(x) : `\\x${x.toString(16).padStart(2, "0")}`);
    return `b"${Array.from(data[at].subarray(0, LONGEST_BYTES), shown).join("")}${data[at].length > LONGEST_BYTES ? "…" : ""}"`;
  }
  if (dtype === "bool") return data[at] ? "True" : "False";
  if (dtype.startsWith("complex")) return `${exact(data[2 * at], dtype)}+${exact(data[2 * at + 1], dtype)}j`.replace("+-", "-");
  return exact(data[at], dtype);
}

/** As nested lists with aligned columns. Past `most` elements, only the ends of each axis are shown. */
export function written(tensor, most = MOST_SHOWN) {
  const { shape, dtype } = tensor;
  if (!sizeOf(shape)) return "[]";
  const isCut = sizeOf(shape) > most;
  let width = 0;

  function items(axis, start) {
    if (axis === shape.length) {
      const text = item(tensor, start);
      if (!isText(dtype)) width = Math.max(width, text.length);
      return text;
    }
    const [size, step] = [shape[axis], sizeOf(shape.slice(axis + 1))];
    const edge = shape.length - axis > 2 ? 1 : 3;
    const part = (first, length) => Array.from({ length }, (_, index) => items(axis + 1, start + (first + index) * step));
    return isCut && size > 2 * edge ? [...part(0, edge), null, ...part(size - edge, edge)] : part(0, size);
  }

  function joined(part, axis) {
    if (!Array.isArray(part)) return part?.padStart(shape.length > 1 ? width : 0) ?? "...";
    const gap = axis === shape.length - 1 ? ", " : `,\n${" ".repeat(axis + 1)}`;
    return `[${part.map((inner) => joined(inner, axis + 1)).join(gap)}]`;
  }
  return joined(items(0, 0), 0);
}

function overview(name, { dtype, shape, data }) {
  let [least, greatest, sum, finite] = [Infinity, -Infinity, 0, 0];
  for (const x of data) {
    if (!Number.isFinite(Number(x))) continue;
    if (x < least) least = x;
    if (x > greatest) greatest = x;
    [sum, finite] = [sum + Number(x), finite + 1];
  }
  const parts = finite ? [`min ${exact(least, dtype)}`, `max ${exact(greatest, dtype)}`, `mean ${about(sum / finite, 4)}`] : [];
  if (finite < data.length) parts.push(`${data.length - finite} not finite`);
  return [shape.length === 1 && finite > 0 && plot(name, data, Number(least), Number(greatest)), note(parts.join(" · "))];
}

/** For what may be a classifier's scores. */
function largest({ shape, data }) {
  const row = Array.from(data.subarray(0, shape[1]), (value, index) => ({ value, index })).sort((a, b) => b.value - a.value);
  return `Largest${shape[0] > 1 ? " in the first row" : ""}: ${row.slice(0, 5).map((x) => `[${x.index}] ${about(x.value, 3)}`).join(", ")}`;
}

export function tensorView(name, tensor, { ranked = false } = {}) {
  const { dtype, shape } = tensor;
  const isLong = sizeOf(shape) > 24 && !isText(dtype) && !dtype.startsWith("complex");
  const save = button("Save .npy", () => download(`${name.replace(/[^\w.-]/g, "_")}.npy`, writeNpy(tensor)), { class: "quiet" });
  return h(
    "figure",
    { class: "tensor" },
    h("figcaption", {}, h("b", {}, name), h("span", { class: "hint" }, `${dtype} ${showShape(shape)}`), !isText(dtype) && save),
    h("pre", { tabindex: 0, class: shape.length < 2 && "wrapped" }, written(tensor)),
    isLong && overview(name, tensor),
    isLong && ranked && isFloating(dtype) && shape.length === 2 && shape[1] >= 10 && note(largest(tensor)),
  );
}
