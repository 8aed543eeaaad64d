"""torch.nn's Transformer encoder, converted to DeepNorm with the numbers from deepnorm-calc."""

import json
import subprocess
from typing import Any

import torch
from torch import Tensor, nn

Plan = dict[str, Any]


def make_plan(layers: int, width: int, ffn: int, heads: int, base_layers: int) -> Plan:
    command = (
        f"deepnorm-calc plan --arch encoder -N {layers} --width {width} --ffn {ffn} "
        f"--heads {heads} --optimizer adam --base-layers {base_layers} --json"
    )
    return json.loads(subprocess.check_output(command.split()))


class DeepNormLayer(nn.TransformerEncoderLayer):
    """Overrides forward itself: in eval mode, PyTorch's fast path skips _sa_block and _ff_block."""

    def __init__(self, width: int, heads: int, ffn: int, alpha: float, dropout: float) -> None:
        super().__init__(width, heads, ffn, dropout, batch_first=True)
        self.alpha = alpha

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        attended = self._sa_block(src, src_mask, src_key_padding_mask, is_causal)
        x = self.norm1(self.alpha * src + attended)
        return self.norm2(self.alpha * x + self._ff_block(x))


def build(plan: Plan, dropout: float = 0.0) -> nn.TransformerEncoder:
    stack, shape = plan["encoder"], plan["encoder"]["shape"]
    layer = DeepNormLayer(shape["width"], shape["heads"], shape["ffn"], stack["alpha"], dropout)
    model = nn.TransformerEncoder(layer, plan["N"], enable_nested_tensor=False)
    initialize(model, plan)
    return model


@torch.no_grad()
def initialize(model: nn.TransformerEncoder, plan: Plan) -> None:
    """Draws every matrix again, since nn.TransformerEncoder starts with copies of one layer."""
    std = {tensor["role"]: tensor["std"] for tensor in plan["tensors"]}
    for layer in model.layers:
        query, key, value = layer.self_attn.in_proj_weight.chunk(3)
        matrices = {
            "q": query,
            "k": key,
            "v": value,
            "out": layer.self_attn.out_proj.weight,
            "ffn": layer.linear1.weight,
            "ffn_out": layer.linear2.weight,
        }
        for role, matrix in matrices.items():
            matrix.normal_(0, std[role])
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.zero_()


def group_of(name: str) -> str:
    if ".norm" in name:
        return "norm"
    if "in_proj" in name:
        return "fused_qkv"
    if name.endswith(("out_proj.bias", "linear2.bias")):
        return "last_bias"
    return "matrices"


def adamw_groups(model: nn.Module, plan: Plan, lr: float, decay: float) -> list[dict[str, Any]]:
    """Add your embeddings and head as one more group, at the plain lr."""
    stack = plan["encoder"]
    members: dict[tuple[str, bool], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        members.setdefault((group_of(name), parameter.ndim > 1), []).append(parameter)
    return [
        {
            "params": parameters,
            "lr": lr * stack["lr_multiplier"][group],
            "weight_decay": decay * stack["weight_decay_multiplier"][group] if is_matrix else 0.0,
        }
        for (group, is_matrix), parameters in members.items()
    ]
