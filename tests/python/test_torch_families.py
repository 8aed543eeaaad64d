"""transformers' own classes. What is expected comes from their source and their tensors' names."""

import math
import re

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import VOCABULARY, tiny
from stacks import causes

SUM, INPUT, OUTPUT, BOTH = ["sum"], ["input"], ["output"], ["input", "output"]
# The sublayers in a layer of each stack, and the norm sites.
FAMILIES = {
    **dict.fromkeys(
        "bert roberta distilbert electra deberta deberta-v2 mpnet xlm roformer wav2vec2".split(),
        ({"encoder": 2}, SUM),
    ),
    **dict.fromkeys("vit megatron-bert".split(), ({"encoder": 2}, INPUT)),
    "openai-gpt": ({"decoder": 2}, SUM),
    **dict.fromkeys(
        "gpt2 gpt_bigcode gpt_neo opt bloom mpt llama qwen3 gemma phi3 persimmon olmo mixtral "
        "qwen2_moe gpt_oss llama4_text".split(),
        ({"decoder": 2}, INPUT),
    ),
    **dict.fromkeys("gptj codegen gpt_neox falcon phi cohere".split(), ({"decoder": 1}, INPUT)),
    **dict.fromkeys("gemma2 glm4".split(), ({"decoder": 2}, BOTH)),
    "olmo2": ({"decoder": 2}, OUTPUT),
    **dict.fromkeys("bart marian plbart".split(), ({"encoder": 2, "decoder": 3}, SUM)),
    **dict.fromkeys("t5 mbart pegasus m2m_100".split(), ({"encoder": 2, "decoder": 3}, INPUT)),
    "t5gemma": ({"encoder": 2, "decoder": 3}, BOTH),
}
SCHEMES = {"sum": "deepnorm", "input": "completep", "output": "outnorm", "inputoutput": "sandwich"}
ROLES = {
    "q": r"\.(q|q_proj|q_lin|query|query_proj)\.weight",
    "k": r"\.(k|k_proj|k_lin|key|key_proj)\.weight",
    "v": r"\.(v|v_proj|v_lin|value|value_proj)\.weight",
    "out": r"\.(o|o_proj|out_proj|out_lin|attention(.output)?.dense|attn.c_proj)\.weight",
    "ffn": r"\.(fc1|up_proj|wi|c_fc|fc_in|lin1|dense_h_to_4h|intermediate.dense)\.weight",
    "ffn_gate": r"\.gate_proj\.weight",
    "ffn_out": r"\.(fc2|down_proj|wo|mlp.c_proj|fc_out|lin2|dense_4h_to_h)\.weight",
}


def require_importable(family):
    if family.startswith(("deberta", "gpt_bigcode")) and not hasattr(torch.jit, "script"):
        pytest.skip("transformers imports it with torch.jit.script, which this torch lacks")


def output_of(model, example):
    with torch.no_grad():
        return model.eval()(**example)[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_whole_job(family):
    require_importable(family)
    per_layer, sites = FAMILIES[family]
    model, example = tiny(family, 3, **({"layerdrop": 0.0} if family == "wav2vec2" else {}))
    seen = dn.inspect(model, example)
    assert {s["stack"]: s["sublayers"] / 3 for s in seen["stacks"]} == per_layer
    for stack in seen["stacks"]:
        assert (stack["norm_sites"], stack["alpha"], stack["branch_multiplier"]) == (sites, 1, 1)
    assert seen["unknown"] == []
    if family == "vit":  # Its patches need an rms of about 1.
        example["pixel_values"] *= 2
    for tensor in seen["tensors"]:
        for role, pattern in ROLES.items():
            if re.search(pattern, tensor["name"]):
                is_cross = re.search("encoder_attn|EncDec|cross_attn", tensor["name"])
                assert tensor["role"] == ("cross_" if is_cross else "") + role, tensor["name"]

    scheme = {"scheme": SCHEMES["".join(sites)]}
    if sites in (SUM, INPUT):
        scheme["base_layers"] = 2
        assert dn.audit(model, example, **scheme)["verdict"] == "fail"
    # OLMo has no gain or bias that would show whether it is trained.
    dn.apply(model, example, redraw=family == "olmo", **scheme)
    optimizer = torch.optim.AdamW(dn.param_groups(model, example, lr=1e-3, **scheme))
    audit = dn.audit(model, example, optimizer=optimizer, strict=True, **scheme)
    assert audit["verdict"] == "pass", audit

    # A planted mistake: one matrix at twice its gain, and one parameter left out.
    last = next(t["name"] for t in reversed(seen["tensors"]) if t["role"] == "out")
    model.get_parameter(last).data *= 2
    optimizer.param_groups[0]["params"].pop()
    audit = dn.audit(model, example, optimizer=optimizer, **scheme)
    assert causes(audit)[-1] == "no_group" and audit["findings"][0]["tensors"] == [last]

    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter)
    trained = output_of(model, example)
    stock = type(model)(model.config)
    stock.load_state_dict(dn.fold(model).state_dict())
    torch.testing.assert_close(output_of(stock, example), trained, atol=1e-4, rtol=1e-4)


def rows_of(family, name, **changes):
    tensors = dn.inspect(*tiny(family, 1, **changes))["tensors"]
    own = [tensor for tensor in tensors if tensor["name"].endswith(name)]
    return {t["role"]: [row for a, b in t["rows"] for row in range(a, b)] for t in own}


