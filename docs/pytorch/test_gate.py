"""A gate to run before training. The first three tests are the gate; the rest show that it bites."""

import json
import subprocess

import pytest
import torch
from deepnorm_encoder import DeepNormLayer, adamw_groups, build, make_plan
from safetensors.torch import load_file, save_file
from torch import nn

LAYERS, BASE_LAYERS = 100, 6


@pytest.fixture
def plan():
    torch.manual_seed(0)
    return make_plan(LAYERS, width=64, ffn=128, heads=2, base_layers=BASE_LAYERS)


def audit(model, folder):
    save_file(model.state_dict(), folder / "model.safetensors")
    command = ["deepnorm-calc", "audit", folder / "model.safetensors", "--arch", "encoder", "--strict"]
    return subprocess.run(command, capture_output=True, text=True)


def load_vector(folder):
    """Returns your model at the vector's width with its weights, its tensors, and its tolerance."""
    path = folder / "vector.safetensors"
    command = ["deepnorm-sim", "vector", "--arch", "encoder", "-N", str(LAYERS), "-o", path, "--json"]
    about = json.loads(subprocess.check_output(command))
    tensors = load_file(path)
    model = build(make_plan(LAYERS, about["width"], about["ffn"], about["heads"], BASE_LAYERS))
    names = {"self_attn.out_proj": "self_attn.out_proj", "linear1": "ffn.fc1", "linear2": "ffn.fc2",
             "norm1": "self_attn_layer_norm", "norm2": "final_layer_norm"}
    for index, layer in enumerate(model.layers):
        prefix, state = f"encoder.layers.{index}", {}
        for part in ("weight", "bias"):
            state |= {f"{ours}.{part}": tensors[f"{prefix}.{theirs}.{part}"] for ours, theirs in names.items()}
            slices = [tensors[f"{prefix}.self_attn.{role}_proj.{part}"] for role in "qkv"]
            state[f"self_attn.in_proj_{part}"] = torch.cat(slices)
        layer.load_state_dict(state)
    return model, tensors, about["tolerance"]


def error_of(model, tensors, training):
    with torch.set_grad_enabled(training):  # The fast path needs eval mode and no gradients.
        output = model.train(training)(tensors["encoder_input"])
    return (output - tensors["output"]).abs().max().item()


def test_weights_pass_the_audit(plan, tmp_path):
    result = audit(build(plan), tmp_path)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("training", [True, False])
def test_forward_pass_matches_the_vector(training, tmp_path):
    model, tensors, tolerance = load_vector(tmp_path)
    assert error_of(model, tensors, training) <= tolerance


def test_every_parameter_is_in_one_group_and_keeps_its_decay(plan):
    model = build(plan)
    groups = torch.optim.AdamW(adamw_groups(model, plan, lr=5e-4, decay=0.1)).param_groups
    assert sum(len(group["params"]) for group in groups) == len(list(model.parameters()))
    assert min(group["lr"] for group in groups) == pytest.approx(5e-4 * BASE_LAYERS / LAYERS)
    for group in groups:
        if group["weight_decay"]:
            assert group["lr"] * group["weight_decay"] == pytest.approx(5e-4 * 0.1)


class ForgetsOneAlpha(DeepNormLayer):
    def forward(self, src, *args, **kwargs):
        x = self.norm1(src + self._sa_block(src, None, None))
        return self.norm2(self.alpha * x + self._ff_block(x))


class OverridesOnlyTheBlocks(DeepNormLayer):
    forward = nn.TransformerEncoderLayer.forward

    def _sa_block(self, x, *args, **kwargs):
        return (self.alpha - 1) * x + super()._sa_block(x, *args, **kwargs)

    def _ff_block(self, x):
        return (self.alpha - 1) * x + super()._ff_block(x)


@pytest.mark.parametrize("index", [0, LAYERS // 2, LAYERS - 1])
def test_gate_fails_when_alpha_is_left_off_one_sublayer(index, tmp_path):
    model, tensors, tolerance = load_vector(tmp_path)
    model.layers[index].__class__ = ForgetsOneAlpha
    assert error_of(model, tensors, training=True) > tolerance


def test_gate_fails_when_the_fast_path_skips_alpha(tmp_path):
    model, tensors, tolerance = load_vector(tmp_path)
    for layer in model.layers:
        layer.__class__ = OverridesOnlyTheBlocks
    assert error_of(model, tensors, training=True) <= tolerance
    assert error_of(model, tensors, training=False) > tolerance


def test_gate_fails_when_one_value_slice_is_unscaled(plan, tmp_path):
    model = build(plan)
    nn.init.xavier_normal_(model.layers[37].self_attn.in_proj_weight.data.chunk(3)[2])
    result = audit(model, tmp_path)
    assert result.returncode == 1
    assert "layers.37.self_attn.in_proj_weight" in result.stdout


def test_a_tied_head_starts_far_above_chance():
    """The reason for the plan's warning: the stack passes its input through."""
    torch.manual_seed(0)
    vocabulary, width = 32000, 512
    plan = make_plan(12, width, 2 * width, heads=2, base_layers=BASE_LAYERS)
    table = torch.randn(vocabulary, width) / width**0.5
    tokens, labels = torch.randint(vocabulary, (2, 4, 16))
    output = build(plan)(table[tokens] * width**0.5).flatten(0, 1)
    tied, untied = (
        nn.functional.cross_entropy(output @ head.T, labels.flatten()).item()
        for head in (table, torch.randn_like(table) / width**0.5)
    )
    assert tied > 1.5 * untied
