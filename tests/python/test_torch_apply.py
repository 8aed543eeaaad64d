import copy
import io
import logging

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import tiny
from stacks import WIDTH, deepnorm_constants, nameless, pre_norm, tokens
from torch import nn
from torch.nn import functional


def converted(layers=4):
    model = nameless(layers, alpha=1)
    dn.apply(model, tokens())
    return model


def test_it_computes_the_papers_formula_and_scales_once():
    model, by_hand = converted(), nameless(4)
    dn.apply(model, tokens())
    by_hand.load_state_dict(model.state_dict(), strict=False)
    torch.testing.assert_close(model(tokens()), by_hand(tokens()), atol=1e-4, rtol=0)
    assert model[1].f[0].weight.std().item() == pytest.approx(
        deepnorm_constants(8)[1] * (2 / (64 + 128)) ** 0.5, rel=0.05
    )


def test_a_forward_with_alpha_gets_no_hook():
    model = nameless(4)
    keys = list(model.state_dict())
    dn.apply(model, tokens())
    assert list(model.state_dict()) == keys


def test_other_norm_sites_change_nothing():
    model = nameless(4, pre_norm)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(
        deepnorm.InputError, match=r"(?s)norm\(1.681793 \* x \+ f\(x\)\).*completep"
    ):
        dn.apply(model, tokens())
    with pytest.raises(deepnorm.InputError, match="norms are not where"):
        dn.param_groups(model, tokens(), lr=1e-3)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    with pytest.raises(deepnorm.InputError, match="no hook"):
        dn.apply(nameless(4, lambda b, x: b.k * x + b.f(b.n(x))), tokens(), scheme="completep")


def test_copies_keep_their_own_multipliers():
    model = converted()
    wanted = model(tokens())
    stream = io.BytesIO()
    torch.save(model, stream)
    stream.seek(0)
    for twin in copy.deepcopy(model), torch.load(stream, weights_only=False):
        assert torch.equal(twin(tokens()), wanted)
        torch.testing.assert_close(dn.fold(twin)(tokens()), wanted)
    assert torch.equal(model(tokens()), wanted)


def test_compiled_whole():
    model = converted(1)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(tokens()), model(tokens()))
    assert dn.audit(compiled, tokens())["verdict"] == "pass"


def test_a_graph_of_the_stock_model_is_not_reused():
    model = nameless(1, alpha=1)
    compiled = torch.compile(model, backend="eager")
    compiled(tokens())
    dn.apply(model, tokens())
    torch.testing.assert_close(compiled(tokens()), model(tokens()))
    wanted = model(tokens())
    dn.fold(model)
    torch.testing.assert_close(compiled(tokens()), wanted)
    assert type(model[1].f[2]) is nn.Linear


def tie_two_gains(model):
    model[7].n.weight = model[0].n.weight


def tie_a_gain_to_the_last_norm(model):
    model.append(nn.LayerNorm(64))
    model[8].weight = model[7].n.weight


def use_a_matrix_twice(model):
    model[1].f.forward = lambda x: model[1].f[0](x).relu() @ model[1].f[0].weight


def share_memory(model):
    model[1].f[2].weight = nn.Parameter(model[1].f[0].weight.data.T)


@pytest.mark.parametrize(
    ("tie", "settings"),
    [
        (tie_two_gains, {"scheme": "lns"}),
        (tie_a_gain_to_the_last_norm, {"scheme": "lns"}),
        (use_a_matrix_twice, {"scheme": "completep", "base_layers": 2}),
        (share_memory, {"scheme": "completep", "base_layers": 2}),
    ],
)
def test_a_weight_with_two_multipliers_is_not_folded(tie, settings):
    model = nameless(4, pre_norm)
    tie(model)
    dn.apply(model, tokens(), **settings)
    wanted = model(tokens())
    with pytest.raises(deepnorm.InputError, match="cannot be folded"):
        dn.fold(model)
    assert torch.equal(model(tokens()), wanted)


def test_tied_weights_fold_under_one_multiplier_or_once_untied():
    model = nameless(2, pre_norm)
    model[2].f.r.weight = model[0].f.r.weight
    head = nn.Linear(64, 64)
    head.weight = model[0].f.r.weight
    model = nn.Sequential(head, model)
    dn.apply(model, tokens(), scheme="completep", base_layers=1)
    wanted = model(tokens())
    with pytest.raises(deepnorm.InputError, match="Untie them"):
        dn.fold(model)
    head.weight = nn.Parameter(head.weight.detach().clone())
    torch.testing.assert_close(dn.fold(model)(tokens()), wanted)


def test_a_computed_weight_loads_and_is_not_folded():
    model = nameless(2, alpha=1)
    dn.apply(model, tokens())
    nn.utils.parametrizations.weight_norm(model[1].f[2])
    model.load_state_dict(model.state_dict())
    with pytest.raises(deepnorm.InputError, match="weight is computed"):
        dn.fold(model)


