"""Tests transformers' LLaMA layers against a vector, as published and converted to DeepNorm."""

import json
import subprocess

import pytest
import torch
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaModel

pytestmark = pytest.mark.cpu

CONFIG = LlamaConfig(num_hidden_layers=32, num_attention_heads=32, num_key_value_heads=8)
NAMES = {
    "self_attn.q_proj": "self_attn.q_proj",
    "self_attn.k_proj": "self_attn.k_proj",
    "self_attn.v_proj": "self_attn.v_proj",
    "self_attn.o_proj": "self_attn.out_proj",
    "mlp.gate_proj": "ffn.gate",
    "mlp.up_proj": "ffn.fc1",
    "mlp.down_proj": "ffn.fc2",
    "input_layernorm": "self_attn_layer_norm",
    "post_attention_layernorm": "final_layer_norm",
}


def load_vector(folder, scheme):
    """Returns a small LLaMA with the vector's weights, the vector's tensors, and its facts."""
    CONFIG.save_pretrained(folder)
    path = folder / "vector.safetensors"
    command = ["deepnorm-sim", "vector", "--config", folder, "--scheme", scheme, "-o", path]
    about = json.loads(subprocess.check_output([*command, "--json"]))
    tensors = load_file(path)
    small = LlamaConfig(
        vocab_size=4,
        num_hidden_layers=about["M"],
        hidden_size=about["width"],
        intermediate_size=about["ffn"],
        num_attention_heads=about["heads"],
        num_key_value_heads=about["kv_heads"],
        head_dim=about["head_size"],
        rms_norm_eps=about["norm_epsilon"],
        rope_theta=about["rotary_base"],
    )
    model = LlamaModel(small)
    for index, layer in enumerate(model.layers):
        prefix = f"decoder.layers.{index}"
        layer.load_state_dict(
            {f"{own}.weight": tensors[f"{prefix}.{name}.weight"] for own, name in NAMES.items()}
        )
    return model, tensors, about


def convert(layer, residual):
    """Makes the layer post-norm. Its two norms move to the sums."""

    def forward(x, **arguments):
        x = layer.input_layernorm(residual(x, layer.self_attn(x, **arguments)[0]))
        return layer.post_attention_layernorm(residual(x, layer.mlp(x)))

    layer.forward = forward


def errors(model, tensors):
    """The error of the output, and that of each layer's."""
    outputs = []
    for layer in model.layers:
        layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output))
    output = model(inputs_embeds=tensors["decoder_input"], use_cache=False).last_hidden_state
    right = [tensors[f"decoder.layers.{index}.output"] for index in range(len(outputs))]
    of_layers = [
        (own - other).abs().max().item() for own, other in zip(outputs, right, strict=True)
    ]
    return (output - tensors["output"]).abs().max().item(), of_layers


def test_as_published(tmp_path):
    model, tensors, about = load_vector(tmp_path, "preln")
    model.norm.load_state_dict({"weight": tensors["decoder.layer_norm.weight"]})
    error, of_layers = errors(model, tensors)
    assert error <= about["tolerance"]
    assert max(of_layers) <= about["layer_tolerance"]


@pytest.mark.parametrize("form", ["alpha * x + f", "x + f / alpha", "alpha left off layer 20"])
def test_converted(form, tmp_path):
    model, tensors, about = load_vector(tmp_path, "deepnorm")
    alpha = about["decoder_alpha"]
    model.norm = torch.nn.Identity()
    for layer in model.layers:
        if form == "x + f / alpha":
            convert(layer, lambda x, f: x + f / alpha)
        else:
            convert(layer, lambda x, f: alpha * x + f)
    is_right = not form.startswith("alpha left off")
    if not is_right:
        convert(model.layers[20], lambda x, f: x + f)
    error, of_layers = errors(model, tensors)
    wrong = [index for index, each in enumerate(of_layers) if each > about["layer_tolerance"]]
    assert (error <= about["tolerance"]) == is_right
    assert wrong[:1] == ([] if is_right else [20])
