"""Plans from a base. What is expected comes from the table of rules in docs/launch.md."""

import json
import re
import runpy
from pathlib import Path

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import tiny
from stacks import Block, Stuff, Thing, causes, nameless, tokens
from torch import nn
from torch.optim import AdamW

EXAMPLE = {"input_ids": torch.arange(16).view(2, 8) * 7 % 50}


def build(family, layers, width, **more):
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": width // 8}
    sizes |= {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    if family != "gpt2":
        sizes |= {"intermediate_size": 2 * width}
    if family not in ("gpt2", "gpt_neox", "openai-gpt"):
        sizes |= {"num_key_value_heads": 2, "head_dim": 8}
    config = transformers.AutoConfig.for_model(family, **sizes | more)
    return transformers.AutoModelForCausalLM.from_config(config)


def numbers(plan, pattern, key="lr_multiplier"):
    """The one value that the tensors of such names have."""
    found = [t if key in t else t["init"] for t in plan["tensors"] if re.search(pattern, t["name"])]
    assert found and all(each[key] == found[0][key] for each in found)
    return found[0][key]


@pytest.mark.parametrize("scheme", [None, "own", "completep", "depth-mup"])
def test_at_the_bases_own_size_nothing_changes(scheme):
    plan = dn.plan(build("gpt2", 2, 32), EXAMPLE, base=build("gpt2", 2, 32), scheme=scheme)
    assert {(t["init"], t["lr_multiplier"], t["eps_multiplier"]) for t in plan["tensors"]} == {
        (None, 1, 1)
    }


@pytest.mark.parametrize("is_tied", [False, True])
def test_own_changes_only_the_rates(is_tied):
    with torch.device("meta"):
        large = build("llama", 16, 128, tie_word_embeddings=is_tied, intermediate_size=512)
    plan = dn.plan(large, EXAMPLE, base=build("llama", 2, 32, tie_word_embeddings=is_tied))
    assert plan["scheme"] == "own" and {tensor["init"] for tensor in plan["tensors"]} == {None}
    wanted = {"embed": 1, "norm": 1, "[qkv]_proj|up_proj": 1 / 4, "o_proj": 1 / 32, "down": 1 / 64}
    for pattern, rate in (wanted | ({} if is_tied else {"lm_head": 1 / 4})).items():
        assert numbers(plan, pattern) == pytest.approx(rate)
    # Four attention matrices, two of them for 2 heads of 8, and three feed-forward ones.
    count = 16 * 128 * (2 * 128 + 2 * 16 + 3 * 512) / (2 * 32 * (2 * 32 + 2 * 16 + 3 * 64))
    assert numbers(plan, "down", "weight_decay_multiplier") == pytest.approx(64 / count**0.5)


def test_completep_takes_the_steps_of_its_authors_model():
    """Theirs has the multipliers 1/d and 1/m written out, and epsilons of 1/(m·d) and 1/m."""
    small, model = (
        build("gpt2", *size, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        for size in ((1, 16), (4, 32))
    )
    plan = dn.apply(model.double(), EXAMPLE, base=small, scheme="completep")
    assert numbers(plan, "c_fc.weight", "std") == pytest.approx(0.02 / 2**0.5, rel=0.1)
    written, groups = build("gpt2", 4, 32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0).double(), []
    written.load_state_dict(model.state_dict())
    for name, p in written.named_parameters():
        p.data *= 4 if "c_proj" in name else 2 if "ln_f" in name else 1
        is_hidden, is_matrix = ".h." in name, p.dim() == 2
        groups.append({"params": [p], "lr": 1e-2 / (2 if is_hidden and is_matrix else 1)})
        groups[-1] |= {
            "eps": 1e-5 / (8 if is_hidden else 2),
            "weight_decay": 0.1 * is_matrix * (1 + is_hidden),
        }
    for name, module in written.named_modules():
        if name.endswith(("c_proj", "ln_f")):
            module.register_forward_hook(lambda _m, _x, y, c=4 if "c_" in name else 2: y / c)
    ours = dn.optimizer(AdamW, model, plan, lr=1e-2, eps=1e-5, weight_decay=0.1)
    for each, optimizer in (model, ours), (written, AdamW(groups)):
        for _ in range(3):
            optimizer.zero_grad()
            each(**EXAMPLE).logits.square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(model(**EXAMPLE).logits, written(**EXAMPLE).logits)


def test_experts_and_a_head_size_grow_at_their_own_pace():
    small = build("mixtral", 2, 32, num_local_experts=2)
    large = build(
        "mixtral",
        4,
        64,
        num_local_experts=8,
        head_dim=32,
        num_attention_heads=4,
        intermediate_size=512,
    )
    plan = dn.apply(large, EXAMPLE, base=small, scheme="completep")
    wanted = {"gate.weight|gate_up|k_proj": 1 / 2, "down": 1 / 16, "o_proj": 1 / 8, "q_proj": 1 / 4}
    for pattern, rate in wanted.items():
        assert numbers(plan, pattern) == pytest.approx(rate), pattern
    optimizer = dn.optimizer(AdamW, large, plan, lr=1e-3)
    assert dn.audit(large, EXAMPLE, plan=plan, optimizer=optimizer)["verdict"] == "pass"
    assert "wrong_rate" in causes(
        dn.audit(large, EXAMPLE, plan=plan, optimizer=AdamW(large.parameters()))
    )


def test_a_post_norm_base_takes_deepnorm_on_the_right_rows():
    model, base = nameless(16, alpha=1), nameless(1, alpha=1)
    plan = dn.apply(model, tokens(), base=base)
    ratios = [each[0].f.p.weight.view(2, 3, 32, 64).std((0, 2, 3)) for each in (model, base)]
    assert plan["scheme"] == "deepnorm"
    assert (ratios[0] / ratios[1]).tolist() == pytest.approx([16**-0.25, 1, 1], rel=0.1)


@pytest.mark.parametrize("scheme", ["own", "completep"])
def test_a_multiplier_in_forward_is_not_applied_twice(scheme):
    def stack(layers):
        def rule(b, x):
            return x + b.k * b.f(b.n(x))

        branches = [kind() for _ in range(layers) for kind in (Thing, Stuff)]
        return nn.Sequential(*(Block(each, 2 / layers, rule, nn.LayerNorm) for each in branches))

    large = stack(8)
    plan = dn.apply(large, tokens(), base=stack(2), scheme=scheme)
    assert numbers(plan, "r.weight") == 1
    assert dn.audit(large, tokens(), plan=plan)["verdict"] == "pass"
    large[-1].k = 1
    assert causes(dn.audit(large, tokens(), plan=plan)) == ["wrong_multiplier"]


def test_the_sizes_give_what_the_base_does():
    model = build("llama", 8, 64, num_key_value_heads=8)
    by_base = dn.plan(
        model, EXAMPLE, base=build("llama", 2, 32, num_key_value_heads=4), scheme="completep"
    )
    by_sizes = dn.plan(model, EXAMPLE, scheme="completep", base_layers=2, base_width=32)
    for key in "lr_multiplier", "eps_multiplier", "weight_decay_multiplier":
        assert [t[key] for t in by_sizes["tensors"]] == pytest.approx(
            [t[key] for t in by_base["tensors"]]
        )


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
@pytest.mark.parametrize(("scaling", "rate"), [("original", 1), ("match_rms_adamw", 1 / 2)])
def test_muon_has_two_scalings(scaling, rate):
    model = build("llama", 2, 128)
    plan = dn.plan(
        model, EXAMPLE, base=build("llama", 2, 32), optimizer="muon", muon_scaling=scaling
    )
    assert (numbers(plan, "up_proj"), numbers(plan, "lm_head")) == (rate, 1 / 4)
    assert len(dn.optimizer(torch.optim.Muon, model, plan, lr=1e-3, adamw={"lr": 1e-4})) == 2
    other = "original" if rate != 1 else "match_rms_adamw"
    with pytest.raises(deepnorm.InputError, match=f"muon_scaling='{other}'"):
        dn.optimizer(torch.optim.Muon, model, plan, lr=1e-3, adjust_lr_fn=other)


def test_another_model_is_no_base():
    with pytest.raises(deepnorm.InputError, match="the base has nothing like"):
        dn.plan(build("llama", 2, 32), EXAMPLE, base=build("gpt2", 2, 32))
    with pytest.raises(deepnorm.InputError, match="SGD's step depends on them"):
        dn.plan(build("gpt2", 4, 32), EXAMPLE, base=build("gpt2", 2, 32), optimizer="sgd")
    with pytest.raises(deepnorm.InputError, match="no rule in width for SGD"):
        dn.plan(
            build("gpt2", 2, 64),
            EXAMPLE,
            base=build("gpt2", 2, 32),
            optimizer="sgd",
            scheme="completep",
        )


class Streams(nn.Module):
    """Four residual streams, which each layer mixes, reads and writes with learned weights."""

    def __init__(self, layers, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, width), nn.Linear(width, 50)
        self.mixes = nn.ParameterList(torch.eye(4) for _ in range(layers))
        self.ports = nn.ParameterList(torch.rand(2, 4) for _ in range(layers))
        self.branches = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width)
            )
            for _ in range(layers)
        )

    def forward(self, input_ids):
        x = self.embedding(input_ids)[..., None].expand(-1, -1, -1, 4)
        for mix, (read, write), branch in zip(self.mixes, self.ports, self.branches, strict=True):
            x = x @ mix + branch(x @ read)[..., None] * write
        return self.head(nn.functional.layer_norm(x.sum(-1), x.shape[2:3]))