def test_a_state_dict_from_before_fold_keeps_its_function():
    model, resumed = nameless(2, alpha=1), nameless(2, alpha=1)
    dn.apply(model, tokens())
    dn.apply(resumed, tokens())
    wanted, state = model(tokens()), model.state_dict()
    dn.fold(model)
    resumed.load_state_dict(state)
    torch.testing.assert_close(resumed(tokens()), wanted)


def test_a_model_that_is_converted_in_inference_mode_trains():
    model = nameless(2, alpha=1)
    with torch.inference_mode():
        dn.apply(model, tokens())
        assert dn.audit(model, tokens())["verdict"] == "pass"
    model(tokens()).square().sum().backward()
    assert model[0].f.p.weight.grad.any()


def test_autocast_keeps_no_old_weights():
    model = nameless(2, alpha=1)
    for change in (lambda: dn.apply(model, tokens())), (lambda: dn.fold(model)):
        with torch.autocast("cpu"):
            model(tokens())
            change()
            inside = model(tokens())
        with torch.autocast("cpu"):
            assert torch.equal(model(tokens()), inside)


def test_a_multiplier_beside_its_weights_is_required_too():
    def rule(b, x):
        return b.n(x + b.out(functional.linear(b.f[1](b.f[0](x)), b.f[2].weight, b.f[2].bias)))

    model = nameless(2, alpha=1)
    model[1].rule, model[1].out = rule, nn.Identity()
    stock = copy.deepcopy(model.state_dict())
    dn.apply(model, tokens())
    with pytest.raises(RuntimeError, match=r"1\.out\.deepnorm_multiplier"):
        model.load_state_dict(stock, strict=False)
    model.load_state_dict({"0.n.bias": stock["0.n.bias"]}, strict=False)


def test_a_resumed_run_takes_the_same_steps():
    def start():
        model = converted()
        return model, torch.optim.AdamW(dn.param_groups(model, tokens(), lr=1e-3, base_layers=1))

    def step(model, optimizer):
        optimizer.zero_grad()
        (model(tokens()) * tokens().flip(1)).sum().backward()
        optimizer.step()

    first, second = start(), start()
    step(*first)
    for saved, resumed in zip(first, second, strict=True):
        resumed.load_state_dict(copy.deepcopy(saved.state_dict()))
    step(*first)
    step(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), atol=0, rtol=0)
    model, optimizer = second
    audit = {"optimizer": optimizer, "base_layers": 1}
    assert dn.audit(model, tokens(), **audit)["verdict"] == "inconclusive"
    assert dn.audit(model, tokens(), weights=False, **audit)["verdict"] == "pass"
    with pytest.raises(deepnorm.InputError, match="look trained"):
        dn.apply(model, tokens())


def test_a_checkpoint_does_not_lose_its_multipliers(tmp_path, caplog):
    model, example = tiny("bert")
    stock = copy.deepcopy(model)
    dn.apply(model, example)
    with pytest.raises(RuntimeError, match="deepnorm_multiplier"):
        copy.deepcopy(stock).load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="deepnorm_multiplier"):
        model.load_state_dict(stock.state_dict(), strict=False)
    model.save_pretrained(tmp_path)
    logging.getLogger("transformers").addHandler(caplog.handler)
    transformers.AutoModel.from_pretrained(tmp_path)
    logging.getLogger("transformers").removeHandler(caplog.handler)
    assert "deepnorm_multiplier" in caplog.text


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_transformer(batch_first):
    model = nn.Transformer(WIDTH, 2, 3, 2, 128, batch_first=batch_first)
    example = {"src": tokens(5, 5), "tgt": tokens(5, 5)}
    padding = torch.arange(5).expand(5, 5) > 3
    example |= {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
    result = dn.apply(model, example)
    assert result["encoder"]["alpha"] == pytest.approx(0.81 * (3**4 * 2) ** (1 / 16))
    assert result["decoder"]["alpha"] == pytest.approx(6**0.25)
    assert dn.audit(model, example, strict=True)["verdict"] == "pass"
    wanted = model.eval()(**example)
    with torch.no_grad():
        torch.testing.assert_close(model(**example), wanted)
        torch.testing.assert_close(dn.fold(model)(**example), wanted)


def test_a_decoder_alone_counts_its_cross_attention():
    model = nn.TransformerDecoder(nn.TransformerDecoderLayer(WIDTH, 2, 128), 4)
    result = dn.apply(model, (tokens(), tokens()))
    assert (result["encoder"] or result["decoder"])["alpha"] == pytest.approx(12**0.25)
    assert dn.audit(model, (tokens(), tokens()))["verdict"] == "pass"


def test_bfloat16_and_autocast():
    model, example = tiny("bert", 4)
    dn.apply(model.bfloat16(), example)
    assert dn.audit(model, example)["verdict"] == "pass"
    assert dn.audit(model.bfloat16(), example)["verdict"] == "pass"
    model = converted()
    with torch.autocast("cpu"):
        assert dn.audit(model, tokens())["verdict"] == "pass"
