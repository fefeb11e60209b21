// Talking to the server, and making elements. Text from users only ever becomes text nodes.

export const $ = (id) => document.getElementById(id);

export function element(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "rect", "text", "title", "polyline"].includes(tag);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const option = (name) => element("option", { value: name }, name);
export const showShape = (shape) => (shape ? `(${shape.map((dim) => dim ?? "?").join(", ")})` : "");

/** The inputs within an element that aren't blank, by name. */
export const filledIn = (parent) =>
  Object.fromEntries([...parent.querySelectorAll("input")].filter((x) => x.value.trim()).map((x) => [x.name, x.value.trim()]));

export const kwargInput = ({ name, required, default: usual }) =>
  element("input", { name, "aria-label": name, placeholder: required ? "required" : JSON.stringify(usual) });

export async function api(method, parts, body) {
  const key = sessionStorage.getItem("key");
  const headers = { accept: "application/json", ...(key && { authorization: `Bearer ${key}` }) };
  if (body && !(body instanceof FormData)) [headers["content-type"], body] = ["application/json", JSON.stringify(body)];
  const response = await fetch(`v1/${parts.map(encodeURIComponent).join("/")}`, { method, headers, body });
  const reply = await response.json();
  if (!response.ok) throw new Error(reply.error.message);
  return reply;
}

/** An event handler that shows its failure at the top of the page. */
export const reporting = (action) => async (event) => {
  if (event?.type === "submit" || event?.type === "drop") event.preventDefault();
  $("problem").hidden = true;
  try {
    await action(event);
  } catch (error) {
    Object.assign($("problem"), { textContent: error.message, hidden: false });
  }
};