def in_turn(roles, size, total):
    return {
        r: [i for i in range(total) if i // size % len(roles) == n] for n, r in enumerate(roles)
    }


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_fused_attention_row_by_row(attention):
    kernel = {"attn_implementation": attention}
    assert rows_of("gpt2", "c_attn.weight", **kernel) == in_turn("qkv", 64, 192)
    assert rows_of("gpt_neox", "query_key_value.weight", **kernel) == in_turn("qkv", 16, 192)
    one_key = {"q": [*range(64)], "k": [*range(64, 80)], "v": [*range(80, 96)]}
    assert rows_of("falcon", "query_key_value.weight", **kernel) == one_key


def test_other_fused_layouts():
    assert rows_of("codegen", "qkv_proj.weight") == in_turn("qvk", 16, 192)
    assert rows_of("phi3", "gate_up_proj.weight") == in_turn(["ffn_gate", "ffn"], 96, 192)
    assert rows_of("gpt_oss", "gate_up_proj") == in_turn(["ffn_gate", "ffn"], 1, 192)


@pytest.mark.parametrize("family", ["openai-gpt", "deberta"])
def test_an_unscaled_value_slice(family):
    require_importable(family)
    model, example = tiny(family, 4)
    constants = dn.apply(model, example)
    beta = (constants["encoder"] or constants["decoder"])["beta"]
    if family == "deberta":  # Head by head.
        model.encoder.layer[2].attention.self.in_proj.weight.data.view(4, 3, 16, 64)[:, 2] /= beta
    else:  # Stored as [inputs][outputs].
        model.h[2].attn.c_attn.weight.data[:, 128:] /= beta
    (finding,) = dn.audit(model, example)["findings"]
    assert (finding["cause"], finding["roles"], len(finding["tensors"])) == ("not_scaled", ["v"], 1)


def test_multipliers_that_a_config_states():
    granite = dn.inspect(*tiny("granite", residual_multiplier=0.22))
    assert granite["stacks"][0]["branch_multiplier"] == pytest.approx(0.22)
    alphas = {
        "full_attn_alpha_factor": 3.5,
        "linear_attn_alpha_factor": 2.5,
        "mlp_alpha_factor": 1.5,
    }
    assert dn.inspect(*tiny("minimax", **alphas))["stacks"][0]["alpha"] == [3.5, 1.5, 2.5, 1.5]


@pytest.mark.parametrize(("family", "name"), [("mamba", "A_log"), ("deepseek_v3", "q_a_proj")])
def test_what_is_not_known_is_named(family, name):
    model, example = tiny(family)
    assert name in dn.inspect(model, example)["unknown"][0]
    with pytest.raises(deepnorm.InputError, match=name):
        dn.apply(model, example, scheme="gpt2")
    # CompleteP treats every tensor of a branch alike.
    plan = dn.apply(model, example, scheme="completep", base_layers=1)
    halved = [tensor["name"] for tensor in plan["tensors"] if tensor["lr_multiplier"] == 0.5]
    last = [n for n, _ in model.named_parameters() if re.search(r"\.(o|out|down)_proj", n)]
    assert halved == last
    assert dn.audit(model, example, plan=plan)["verdict"] == "inconclusive"


@pytest.mark.parametrize("is_tied", [False, True])
def test_completep_needs_an_input_of_size_one(is_tied):
    scheme = {"scheme": "completep", "base_layers": 2}
    model, example = tiny(
        "llama", 4, transformers.AutoModelForCausalLM, tie_word_embeddings=is_tied
    )
    dn.apply(model, example, **scheme)
    dn.apply(model, example, **scheme)
    assert model.get_input_embeddings().weight.std().item() == pytest.approx(1, rel=0.1)
    assert dn.audit(model, example, **scheme)["verdict"] == "pass"
    assert model(**example, labels=example["input_ids"]).loss < math.log(VOCABULARY) + 0.5


def test_shared_layers_and_unseen_towers_are_no_pass():
    model, example = tiny("albert", 4)
    dn.apply(model, example)
    audit = dn.audit(model, example)
    assert audit["verdict"] == "inconclusive" and "share" in audit["doubts"][0]
    model, example = tiny("llava")
    dn.apply(model, example, scheme="preln")
    assert "vision_tower" in dn.audit(model, example, scheme="preln")["doubts"][0]
    assert dn.audit(model.language_model, example, scheme="preln")["verdict"] == "pass"


@pytest.mark.parametrize(("family", "offset"), [("llama", 0), ("gemma", 1)])
def test_input_multipliers_go_into_either_kind_of_gain(family, offset):
    model, example = tiny(family, 4)
    dn.apply(model, example, scheme="lns")
    for number, layer in enumerate(model.layers, 1):
        for norm in layer.input_layernorm, layer.post_attention_layernorm:
            assert (norm.weight + offset).tolist() == pytest.approx([number**-0.5] * 64)
    assert dn.audit(model, example, scheme="lns")["form"] == "absorbed"


@pytest.mark.parametrize("family", ["t5", "gpt_neo"])
def test_attention_without_a_scale_does_not_saturate(family):
    model, example = tiny(family, attn_implementation="eager")
    dn.apply(model, example, scheme="completep", base_layers=1)
    output = model.eval()(**example, output_attentions=True)
    weights = output.get("attentions") or output.encoder_attentions
    # Among 8 logits of deviation 1, the largest has about a third of the weight.
    assert weights[0][:, :, -1].amax(-1).mean() < 0.5
