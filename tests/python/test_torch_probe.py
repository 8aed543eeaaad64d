import copy
import math

import deepnorm
import deepnorm.torch as dn
import pytest
import torch
from families import tiny
from stacks import nameless, tokens
from torch.utils.checkpoint import checkpoint


def rate_of(result):
    return result["results"][0]["points"][0]["rate"]


@pytest.mark.parametrize(("name", "kind"), [("sgd", torch.optim.SGD), ("adam", torch.optim.Adam)])
def test_it_agrees_with_the_simulator(name, kind):
    def make(layers):
        model = nameless(layers)
        return model, kind(model.parameters(), lr=1e-3)

    ours = dn.verify(make, tokens(4, 16), depths=[2, 16], trials=6)["results"][0]
    settings = {"optimizer": name, "train": "all", "compare": "none", "trials": 32}
    theirs = deepnorm.verify(arch="encoder", N=16, depths=[2, 16], **settings)["results"][0]
    for own, other in zip(ours["points"], theirs["points"], strict=True):
        assert (own["N"], own["M"], own["sublayers"]) == (other["N"], None, other["sublayers"])
        spread = torch.tensor(other["trials"]).log().std().item()
        assert abs(math.log(own["rate"] / other["rate"])) < 4 * spread * math.sqrt(1 / 6 + 1 / 32)
        assert own["token_similarity"] == pytest.approx(other["token_similarity"], abs=0.02)
    assert ours["verdict"] == theirs["verdict"] == "grows"


@pytest.mark.parametrize("lr", [1e-9, 1e-3, 10])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_the_rate_is_that_of_a_tiny_step_in_float64(kind, lr):
    model, target = nameless(3), tokens().flip(1)

    def loss(output):
        return (output - target).square().mean()

    exact = copy.deepcopy(model).double()
    before = exact(tokens().double())
    loss(before).backward()
    kind(exact.parameters(), lr=1e-9).step()
    wanted = ((exact(tokens().double()) - before).norm() / before.norm() / 1e-9).item()
    result = dn.measure(model, kind(model.parameters(), lr=lr), tokens(), loss=loss)
    assert rate_of(result) == pytest.approx(wanted, rel=0.01)


def test_bfloat16_gives_the_rate_of_float32():
    model = nameless(3)
    wanted = rate_of(dn.measure(model, torch.optim.Adam(model.parameters()), tokens()))
    result = dn.measure(model.bfloat16(), torch.optim.Adam(model.parameters()), tokens().bfloat16())
    assert rate_of(result) == pytest.approx(wanted, rel=0.02)


@pytest.mark.parametrize(("base", "verdict"), [(None, "grows"), (3, "bounded")])
def test_the_multipliers_bound_bert(base, verdict):
    def make(layers):
        model, example = tiny("bert", layers)
        dn.apply(model, example)
        return model, torch.optim.AdamW(dn.param_groups(model, example, lr=1e-3, base_layers=base))

    result = dn.verify(make, tiny("bert")[1], depths=[3, 24], trials=3)
    assert (result["command"], result["results"][0]["verdict"]) == ("verify", verdict)
    assert verdict in result.svg() and verdict in str(result)


@pytest.mark.parametrize("family", ["mixtral", "mamba", "bart"])
def test_experts_and_state_space_layers_have_a_smooth_rate(family):
    model, example = tiny(family, 4)
    if family == "mixtral":  # Near ties, so that any step would switch experts.
        for layer in model.layers:
            layer.mlp.gate.weight.data *= 1e-6
    result = dn.measure(model, torch.optim.AdamW(model.parameters()), example)["results"][0]
    assert result["points"][0]["rate"] > 0 and result["note"] is None


def test_a_collapsed_ladder_is_no_pass():
    def make(layers):
        model = nameless(layers, alpha=0.05)
        return model, torch.optim.SGD(model[-1].n.parameters(), lr=1e-3)

    result = dn.verify(make, tokens(), depths=[3, 24], trials=2)["results"][0]
    assert result["verdict"] == "inconclusive" and "collapsed" in result["note"]


def test_a_ladder_that_does_not_grow_is_refused():
    def make(_layers):
        model = nameless(2)
        return model, torch.optim.SGD(model.parameters())

    with pytest.raises(deepnorm.InputError, match="no deeper"):
        dn.verify(make, tokens(), trials=2)


def test_a_step_that_misses_the_layers_is_no_pass():
    def make(layers):
        model = torch.nn.Sequential(nameless(layers), nameless(1)[1])
        return model, torch.optim.Adam(model[1].parameters())

    result = dn.verify(make, tokens(), depths=[3, 24], trials=2)["results"][0]
    assert result["verdict"] == "inconclusive" and "frozen, in no group" in result["note"]


def test_a_skip_without_a_gradient_is_no_pass():
    def make(layers):
        model = nameless(layers, lambda b, x: b.n(torch.no_grad()(torch.mul)(x, b.k) + b.f(x)))
        return model, torch.optim.SGD(model.parameters())

    result = dn.verify(make, tokens(), depths=[1, 8], trials=2)["results"][0]
    assert result["verdict"] == "inconclusive" and "gradient is cut off" in result["note"]


def test_an_optimizer_that_needs_a_closure_is_refused():
    model = nameless(1)
    with pytest.raises(deepnorm.InputError, match="LBFGS needs a closure"):
        dn.measure(model, torch.optim.LBFGS(model.parameters()), tokens())


@pytest.mark.parametrize("form", ["closure", "reentrant"])
def test_wrapped_blocks_have_the_plain_rate(form):
    model, example = torch.nn.Sequential(torch.nn.Linear(64, 64), nameless(3)), tokens()
    wanted = rate_of(dn.measure(model, torch.optim.Adam(model.parameters()), example))
    for block in model[1]:
        if form == "closure":
            block.forward = lambda x, own=block.forward: own(x)
        else:
            block.forward = lambda x, own=block.forward: checkpoint(own, x, use_reentrant=True)
    result = dn.measure(model, torch.optim.Adam(model.parameters()), example)
    assert rate_of(result) == pytest.approx(wanted, rel=1e-3)
    assert all(p.grad is None for p in model.parameters())
