// Text as a tensor: a literal, or an item or a row on each line, as in a CSV file.
import { isQuoted, parseLiteral } from "../lib/literals.js";
import { fromNested, isText } from "./tensor.js";

const isLiteral = (text) => /^\s*([[(]|(np\.)?array\()/.test(text) || isQuoted(text.trim());

export function fromText(text, dtype, isFile = false) {
  const lines = text.replace(/[\r\n]+$/, "").split(/\r\n?|\n/);
  if (isText(dtype)) return fromNested(textLiteral(text, isFile) ?? lines, dtype);
  const cells = lines.map((line) => line.replace(/"([-+.\de]+)"/gi, "$1")); // some programs quote every cell
  if (isLiteral(cells.join("\n"))) return fromNested(parseLiteral(text), dtype);
  const rows = cells.map((line, place) => line.trim() && row(line, place + 1));
  const given = rows.filter((x) => x !== "");
  const gap = rows.indexOf("", rows.indexOf(given[0]));
  // In a single column, a blank line is an empty cell.
  if (gap >= 0 && gap < rows.lastIndexOf(given.at(-1)) && !Array.isArray(given[0])) throw missing(gap + 1);
  return fromNested(given.length === 1 ? given[0] : given, dtype);
}

const missing = (line) => new Error(`A value is missing in line ${line}. Write nan for it.`);

/** A list of quoted texts. Anything else, such as a log's "[INFO] ...", is lines. */
function textLiteral(text, isFile) {
  try {
    const value = isFile ? JSON.parse(text) : isLiteral(text) ? parseLiteral(text) : null;
    const isWhole = !isFile || (Array.isArray(value) && value.flat(Infinity).every((x) => typeof x === "string"));
    return isWhole ? value : null;
  } catch (error) {
    if (!isFile && /^\s*[[(]+\s*b?["'“‘]/.test(text)) throw error; // it was meant as one
    return null;
  }
}

function row(line, number) {
  if (/["']/.test(line)) return parseLiteral(line);
  if (/\d,\d/.test(line) && /;|\d[ \t]+[-+.\d]/.test(line)) {
    throw new Error(`Line ${number} seems to have a decimal comma. Write 1.5 for 1,5, or put a row on each line.`);
  }
  const separator = [";", ",", "\t"].find((x) => line.trim().includes(x) || (x === "\t" && line.endsWith(x)));
  if (separator && line.split(separator).some((cell) => !cell.trim())) throw missing(number);
  return separator === ";" ? line.split(";").map(parseLiteral) : parseLiteral(line);
}
