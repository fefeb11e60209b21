// A graph at its natural size, laid out by dagre. Parameters are left out, so that deep networks stay readable.
import { api, element, showShape } from "./common.js";

const MOST_NODES = 3000;
const CHARACTER_WIDTHS = [7.5, 6.5, 5.6];
const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export async function drawing(info, inputShapes) {
  const { nodes } = info.symbol;
  const inputs = new Set(info.inputs.map((input) => input.name));
  const shapes = Object.fromEntries(Object.entries(inputShapes).filter(([name]) => inputs.has(name)));
  const inferred = await api("POST", ["graphs", info.name, "infer_shape"], { shapes, per_node: true });
  const shown = new Set([...nodes.keys()].filter((index) => nodes[index].op !== "null" || inputs.has(nodes[index].name)));

  const notes = [`${nodes.filter((node) => node.op !== "null").length} nodes`, ...inferred.constraints];
  if (info.missing_ops.length) notes.push(`missing: ${info.missing_ops.join(", ")}`);
  const caption = element("figcaption", {}, element("b", {}, info.name), " ", element("span", {}, notes.join(" · ")));
  if (shown.size > MOST_NODES) throw new Error(`${info.name} has too many nodes to draw; try opserve inspect.`);

  const layout = new dagre.graphlib.Graph().setGraph({ ranksep: 16, nodesep: 20, marginx: 12, marginy: 12 });
  for (const index of shown) {
    const node = nodes[index];
    const op = node.op === "null" ? "input" : (node.attrs?.op_type ?? node.op);
    const variant = node.attrs?.act_type ?? node.attrs?.pool_type ?? node.attrs?.kernel ?? "";
    const lines = [`${op} ${variant}`, showShape(inferred.nodes[index][0]), node.name].map((line) => shortened(line, 90));
    const weighted = node.inputs.some(([source]) => !shown.has(source));
    const kind = info.missing_ops.includes(op) ? "missing" : op === "input" ? "input" : weighted ? "weighted" : "";
    const width = 16 + Math.max(...lines.map((line, row) => line.length * CHARACTER_WIDTHS[row]));
    layout.setNode(index, { node, lines, kind, width, height: 48 });
    for (const [source] of node.inputs) if (shown.has(source)) layout.setEdge(source, index, {});
  }
  dagre.layout(layout);

  const edges = layout.edges().map((edge) => element("polyline", { points: layout.edge(edge).points.map((p) => [p.x, p.y]).join(" ") }));
  const { width, height } = layout.graph();
  const svg = element("svg", { width, height }, ...edges, ...[...shown].map((index) => box(layout.node(index))));
  return element("figure", {}, caption, element("div", { tabindex: 0, role: "group", "aria-label": `The graph ${info.name}` }, svg));
}

function box({ node, lines, kind, x, y, width, height }) {
  const kwargs = Object.entries(node.attrs ?? {}).map(([key, value]) => `${key} = ${value}`);
  return element(
    "g",
    { class: kind, transform: `translate(${x} ${y})` },
    element("title", {}, [node.name, ...kwargs].join("\n")),
    element("rect", { x: -width / 2, y: -height / 2, width, height, rx: 5 }),
    ...["op", "shape", "name"].map((part, row) => element("text", { class: part, y: 14 * row - 10 }, lines[row])),
  );
}
