"""Writes the benchmark's ONNX models: python -m benchmarks.onnx_zoo FOLDER [MODEL...] [--old-exporter]

Each is a folder with model.onnx and inputs.npz. MiniLM and the trained ResNet are Hugging Face's; the rest
have random weights.
"""

import argparse
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from torch import nn

MINILM = "Xenova/all-MiniLM-L6-v2"
CLASSIFIERS = {
    "vit_small": ("vit", {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 1536}),
    "convnext_tiny": ("convnext", {"layer_scale_init_value": 0.5}),
    "efficientnet_b0": (
        "efficientnet",
        {"width_coefficient": 1.0, "depth_coefficient": 1.0, "hidden_dim": 1280, "image_size": 224},
    ),
    "resnet50": ("resnet", {}),
}


class TrainedResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")

    def forward(self, images):
        return self.model(pixel_values=images).logits


class Classifier(nn.Module):
    def __init__(self, kind, settings):
        super().__init__()
        config = transformers.AutoConfig.for_model(kind, num_labels=1000, **settings)
        self.model = transformers.AutoModelForImageClassification.from_config(config)
        if kind == "efficientnet":  # its own window is larger than the image, which OpenVINO refuses
            self.model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)

    def forward(self, images):
        return self.model(pixel_values=images).logits


