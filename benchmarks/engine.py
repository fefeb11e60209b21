"""One engine running one model in a process of its own, timed on request.

python engine.py ENGINE FOLDER BATCH THREADS MODE RESULT. It saves its first answer to RESULT, prints its peak
memory, and then answers each line of input with its best time over the next tenth of a second.
MODE is infer, bfloat16 or train.
"""

import importlib.util
import json
import sys
import threading
import time
from pathlib import Path

import numpy as np

CALLS_THAT_EARN_A_PLAN = 8  # it is made on another thread, and is what later calls get


def out_grad(shape):
    return np.random.RandomState(0).uniform(-1, 1, shape).astype("float32")


def onnx_file(folder, batch):
    return folder / ("model.onnx" if (folder / "model.onnx").exists() else f"batch{batch}.onnx")


def with_opserve(folder, inputs, batch, threads, mode):
    import opserve

    files = ["symbol.json", "model.params"] if (folder / "symbol.json").exists() else ["model.onnx"]
    graph = opserve.load(*(folder / name for name in files))
    model = opserve.compile(graph, threads=threads, precision="bfloat16" if mode == "bfloat16" else "float32")
    if mode != "train":
        return lambda inputs: list(model.run(inputs).values())
    names = sorted(graph.args)

    def step(inputs):
        # Weights change from step to step, so they are inputs: none is packed or folded ahead of time.
        result, backward = model.vjp(inputs | graph.args, wrt=names, is_train=True)
        outputs = result if isinstance(result, tuple) else [result]
        grads = backward(*(out_grad(output.shape) for output in outputs))
        return [grads[name] for name in names]

    return step


def with_mxnet(folder, inputs, batch, threads, mode):
    import mxnet as mx

    train = mode == "train"
    symbol = mx.sym.load(str(folder / "symbol.json"))
    stored = {name.split(":")[-1]: x for name, x in mx.nd.load(str(folder / "model.params")).items()}
    requests = {name: "write" if train and name in stored else "null" for name in symbol.list_arguments()}
    executor = symbol.simple_bind(
        mx.cpu(), grad_req=requests, **{name: x.shape for name, x in inputs.items()}
    )
    executor.copy_params_from(stored, stored, allow_extra_params=True)
    del stored

    def run(inputs):
        outputs = executor.forward(is_train=train, **inputs)
        if train:
            executor.backward([mx.nd.array(out_grad(output.shape)) for output in outputs])
            outputs = [grad for _, grad in sorted(executor.grad_dict.items()) if grad is not None]
        return [output.asnumpy() for output in outputs]

    return run


def with_onnxruntime(folder, inputs, batch, threads, mode):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    sizes = json.loads((folder / "named.json").read_text()) if (folder / "named.json").exists() else {}
    for name, (tensor, axis) in sizes.items() if mode == "infer" else ():  # it optimizes more for fixed sizes
        options.add_free_dimension_override_by_name(name, inputs[tensor].shape[axis])
    session = onnxruntime.InferenceSession(onnx_file(folder, batch), options, ["CPUExecutionProvider"])
    names = [entry.name for entry in session.get_inputs()]
    return lambda inputs: session.run(None, {name: inputs[name] for name in names})


def with_openvino(folder, inputs, batch, threads, mode):
    if importlib.util.find_spec("openvino_telemetry"):
        sys.exit("importing OpenVINO would send usage data: pip uninstall openvino-telemetry")
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "bf16" if mode == "bfloat16" else "f32",  # by default, the least it can
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_HYPER_THREADING": True,  # or two threads of one core would count as one
    }
    model = openvino.Core().read_model(onnx_file(folder, batch))
    names = [x.any_name for x in model.inputs]
    model.reshape({name: list(inputs[name].shape) for name in names})  # it is at its best with fixed sizes
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    return lambda inputs: list(request.infer({x: inputs[x] for x in names}, share_inputs=True).values())


def peak_kib():
    """Not from getrusage, whose figure starts at the peak of the process that started this one."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def main(engine, folder, batch, threads, mode, result):
    folder, batch = Path(folder), int(batch)
    inputs = {
        name: np.concatenate([np.roll(x, 7 * index, -1) for index in range(batch)])
        for name, x in np.load(folder / "inputs.npz").items()
    }
    run = globals()[f"with_{engine}"](folder, inputs, batch, int(threads), mode)
    start = time.time()
    answer = run(inputs)
    answered = time.time()
    np.savez(result, *answer)
    run(inputs)
    print(json.dumps({"answered": answered, "seconds": answered - start, "peak": peak_kib()}), flush=True)
    for turn, _ in enumerate(sys.stdin):
        for _ in range(0 if turn or engine != "opserve" else CALLS_THAT_EARN_A_PLAN):
            run(inputs)
        for thread in (x for x in threading.enumerate() if x.name == "opserve-tuning"):
            thread.join()
        times, end = [], time.perf_counter() + 0.1
        while (start := time.perf_counter()) < end:
            run(inputs)
            times.append(time.perf_counter() - start)
        print(json.dumps(min(times)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
