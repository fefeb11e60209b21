// Finding operators by the words that people use.

const SYNONYMS = [
  "mul multiply multiplication times", "add plus addition", "sub subtract minus", "div divide division", "mean average avg",
  "max maximum largest", "min minimum smallest", "abs absolute", "power pow", "concat concatenate join", "dot matmul",
  "convolution conv", "fullyconnected dense linear", "take gather", "clip clamp", "sum total", "prod product", "reverse flip",
].map((words) => words.split(" "));

const wordsOf = (text) => text.toLowerCase().split(/[^a-z\d]+/).filter(Boolean);
const meanings = (word) => SYNONYMS.find((group) => group.includes(word)) ?? [word];

/** Best first: by name, and then by summary. Among equals, the user's own come first, and ONNX's last. */
export function ranked(operators, text) {
  const wanted = text.trim().toLowerCase();
  function rank({ name, summary, origin }) {
    const [lower, parts, told] = [name.toLowerCase(), wordsOf(name), wordsOf(summary)];
    const all = (holds) => wordsOf(wanted).every(holds);
    const isPart = (word) => meanings(word).some((x) => parts.includes(x));
    if (!wanted && name.includes("::") && !origin) return null;
    if (!all((word) => isPart(word) || lower.includes(word) || told.some((x) => x.startsWith(word)))) return null;
    const isPlain = !/^_|::/.test(name);
    const merits = [name === text.trim(), lower === wanted, all(isPart), origin, isPlain, lower.startsWith(wanted), all((x) => lower.includes(x)), !name.includes("::")];
    return merits.map((merit) => (merit ? "a" : "b")).join("") + (wanted && parts.length) + lower;
  }
  return operators.map((op) => [rank(op), op]).filter(([key]) => key).sort(([a], [b]) => (a < b ? -1 : 1)).map(([, op]) => op);
}
