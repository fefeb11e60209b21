// Call an operator from Node.js: npm install && node client.js [URL]
import { decode, encode } from "@msgpack/msgpack";

const url = process.argv[2] ?? "http://127.0.0.1:8000";

const tensor = (shape, values) => ({ dtype: "float32", shape, data: new Uint8Array(Float32Array.from(values).buffer) });
// A copy, since the bytes in a message aren't aligned.
const floats = ({ data }) => new Float32Array(Uint8Array.from(data).buffer);

async function call(path, message) {
  const headers = { "content-type": "application/msgpack" };
  const response = await fetch(url + path, { method: "POST", headers, body: encode(message) });
  const reply = decode(await response.arrayBuffer());
  if (!response.ok) throw new Error(`${reply.error.code}: ${reply.error.message}`);
  return reply;
}

const { outputs } = await call("/v1/ops/sum/forward", { inputs: [tensor([2, 2], [1, 2, 3, 4])], kwargs: { axis: 1 } });
console.log(JSON.stringify([...floats(outputs[0])]));
