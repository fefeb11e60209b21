// A graph's picture to work in: search, zoom, pan, choose a node, and marks for changes and times.
import { button, duration, fill, h } from "../lib/dom.js";
import { picture } from "./picture.js";

const KEYS = "Arrow keys move between nodes; + and - zoom; 0 fits.";

/** `onchoose(drawing, node)` is told of each node that the user picks. */
export function drawing(name, onchoose) {
  const search = h("input", { type: "search", placeholder: "Find a node", "aria-label": `Find a node in ${name}`, oninput: () => find(0) });
  const [found, legend] = [h("span", { class: "hint", role: "status" }), h("div", { class: "row legend" })];
  const pane = h("div", { class: "canvas", tabindex: 0, role: "application", "aria-label": `The graph ${name}. ${KEYS}` });
  let [nodes, drawn, chosen, scale] = [[], null, -1, 1];
  let [marks, times, matches, match] = [new Map(), new Map(), [], 0];

  function draw(summary) {
    [made.digest, chosen] = [summary.digest, made.digest === summary.digest ? chosen : -1];
    const ports = new Map(summary.nodes.flatMap((node) => node.outputs).map((port) => [port.name, port]));
    const ends = summary.outputs.filter((x) => ports.has(x)).map((x) => ({ name: x, op: "output", kwargs: {}, inputs: [ports.get(x)], outputs: [] }));
    nodes = [...summary.nodes, ...ends];
    drawn = picture(nodes, summary.missing_ops);
    fill(pane, drawn.svg);
    resize();
    paint();
    recenter();
  }

  function paint() {
    const [slowest, matching] = [Math.max(0, ...times.values()), new Set(matches)];
    drawn.groups.forEach((group, place) => {
      const own = nodes[place].op === "output" ? null : nodes[place].name;
      const [mark, seconds] = [marks.get(own), marks.size ? 0 : times.get(own)];
      const states = { chosen: place === chosen, match: matching.has(place), slow: seconds > slowest / 4 };
      for (const kind of ["added", "removed", "changed"]) states[kind] = mark === kind;
      for (const [state, holds] of Object.entries(states)) group.classList.toggle(state, holds);
      const badge = mark ?? (seconds ? duration(seconds) : "");
      if (group.lastChild.textContent !== badge) group.lastChild.textContent = badge;
    });
    for (const { element, ends } of drawn.paths) element.classList.toggle("chosen", ends.includes(chosen));
  }

  function resize() {
    drawn.svg.setAttribute("width", drawn.width * scale);
    drawn.svg.setAttribute("height", drawn.height * scale);
  }

  /** Scroll so that a point of the picture lies at a point of the window. */
  function place(x, y, [left, top]) {
    const now = drawn.svg.getBoundingClientRect();
    pane.scrollBy(now.left + x * scale - left, now.top + y * scale - top);
  }

  function middle() {
    const { left, top } = pane.getBoundingClientRect();
    return [left + pane.clientWidth / 2, top + pane.clientHeight / 2];
  }

  function zoom(wanted, [left, top] = middle()) {
    const now = drawn.svg.getBoundingClientRect();
    const point = [(left - now.left) / scale, (top - now.top) / scale];
    scale = Math.min(3, Math.max(wanted, Math.min(0.1, fitting())));
    resize();
    place(...point, [left, top]);
  }

  const fitting = () => Math.min(1, pane.clientWidth / drawn.width, pane.clientHeight / drawn.height);

  /** To the chosen node, or else to the first that is marked, or to the top. */
  function recenter() {
    const marked = drawn.boxes.filter((_, at) => marks.has(nodes[at].name));
    const box = drawn.boxes[chosen] ?? (marked.length ? marked : drawn.boxes).reduce((a, b) => (b.y < a.y ? b : a));
    place(box.x, box.y, middle());
  }

  function reveal(node) {
    if (node) chosen = nodes.indexOf(node);
    if (node && scale < 0.5) zoom(1);
    paint();
    recenter();
  }

  function choose(node, andFocus = false) {
    if (!node) return;
    reveal(node);
    onchoose(made, node);
    if (andFocus) pane.focus();
  }

  /** A step of 0 searches anew, and others go on to another match. */
  function find(step) {
    const wanted = search.value.trim().toLowerCase();
    const texts = (node) => [node.name, node.op.replace("onnx::", ""), ...[...node.inputs.filter((x) => x.source == null), ...node.outputs].map((x) => x.name)].map((x) => x.toLowerCase());
    const those = (test) => [...nodes.keys()].filter((at) => wanted && texts(nodes[at]).some(test));
    matches = [...new Set([...those((text) => text === wanted), ...those((text) => text.includes(wanted))])];
    match = step && matches.length ? (match + step + matches.length) % matches.length : 0;
    found.textContent = !wanted ? "" : matches.length ? `${match + 1} of ${matches.length}` : "none";
    if (matches.length) choose(nodes[matches[match]]);
    else paint();
  }

  function neighbour(key) {
    if (chosen < 0) return nodes[0];
    if (key === "ArrowUp") return nodes[nodes[chosen].inputs.find((port) => port.source != null)?.source];
    if (key === "ArrowDown") return nodes.find((node) => node.inputs.some((port) => port.source === chosen));
    const [here, sign] = [drawn.boxes[chosen], key === "ArrowLeft" ? -1 : 1];
    const beside = drawn.boxes.filter((box) => box.y === here.y && sign * (box.x - here.x) > 0);
    return nodes[drawn.boxes.indexOf(beside.sort((a, b) => sign * (a.x - b.x))[0])];
  }

  search.onkeydown = (event) => event.key === "Enter" && find(event.shiftKey ? -1 : 1);
  pane.onkeydown = (event) => {
    const factor = { "+": 1.25, "=": 1.25, "-": 0.8, 0: fitting() / scale }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(factor || event.key.startsWith("Arrow"))) return;
    event.preventDefault();
    if (factor) zoom(scale * factor);
    else choose(neighbour(event.key));
  };
  pane.onwheel = (event) => {
    if (!event.ctrlKey && !event.metaKey) return; // a pinch on a trackpad has ctrlKey too
    event.preventDefault();
    zoom(scale * Math.exp(-Math.max(-25, Math.min(25, event.deltaY)) / 100), [event.clientX, event.clientY]);
  };
  let [last, dragged] = [null, 0];
  pane.onpointerdown = (event) => ([last, dragged] = [event.offsetX < pane.clientWidth || event.target !== pane ? event : null, 0]);
  pane.onpointermove = (event) => {
    if (!last || event.buttons !== 1 || event.pointerType !== "mouse") return;
    const [dx, dy] = [last.clientX - event.clientX, last.clientY - event.clientY];
    pane.scrollBy(dx, dy);
    [last, dragged] = [event, dragged + Math.abs(dx) + Math.abs(dy)];
  };
  pane.onclick = (event) => {
    const group = event.target.closest(".node");
    if (!group || dragged > 4) return;
    chosen = Number(group.dataset.place);
    paint();
    onchoose(made, nodes[chosen]);
  };

  function mark(changes, title) {
    [marks, chosen] = [changes, -1];
    const next = (kind) => {
      const all = nodes.filter((node) => node.op !== "output" && marks.get(node.name) === kind);
      const go = () => reveal(all[(all.indexOf(nodes[chosen]) + 1) % all.length]);
      return all.length > 0 && button(`${all.length} ${kind}`, go, { class: kind, title: "Go to the next" });
    };
    fill(legend, title && [h("b", {}, title), ["removed", "added", "changed"].map(next)]);
    reveal();
  }

  const zooms = [
    button("−", () => zoom(scale * 0.8), { "aria-label": "Zoom out" }),
    button("+", () => zoom(scale * 1.25), { "aria-label": "Zoom in" }),
    button("Fit", () => zoom(fitting())),
    button("1:1", () => zoom(1), { "aria-label": "Actual size" }),
  ];
  const made = {
    name,
    root: h("figure", { class: "drawing" }, h("div", { class: "row tools" }, search, found, h("div", { class: "zooms" }, zooms)), legend, pane),
    nodes: () => nodes,
    chosen: () => nodes[chosen],
    find: (wanted) => nodes.find((node) => node.name === wanted),
    draw,
    choose,
    reveal,
    mark,
    showTimes(profile) {
      times = new Map();
      for (const { node, seconds } of profile) times.set(node, (times.get(node) ?? 0) + seconds);
      paint();
    },
  };
  return made;
}
