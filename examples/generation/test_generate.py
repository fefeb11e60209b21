"""The example against ONNX Runtime. It downloads the model, so it is kept out of `make test`."""

import subprocess
import sys

import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from examples.generation import generate as example
from tests.servers import Server

PROMPT = "The lighthouse keeper"


def test_its_tokens_are_onnx_runtimes(tmp_path):
    with Server(tmp_path, "--workers", 1) as server:
        command = [sys.executable, example.__file__, PROMPT, server.url]
        printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    onnxruntime.disable_telemetry_events()
    runtime, cache = onnxruntime.InferenceSession(tmp_path / example.FILE), dict(example.EMPTY)

    def step(ids):
        logits, *presents = runtime.run(None, {"ids": ids, **cache})
        cache.update(zip(cache, presents, strict=True))
        return logits

    tokenizer = Tokenizer.from_file(hf_hub_download(example.MODEL, "tokenizer.json"))
    tokens = example.generate(step, tokenizer.encode(PROMPT).ids, 32)
    assert printed == f"{PROMPT}{tokenizer.decode(tokens)}\n" and len({*tokens}) > 5
