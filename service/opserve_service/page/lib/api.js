// Talking to the server. Addresses are relative, so the page works under any path prefix.
import { ask, h, note, withCode } from "./dom.js";
import { decode } from "./msgpack.js";

const MSGPACK = "application/msgpack";
const PROGRESS = new Uint8Array([0x81, 0xa8, ...new TextEncoder().encode("progress")]);
const KEY = "key"; // in sessionStorage, where /docs reads it too
let asking = null;

export const hasKey = () => Boolean(sessionStorage.getItem(KEY));

/** Whether a key was given. Calls that are refused together share one question. */
export function askForKey(title = "API key", variable = "OPSERVE_API_KEY") {
  const input = h("input", { type: "password", required: true, autocomplete: "off", pattern: "[ -~]+" });
  const content = [
    h("p", {}, withCode(`It is the value of \`${variable}\` where the server was started. If you don't have it, ask whoever runs the server.`)),
    h("label", {}, "API key", input),
    note("It is kept in this tab only, until you close it."),
  ];
  return (asking ??= ask(title, content, { "Use key": "primary" }).then((answer) => {
    asking = null;
    if (answer) sessionStorage.setItem(KEY, input.value.trim());
    return Boolean(answer);
  }));
}

const failure = ({ code, message }) => Object.assign(new Error(message), { code });

/** A successful response. If a key is wanted, the user is asked for it and the call is sent again. */
export async function send(method, parts, { body, query = {}, headers = {}, signal } = {}) {
  const url = `v1/${parts.map(encodeURIComponent).join("/")}?${new URLSearchParams(query)}`.replace(/\?$/, "");
  const isJson = body && !(body instanceof FormData);
  for (;;) {
    const key = sessionStorage.getItem(KEY);
    const response = await fetch(url, {
      method,
      signal,
      body: isJson ? JSON.stringify(body) : body,
      headers: { accept: MSGPACK, ...(isJson && { "content-type": "application/json" }), ...(key && { authorization: `Bearer ${key}` }), ...headers },
    }).catch((error) => {
      throw signal?.aborted ? error : new Error("The server can't be reached, or it closed the connection.");
    });
    if (response.ok) return response;
    const error = await errorOf(response);
    const question =
      error.code === "unauthorized" ? [key ? "That API key is wrong" : "This server needs an API key"]
      : error.message.includes("the write key") ? ["Changing stored models needs the write key", "OPSERVE_WRITE_KEY"]
      : null;
    if (!question) throw error;
    if (key === sessionStorage.getItem(KEY) && !(await askForKey(...question))) throw new Error(`${question[0]}.`);
  }
}

async function errorOf(response) {
  try {
    const isPacked = response.headers.get("content-type") === MSGPACK;
    return failure((isPacked ? await lastMessage(response) : await response.json()).error);
  } catch {
    return new Error(`The server, or a proxy before it, answered ${response.status} ${response.statusText}`);
  }
}

/** A call's reply. With `onprogress`, the reply is streamed, and that is told of each step. */
export async function api(method, parts, { onprogress, ...options } = {}) {
  const response = await send(method, parts, onprogress ? { ...options, query: { ...options.query, stream: true } } : options);
  const reply = await lastMessage(response, onprogress);
  if (reply.error) throw failure(reply.error);
  return reply;
}

async function lastMessage(response, onprogress) {
  const reader = response.body.getReader();
  const joined = async (chunks) => new Uint8Array(await new Blob(chunks).arrayBuffer());
  const mayBeProgress = (bytes) => bytes.length && bytes.subarray(0, PROGRESS.length).every((byte, at) => byte === PROGRESS[at]);
  let chunks = [];
  for (let read; !(read = await reader.read()).done; ) {
    chunks.push(read.value);
    if (!mayBeProgress(chunks[0])) continue;
    let rest = await joined(chunks);
    try {
      while (mayBeProgress(rest)) {
        const [{ progress }, size] = decode(rest);
        onprogress(progress);
        rest = rest.subarray(size);
      }
    } catch (error) {
      if (!(error instanceof RangeError)) throw error; // else the rest of it is still to come
    }
    chunks = rest.length ? [rest] : [];
  }
  return decode(await joined(chunks))[0];
}