def hybrid(layers, width):
    return tiny(
        "jamba",
        layers,
        transformers.AutoModelForCausalLM,
        hidden_size=width,
        intermediate_size=width,
        num_experts=1,
        mamba_dt_rank=4,
    )[0]


@pytest.mark.parametrize(
    ("family", "wanted"),
    [
        (
            Streams,
            {r"\.1\.weight|head.w": 4, r"\.3\.weight": 12, r"\.3\.bias": 3, "mixes|ports|emb": 1},
        ),
        (hybrid, {"in_proj|x_proj": 4, "out_proj": 12, "conv1d|dt_proj|A_log": 1}),
    ],
)
def test_a_block_with_no_known_roles_gets_its_true_fan_ins(family, wanted):
    large = family(6, 64)
    plan = dn.apply(large, EXAMPLE, base=family(2, 16))
    for pattern, divisor in wanted.items():
        assert numbers(plan, pattern) == pytest.approx(1 / divisor), pattern
    optimizer = dn.optimizer(AdamW, large, plan, lr=1e-3)
    assert (
        dn.audit(large, EXAMPLE, plan=plan, optimizer=optimizer, rehearse=False)["verdict"]
        == "pass"
    )


@pytest.mark.cpu
def test_a_saved_plan_serves_optax(tmp_path):
    pytest.importorskip("optax")
    example = runpy.run_path(str(Path(__file__).parents[2] / "docs/jax/follow_plan.py"))
    model = build("gpt2", 2, 32, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    plan = dn.plan(model, EXAMPLE, base=build("gpt2", 1, 16), scheme="completep")
    saved = json.loads(json.dumps(plan))
    own = {name: p.detach().numpy().copy() for name, p in model.named_parameters()}
    values = example["initialized"](own, saved, example["jax"].random.key(0))
    name = "transformer.h.1.mlp.c_proj.weight"
    assert float(values[name].std()) == pytest.approx(numbers(plan, name, "std"), rel=0.05)
    model.load_state_dict({k: torch.tensor(v.tolist()) for k, v in values.items()}, strict=False)
    ours, theirs = (
        dn.optimizer(AdamW, model, plan, lr=1e-2, eps=1e-4, weight_decay=0.1),
        example["adamw"](saved, 1e-2, eps=1e-4, weight_decay=0.1),
    )
    state = theirs.init(values)
    for _ in range(2):
        ours.zero_grad()
        model(**EXAMPLE).logits.square().mean().backward()
        gradients = {name: p.grad.numpy().copy() for name, p in model.named_parameters()}
        ours.step()
        updates, state = theirs.update(gradients, state, values)
        values = example["optax"].apply_updates(values, updates)
    for name, p in model.named_parameters():
        torch.testing.assert_close(
            p.data, torch.tensor(values[name].tolist()), atol=1e-6, rtol=1e-4
        )


def test_a_count_of_one_is_no_multiplier():
    plan = dn.plan(build("gpt2", 16, 32), EXAMPLE, base=build("gpt2", 2, 8))
    assert numbers(plan, r"attn\.c_proj\.weight") == pytest.approx(1 / 4 / 8)


def test_a_width_multiplier_in_forward_is_not_applied_twice():
    large, small = build("granite", 2, 64, logits_scaling=4.0), build("granite", 2, 16)
    for scheme in "own", "completep":
        plan = dn.plan(large, EXAMPLE, base=small, scheme=scheme)
        assert (numbers(plan, "lm_head"), numbers(plan, "up_proj")) == (1, 1 / 4)


class Equalized(nn.Module):
    """Stores a linear layer's matrix at unit size, and scales it in `forward`."""

    def __init__(self, linear):
        super().__init__()
        self.scale = linear.in_features**-0.5
        self.weight = nn.Parameter(linear.weight.detach() / self.scale)

    def forward(self, x):
        return x @ (self.weight * self.scale).T


def equalized(model):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, Equalized(module))
    return model


