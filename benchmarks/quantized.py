"""Models in low precision, beside ONNX Runtime and OpenVINO on the same file and in the same precision."""

import re
import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks.common import heading, row
from benchmarks.onnx_models import NAMES, PEERS, milliseconds, prepare, started
from benchmarks.turns import Turns
from opserve.kernels.cpu.formats import HAS_BFLOAT16

# Each model's file, and that of its original in float32.
IN_INTEGERS = {
    "MiniLM, dynamic int8": ("minilm_128_int8", "minilm_128"),
    "ResNet-50, static int8": ("trained_resnet50_int8", "trained_resnet50"),
    "MiniLM, 4 bits": ("minilm_128_4_bits_int8", "minilm_128"),
}
IN_BFLOAT16 = {"MiniLM": "minilm_128", "ViT-S": "vit_small", "ConvNeXt-T": "convnext_tiny"}


def processor():
    return re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]


def table(title, models, names, mode, options):
    settings = [(batch, threads) for batch in options.batch or (1, 8) for threads in (1, 2)]
    peers, ratios = PEERS[-len(names) + 1 :], []
    heading(
        f"{title} on {processor()}, in ms", "Model", "Batch", "Threads", "opserve", *peers, "÷ the faster"
    )
    for label, (model, original) in models.items():
        for setting in settings if re.search(options.only, model) else ():
            with ExitStack() as stack:
                ours, *others = engines = started(stack, names, model, *setting, mode)
                if setting == settings[0]:
                    # One rounding that goes the other way changes all that follow, so no two engines agree.
                    truth = started(stack, NAMES[1:2], original, *setting)[0].answer
                    loss, usual = (engine.error_from(truth) for engine in engines[:2])
                    assert loss <= 1.25 * usual, f"{label}: {loss:.2g} from float32, and the peer {usual:.2g}"
                turns = Turns(engines, seconds=1.5)
            ratios.append(turns.ratio(ours, others))
            row(label, *setting, *milliseconds(turns), f"{ratios[-1]:.2f}")
    if ratios:
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}.")


def main(options):
    prepare(*{name for pair in IN_INTEGERS.values() for name in pair}, *IN_BFLOAT16.values())
    table("Integers", IN_INTEGERS, NAMES, "infer", options)
    if HAS_BFLOAT16:  # ONNX Runtime has none on x86
        models = {label: (name, name) for label, name in IN_BFLOAT16.items()}
        table("bfloat16", models, ("opserve", "openvino"), "bfloat16", options)
    else:
        print("\nThe processor lacks bfloat16.")
