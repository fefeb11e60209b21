// A long vector as a line.
import { h } from "../lib/dom.js";

const [WIDTH, HEIGHT] = [600, 120];

/** Each column of pixels spans its least and greatest value, so no peak is lost. What isn't finite is a gap. */
export function plot(name, data, least, greatest) {
  const columns = Math.min(data.length, WIDTH);
  const y = (value) => (greatest > least ? HEIGHT * (1 - (value - least) / (greatest - least)) : HEIGHT / 2).toFixed(1);
  let [path, isBroken] = ["", true];
  for (let column = 0; column < columns; column++) {
    let [low, high] = [Infinity, -Infinity];
    for (let at = Math.floor((column * data.length) / columns); at < Math.floor(((column + 1) * data.length) / columns); at++) {
      const value = Number(data[at]);
      if (Number.isFinite(value)) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    if (low <= high) path += `${isBroken ? "M" : "L"}${((column * WIDTH) / (columns - 1)).toFixed(1)},${y(low)}V${y(high)}`;
    isBroken = low > high;
  }
  const frame = { class: "plot", role: "img", "aria-label": `${name} as a line`, viewBox: `-2 -2 ${WIDTH + 4} ${HEIGHT + 4}`, preserveAspectRatio: "none" };
  return h("svg", frame, h("path", { d: path }));
}
