// A tensor here is {dtype, shape, data}, where data is flat: a typed array, or a list of typed-in values or of text.

export const ARRAYS = {
  float32: Float32Array, float64: Float64Array, float16: globalThis.Float16Array, int32: Int32Array, int64: BigInt64Array,
  int8: Int8Array, int16: Int16Array, uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  bool: Uint8Array, complex64: Float32Array, complex128: Float64Array,
};
const MOST_MADE_UP = 2 ** 26;
const MOST_LISTED = 1000;

export const isText = (dtype) => dtype === "string" || dtype === "bytes";
export const isFloating = (dtype) => /^(float|complex)/.test(dtype);
export const sizeOf = (shape) => shape.reduce((product, dim) => product * dim, 1);
export const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);

export function fromBytes(dtype, shape, bytes) {
  if (!ARRAYS[dtype]) throw new Error(`This browser can't read ${dtype}.`);
  return { dtype, shape, data: new ARRAYS[dtype](bytes.slice().buffer) };
}

export const fromWire = (tensor) => (isText(tensor.dtype) ? tensor : fromBytes(tensor.dtype, tensor.shape, tensor.data));

export function toWire({ dtype, shape, data }) {
  if (dtype === "bytes") return { dtype, shape, data: data.map((x) => base64(typeof x === "string" ? new TextEncoder().encode(x) : x)) };
  if (!Array.isArray(data) && (data.length > MOST_LISTED || /int64/.test(dtype))) return { dtype, shape, data: base64(bytesOf(data)) };
  return { dtype, shape, data: Array.from(data, (x) => (Number.isFinite(x) ? x : String(x))) };
}

function base64(bytes) {
  const pieces = [];
  for (let at = 0; at < bytes.length; at += 8192) pieces.push(String.fromCharCode.apply(null, bytes.subarray(at, at + 8192)));
  return btoa(pieces.join(""));
}

/** From a nested list. Texts make it a string tensor, unless it is to be bytes. */
export function fromNested(value, dtype) {
  const shape = [];
  let data = [value];
  while (data.some(Array.isArray)) {
    const { length } = data[0];
    if (!data.every((row) => Array.isArray(row) && row.length === length)) throw new Error("The rows must all have the same length.");
    shape.push(length);
    data = data.flat();
  }
  if (data.some((x) => x instanceof Uint8Array)) dtype = "bytes";
  if (isText(dtype)) return { dtype, shape, data: data.map((x) => (x instanceof Uint8Array ? x : String(x))) };
  const texts = data.filter((x) => typeof x === "string").length;
  if (texts && texts < data.length) throw new Error("A tensor holds numbers or texts, but not both.");
  if (/int64/.test(dtype) && data.some((x) => Math.abs(x) > Number.MAX_SAFE_INTEGER)) throw new Error("Integers past 2**53 need a .npy file.");
  return { dtype: texts ? "string" : dtype, shape, data };
}

/** A tensor whose elements are `value(position)`. Complex ones are real. */
export function filled(dtype, shape, value) {
  const size = sizeOf(shape);
  if (size > MOST_MADE_UP) throw new Error(`${size.toLocaleString("en")} elements are too many to make in the page.`);
  const [step, convert] = [dtype.startsWith("complex") ? 2 : 1, /int64/.test(dtype) ? (x) => BigInt(Math.trunc(x)) : Number];
  const data = new ARRAYS[dtype](size * step);
  for (let at = 0; at < size; at++) data[at * step] = convert(value(at));
  return { dtype, shape, data };
}

/** Floats from 0 to 1, any bytes of an image, and other integers 0 or 1, which are valid as indices and in masks. */
export function random(dtype, shape) {
  if (isText(dtype)) return { dtype, shape, data: Array(sizeOf(shape)).fill("some text") };
  const range = dtype === "uint8" ? 256 : 2;
  return filled(dtype, shape, isFloating(dtype) ? Math.random : () => Math.floor(range * Math.random()));
}

/** The same numbers in another dtype. Floats may round, and an integer must fit. */
export function converted(tensor, dtype) {
  if (tensor.dtype === dtype || tensor.dtype.startsWith("complex")) return tensor;
  if (isText(dtype)) throw new Error(`This file holds ${tensor.dtype}, and not text.`);
  const result = filled(dtype, tensor.shape, (at) => (isFloating(dtype) || Number.isFinite(Number(tensor.data[at])) ? Number(tensor.data[at]) : 0));
  const fits = (x, at) => (isFloating(dtype) ? Number.isFinite(result.data[at]) === Number.isFinite(Number(x)) : x == result.data[at] && (dtype !== "bool" || x <= 1));
  if (!tensor.data.every(fits)) throw new Error(`This file has values that ${dtype} can't hold. Its own dtype is ${tensor.dtype}.`);
  return result;
}
