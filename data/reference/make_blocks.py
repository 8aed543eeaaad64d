"""Writes blocks/*.json from transformers' own layers in float64, and muon.json from PyTorch's Muon.

usage: make_blocks.py   (needs torch and transformers)
"""

import json
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch_blocks import Library, direction

HERE = Path(__file__).parent
BATCH, SEQ, CLASSES, LAYERS = 2, 3, 5, 2
# The heads together are wider than the stream, so that no size can stand in for another.
WIDTH, FFN, HEADS, KV_HEADS, HEAD_SIZE = 8, 12, 4, 2, 4

INPUT_NORMS = {"input_layernorm": "self_attn_layer_norm"}
PRE_NORMS = INPUT_NORMS | {"post_attention_layernorm": "final_layer_norm"}
OUTPUT_NORMS = {
    "post_attention_layernorm": "self_attn_output_norm",
    "post_feedforward_layernorm": "ffn_output_norm",
}
SANDWICH_NORMS = INPUT_NORMS | OUTPUT_NORMS | {"pre_feedforward_layernorm": "final_layer_norm"}
MATRICES = {
    "o_proj": "out_proj",
    "mlp.up_proj": "ffn.fc1",
    "mlp.gate_proj": "ffn.gate",
    "mlp.down_proj": "ffn.fc2",
}
# Our scheme, our QK-norm, and our names for the family's norms.
FAMILIES = {
    "llama": ("preln", "none", PRE_NORMS),
    "qwen3": ("preln", "head", PRE_NORMS),
    "gemma2": ("sandwich", "none", SANDWICH_NORMS),
    "olmo2": ("outnorm", "whole", OUTPUT_NORMS),
}


class NoFloat32(TorchFunctionMode):
    """transformers casts to float32 for its norms, softmax and rotary angles. This undoes that."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widened(value):
            return torch.float64 if value is torch.float32 else value

        if function is Tensor.float:
            return args[0].double()
        keywords = {key: widened(value) for key, value in (kwargs or {}).items()}
        return function(*map(widened, args), **keywords)


def our_name(name: str, norms: dict[str, str]) -> str:
    for theirs, ours in (norms | MATRICES).items():
        name = name.replace(theirs, ours)
    return "decoder." + ("layer_norm.weight" if name == "norm.weight" else name)


def short(*shape: int, scale: float = 1) -> Tensor:
    """Few digits keep the files small."""
    return (scale * torch.randn(shape)).round(decimals=3)


def muon_steps(start: Tensor, gradients: list[Tensor], lr: float) -> Tensor:
    weight = nn.Parameter(start.clone())
    optimizer = torch.optim.Muon([weight], lr=lr, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def block_vector(family: str) -> dict:
    scheme, qk_norm, norms = FAMILIES[family]
    torch.manual_seed(0)
    model = Library(family, LAYERS, WIDTH, FFN, HEADS, KV_HEADS, HEAD_SIZE).double()
    stored = dict(model.named_parameters())
    values = {}
    for name, parameter in stored.items():
        is_gain = parameter.ndim == 1
        values[name] = (short(*parameter.shape, scale=0.3) + is_gain).round(decimals=3)
        # Gemma keeps a norm's gain as 1 + w.
        parameter.data = values[name] - float(is_gain and family == "gemma2")
    x, head = short(BATCH, SEQ, WIDTH), short(CLASSES, WIDTH, scale=0.4)
    labels = torch.randint(CLASSES, (BATCH * SEQ,))
    output = model(x)
    loss = functional.cross_entropy(output.flatten(0, 1) @ head.T, labels)
    loss.backward()

    def rate(optimizer: str, trained: str) -> float:
        moving = {name: p for name, p in stored.items() if trained == "all" or p.ndim == 2}
        at = {name: p.detach() for name, p in moving.items()}
        step = {name: direction(optimizer, p.grad) for name, p in moving.items()}
        _, change = torch.func.jvp(
            lambda p: torch.func.functional_call(model, p, (x,)), (at,), (step,)
        )
        return change.pow(2).mean().sqrt().item()

    return {
        "source": f"transformers {transformers.__version__} {family}",
        "scheme": scheme,
        "N": 0,
        "M": LAYERS,
        "width": WIDTH,
        "ffn": FFN,
        "heads": HEADS,
        "kv_heads": KV_HEADS,
        "head_size": HEAD_SIZE,
        "activation": "swiglu",
        "norm": "rmsnorm",
        "positions": "rotary",
        "qk_norm": qk_norm,
        "biases": "none",
        "alpha": {"decoder": 1},
        "decoder_input": x.tolist(),
        "head": head.tolist(),
        "labels": labels.tolist(),
        "parameters": {our_name(name, norms): value.tolist() for name, value in values.items()},
        "expected": {
            "output": output.tolist(),
            "loss": loss.item(),
            "gradient_norms": {our_name(n, norms): p.grad.norm().item() for n, p in stored.items()},
            "rate": {
                optimizer: {t: rate(optimizer, t) for t in ("matrices", "linear", "all")}
                for optimizer in ("sgd", "adam")
            },
        },
    }


def muon_case(rows: int, columns: int) -> dict:
    gradients = [short(rows, columns) for _ in range(4)]
    moved = muon_steps(torch.zeros(rows, columns), gradients, lr=0.1)
    return {"lr": 0.1, "gradients": [g.tolist() for g in gradients], "weights": moved.tolist()}


def write(path: Path, contents: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(contents, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    for family in FAMILIES:
        with NoFloat32():
            write(HERE / "blocks" / f"{family}.json", block_vector(family))
    torch.manual_seed(0)
    write(HERE / "muon.json", [muon_case(6, 14), muon_case(14, 6)])
