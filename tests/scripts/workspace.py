"""A scratch folder with the files that the documented commands expect."""

import contextlib
import json
import math
import random
import shutil
import struct
import subprocess
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def right_checkpoint(layers=6, width=32):
    """A torch.nn encoder, initialized by the paper's table."""
    beta = (8 * layers) ** -0.25
    draw = random.Random(0)

    def xavier(rows, columns, gain):
        return [draw.gauss(0, gain * math.sqrt(2 / (rows + columns))) for _ in range(rows * columns)]

    header, data = {}, b""
    for layer in range(layers):
        fused = [x for gain in (1, 1, beta) for x in xavier(width, width, gain)]
        for name, rows, values in [
            ("self_attn.in_proj_weight", 3 * width, fused),
            ("self_attn.out_proj.weight", width, xavier(width, width, beta)),
            ("linear1.weight", 2 * width, xavier(2 * width, width, beta)),
            ("linear2.weight", width, xavier(width, 2 * width, beta)),
        ]:
            header[f"layers.{layer}.{name}"] = {
                "dtype": "F32",
                "shape": [rows, len(values) // rows],
                "data_offsets": [len(data), len(data) + 4 * len(values)],
            }
            data += struct.pack(f"<{len(values)}f", *values)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


@contextlib.contextmanager
def workspace():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shutil.copytree(ROOT / "data", folder / "data")
        (folder / "model.safetensors").write_bytes(right_checkpoint())
        config = {"model_type": "llama", "num_hidden_layers": 32, "hidden_size": 128,
                  "intermediate_size": 352, "num_attention_heads": 4, "num_key_value_heads": 2}
        (folder / "config.json").write_text(json.dumps(config))
        pages = sorted((ROOT / "docs").glob("*.md"))
        (folder / "book.txt").write_bytes(b"".join(page.read_bytes() for page in pages))
        yield folder


def shell(script, folder):
    return subprocess.run(["bash", "-c", script], cwd=folder, capture_output=True, text=True,
                          stdin=subprocess.DEVNULL)
