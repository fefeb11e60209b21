// Values as people type them: in JSON's spelling or Python's, or as NumPy prints them.

const TOKEN = /[[\](),;]|b?"(?:\\.|[^"\\])*"|b?'(?:\\.|[^'\\])*'|“[^”]*”|‘[^’]*’|[^\s,;[\]()]+/gs;
const WORDS = new Map(Object.entries({ true: 1, false: 0, nan: NaN, inf: Infinity, infinity: Infinity, "-inf": -Infinity, "-infinity": -Infinity }));
const ROW_END = Symbol();
const ESCAPES = { n: "\n", t: "\t", r: "\r" };

export const isQuoted = (text) => /^(b?".*"|b?'.*'|“.*”|‘.*’)$/s.test(text);

/** A number, a text, bytes or a nested list. Several values without brackets around them are a list. */
export function parseLiteral(text) {
  const open = [[]];
  let last = "[";
  for (const token of text.trim().replace(/^(np\.|numpy\.)?array(?=\()|,\s*dtype=[\w.]+(?=\)$)/g, "").replace(/^\((\[.*\])\)$/s, "$1").match(TOKEN) ?? []) {
    if (token === "," && "[(,;".includes(last)) throw new Error("A value is missing before a comma. Write nan for it.");
    if ("[(".includes(token)) open.push([]);
    else if (token === ";") open.at(-1).push(ROW_END);
    else if (!"]),".includes(token)) open.at(-1).push(atom(token));
    else if (token !== "," && open.length > 1) open.at(-2).push(inRows(open.pop()));
    else if (token !== ",") throw new Error(`There is a ${token} too many.`);
    last = token;
  }
  if (open.length > 1) throw new Error("A bracket isn't closed.");
  return open[0].length === 1 ? open[0][0] : inRows(open[0]);
}

/** As in MATLAB, a semicolon ends a row. */
function inRows(items) {
  const rows = [[]];
  for (const item of items) item === ROW_END ? rows.push([]) : rows.at(-1).push(item);
  return rows.length > 1 ? rows.filter((row) => row.length) : items;
}

const unescaped = (_, code) => (code.length > 1 ? String.fromCharCode(parseInt(code.slice(1), 16)) : (ESCAPES[code] ?? code));

function atom(token) {
  if (isQuoted(token)) {
    const text = token.replace(/^b/, "").slice(1, -1);
    if (token[0] !== "b") return text.replace(/\\(u[\da-f]{4}|x[\da-f]{2}|.)/gs, unescaped);
    return Uint8Array.from(text.replace(/\\(x[\da-f]{2}|.)/gs, unescaped), (character) => character.charCodeAt(0));
  }
  const word = token.toLowerCase().replace("−", "-");
  if (WORDS.has(word)) return WORDS.get(word);
  if (Number.isNaN(Number(word))) throw new Error(`${token.slice(0, 40)} is not a number. Text goes in quotes.`);
  return Number(word);
}

/** A shape's dimensions: numbers, names or expressions, and null for a question mark. */
export function parseShape(text) {
  const inner = text.trim().replace(/^\[(.*)\]$|^\((.*)\)$/, "$1$2");
  const dims = inner.split(/,(?![^(]*\))|×|(?<=\d)\s*x\s*(?=\d)/).map((dim) => dim.trim()).filter(Boolean);
  return dims.map((dim) => (/^\d+$/.test(dim) ? Number(dim) : /^(\?|-1|None)$/.test(dim) ? null : dim));
}

export const showShape = (shape) => (shape ? `(${shape.map((dim) => dim ?? "?").join(", ")})` : "");
