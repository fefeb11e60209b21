"""Sentences in, embeddings out: a tokenizer, an ONNX model and a little NumPy, as one graph."""

import os
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import opserve

MODEL = "Xenova/all-MiniLM-L6-v2"

tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
tokenizer.enable_truncation(256)
tokenizer.enable_padding()


@opserve.op(outputs=("ids", "mask", "types"), shape="(n)->(n,?),(n,?),(n,?)", dtypes="int64")
def tokenize(text: opserve.Text):
    """Each sentence's tokens, which of them aren't padding, and their types."""
    if not len(text):
        raise opserve.InvalidInput("send at least one sentence")
    rows = tokenizer.encode_batch(text.tolist())
    return [x.ids for x in rows], [x.attention_mask for x in rows], [x.type_ids for x in rows]


@opserve.op(trace=True)
def mean_pool(states, mask):
    """The mean over each sentence's tokens, scaled to length 1."""
    total = np.where(mask[..., None], states, 0).sum(axis=1)
    return total / np.linalg.norm(total, axis=1, keepdims=True)


def pipeline():
    encoder = opserve.load(hf_hub_download(MODEL, "onnx/model.onnx"))
    graph = opserve.Graph()
    ids, mask, types = graph.add("tokenize", graph.input("text", ("N",), "string"))
    encoded = graph.add_graph(encoder, {"input_ids": ids, "attention_mask": mask, "token_type_ids": types})
    graph.outputs = [graph.add("mean_pool", encoded["last_hidden_state"], mask, name="embedding")]
    return graph


if __name__ == "__main__":
    Path("build").mkdir(exist_ok=True)
    opserve.save(pipeline(), "build/embeddings.onnx")
    flags = ["--plugin", __file__, "--model", "embeddings=build/embeddings.onnx", "--store", "build/store"]
    os.execv(sys.executable, [sys.executable, "-m", "opserve_service", "serve", *flags, *sys.argv[1:]])