@pytest.mark.parametrize(
    "settings", [{}, {"last_matrices": ["*.o_proj", "*.down_proj"]}, {"scheme": "completep"}]
)
def test_a_multiplier_on_a_matrix_is_not_applied_twice(settings):
    """Under Adam, c·W at the rate r takes the steps of a plain matrix at c·r."""
    small, large = build("llama", 2, 32), build("llama", 4, 128)
    plain = dn.plan(large, EXAMPLE, base=small, **settings)
    plan = dn.plan(equalized(large), EXAMPLE, base=equalized(small), **settings)
    for own, wanted in zip(plan["tensors"], plain["tensors"], strict=True):
        scale = 1 / 2 if re.search("proj|head", own["name"]) else 1
        assert own["lr_multiplier"] * scale == pytest.approx(wanted["lr_multiplier"]), own["name"]


@pytest.mark.parametrize(
    "computed",
    [
        lambda w, scale: (w / (scale / 64)).round() * (scale / 64),
        lambda w, scale: (w - w.mean()) / w.std() * scale,
        lambda w, _: w / w.abs().max().item(),
    ],
)
def test_a_matrix_that_is_quantized_or_normalized_has_no_multiplier(computed, monkeypatch):
    monkeypatch.setattr(
        Equalized, "forward", lambda self, x: x @ computed(self.weight, self.scale).T
    )
    small, large = build("llama", 2, 32), build("llama", 4, 128)
    plain = dn.plan(large, EXAMPLE, base=small)
    plan = dn.plan(equalized(large), EXAMPLE, base=equalized(small))
    for own, wanted in zip(plan["tensors"], plain["tensors"], strict=True):
        assert own["lr_multiplier"] == pytest.approx(wanted["lr_multiplier"]), own["name"]