def unit(channels, filters, size=1, stride=1):
    layer = nn.Conv2d(channels, filters, size, stride, size // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(filters), nn.SiLU())


class SplitBlock(nn.Module):
    """Half of the channels go through residual units, and every stage is joined at the end."""

    def __init__(self, channels, filters, depth=1):
        super().__init__()
        half = filters // 2
        self.first, self.last = unit(channels, filters), unit((2 + depth) * half, filters)
        self.units = nn.ModuleList(
            nn.Sequential(unit(half, half, 3), unit(half, half, 3)) for _ in range(depth)
        )

    def forward(self, x):
        parts = list(self.first(x).chunk(2, 1))
        for pair in self.units:
            parts.append(parts[-1] + pair(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Detector(nn.Module):
    """Like the smallest YOLO: a pyramid of three scales, and boxes decoded in the graph."""

    def __init__(self, classes=80, bins=16):
        super().__init__()
        widths, self.sizes = (64, 128, 256), (4 * bins, classes)
        self.stem = nn.Sequential(unit(3, 16, 3, 2), unit(16, 32, 3, 2), SplitBlock(32, 32))
        self.stages = nn.ModuleList(
            nn.Sequential(unit(x // 2, x, 3, 2), SplitBlock(x, x, 1 + (x < 256))) for x in widths
        )
        self.narrow, self.widen = unit(256, 128), unit(512, 256)
        self.up = nn.ModuleList(SplitBlock(3 * x, x) for x in (128, 64))
        self.shrink = nn.ModuleList(unit(x, x, 3, 2) for x in (64, 128))
        self.down = nn.ModuleList(SplitBlock(3 * x, 2 * x) for x in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(unit(x, size, 3), unit(size, size, 3), nn.Conv2d(size, size, 1))
            for x in widths
            for size in self.sizes
        )

    def forward(self, images):
        scales = [self.stem(images)]
        for stage in self.stages:
            scales.append(stage(scales[-1]))
        pools = [self.narrow(scales.pop())]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        scales = [*scales[1:], self.widen(torch.cat(pools, 1))]
        for level, block in zip((1, 0), self.up, strict=True):
            larger = nn.functional.interpolate(scales[level + 1], scale_factor=2.0)
            scales[level] = block(torch.cat([larger, scales[level]], 1))
        for level, (shrink, block) in enumerate(zip(self.shrink, self.down, strict=True)):
            scales[level + 1] = block(torch.cat([shrink(scales[level]), scales[level + 1]], 1))
        found = [
            torch.cat([head(x) for head in self.heads[2 * i : 2 * i + 2]], 1) for i, x in enumerate(scales)
        ]
        sides, scores = torch.cat([x.flatten(2) for x in found], 2).split(self.sizes, 1)
        chances = sides.unflatten(1, (4, -1)).softmax(2)
        near, far = (chances * torch.arange(chances.shape[2])[:, None]).sum(2).chunk(2, 1)
        return torch.cat([(far - near) / 2, far + near, scores.sigmoid()], 1)


def settle(module, images):
    """Statistics from one batch, so that activations keep their size."""
    for layer in module.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.5, 1.0)
    with torch.no_grad():
        module.train()(images)


def export(folder, module, side, dynamo):
    images = torch.randn(4, 3, side, side)
    if isinstance(module, TrainedResNet):  # smooth, as photographs are
        images = nn.functional.interpolate(images[..., :14, :14], side, mode="bicubic")
    else:
        settle(module, images)
    old = {"dynamic_axes": {"images": {0: "N"}}, "opset_version": 17}
    new = {"dynamic_shapes": ({0: "N"},), "verbose": False, "external_data": False}
    options = {"input_names": ["images"], "dynamo": dynamo, **(new if dynamo else old)}
    torch.onnx.export(module.eval(), (images[:2],), folder / "model.onnx", **options)
    np.savez(folder / "inputs.npz", images=images[:1].numpy())


def minilm(folder, file, length):
    shutil.copyfile(hf_hub_download(MINILM, file), folder / "model.onnx")
    ids = np.random.default_rng(0).integers(1000, 30000, (1, length))
    np.savez(folder / "inputs.npz", input_ids=ids, attention_mask=1 + 0 * ids, token_type_ids=0 * ids)


class Samples(quantization.CalibrationDataReader):
    def __init__(self, inputs):
        self.left = [dict(inputs)]

    def get_next(self):
        return self.left.pop() if self.left else None


def quantized(folder, source):
    """As ONNX Runtime advises for x86: QDQ, unsigned activations, and signed weights scaled by channel."""
    inputs = np.load(shutil.copy(source / "inputs.npz", folder))
    options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
    quantization.quant_pre_process(source / "model.onnx", folder / "model.onnx", skip_symbolic_shape=True)
    quantization.quantize_static(folder / "model.onnx", folder / "model.onnx", Samples(inputs), **options)


def in_four_bits(folder, source):
    shutil.copy(source / "inputs.npz", folder)
    model = onnx.load(source / "model.onnx")
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(str(folder / "model.onnx"))


def note_names(folder):
    """Where each named size is found, for a peer to fix it without reading the model."""
    inputs = onnx.load(folder / "model.onnx").graph.input
    dims = ((x.name, *axis) for x in inputs for axis in enumerate(x.type.tensor_type.shape.dim))
    named = {dim.dim_param: (name, axis) for name, axis, dim in dims if dim.dim_param}
    (folder / "named.json").write_text(json.dumps(named))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("models", nargs="*", help="by default, all")
    parser.add_argument("--old-exporter", action="store_true", help="PyTorch's TorchScript one")
    options = parser.parse_args()
    root, dynamo = options.folder, not options.old_exporter
    writers = {
        **{f"minilm_{n}": lambda at, n=n: minilm(at, "onnx/model.onnx", n) for n in (16, 128)},
        "minilm_128_int8": lambda at: minilm(at, "onnx/model_quantized.onnx", 128),
        **{
            name: lambda at, recipe=recipe: export(at, Classifier(*recipe), 224, dynamo)
            for name, recipe in CLASSIFIERS.items()
        },
        "detector": lambda at: export(at, Detector(), 640, dynamo),
        "minilm_128_4_bits_int8": lambda at: in_four_bits(at, root / "minilm_128"),
        "trained_resnet50": lambda at: export(at, TrainedResNet(), 224, dynamo),
        "trained_resnet50_int8": lambda at: quantized(at, root / "trained_resnet50"),
    }
    warnings.simplefilter("ignore")
    for name, write in writers.items():
        if name in (options.models or writers) and not (root / name / "named.json").exists():
            (root / name).mkdir(parents=True, exist_ok=True)
            torch.manual_seed(0)
            write(root / name)
            note_names(root / name)


if __name__ == "__main__":
    main()
