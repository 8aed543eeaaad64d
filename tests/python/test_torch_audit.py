"""inspect and audit, on a stack with meaningless names and on torch.nn's layers."""

import copy
import random
from functools import partial

import deepnorm.torch as dn
import pytest
import torch
import transformers
from families import tiny
from stacks import WIDTH, Stuff, causes, deepnorm_constants, nameless, pre_norm, tokens
from torch import nn
from torch.nn import functional

ALPHA, BETA = deepnorm_constants(8)


def test_a_right_model_passes():
    model = nameless(4)
    (stack,) = dn.inspect(model, tokens())["stacks"]
    assert (stack["layers"], stack["sublayers"], stack["norm_sites"]) == (4, 8, ["sum"])
    assert (stack["alpha"], stack["branch_multiplier"]) == (pytest.approx(ALPHA), 1)
    assert dn.audit(model, (tokens(),), strict=True)["verdict"] == "pass"


def test_alpha_missing_from_one_sublayer_of_200():
    model = nameless(100)
    model[137].k = 1
    (finding,) = dn.audit(model, tokens())["findings"]
    assert (finding["cause"], finding["tensors"]) == ("alpha_missing", ["137.f (sublayer 138)"])


RIGHT = {
    "divided": lambda b, x: b.n(x + b.f(x) / b.k),
    "add's alpha": lambda b, x: b.n(torch.add(b.f(x), x, alpha=b.k)),
    "addcmul": lambda b, x: b.n(torch.addcmul(b.f(x), x, torch.tensor(b.k))),
    "lerp": lambda b, x: b.n(torch.lerp(x, b.f(x), 1 / (1 + b.k))),
    "in place": lambda b, x: b.n(b.f(x).add_(x.clone().mul_(b.k))),
    "in two parts": lambda b, x: b.n(x + b.f(x) + (b.k - 1) * x),
    "dropout": lambda b, x: b.n(b.k * x + functional.dropout(b.f(x), 0.5, b.training)),
    "rand over p": lambda b, x: b.n(b.k * x + b.f(x) * (torch.rand_like(x) > 0.3) / 0.7),
    "rand under keep": lambda b, x: b.n(
        b.k * x + b.f(x) * (torch.rand(2, 1, 1) < 0.7).float() / 0.7
    ),
    "floor": lambda b, x: b.n(b.k * x + b.f(x) / 0.7 * (0.7 + torch.rand(2, 1, 1)).floor()),
    "bernoulli": lambda b, x: b.n(b.k * x + b.f(x) * torch.full_like(x, 0.7).bernoulli() / 0.7),
    "a wide clamp": lambda b, x: b.n((b.k * x + b.f(x)).clamp(-6e4, 6e4)),
    "transposed": lambda b, x: b.n((b.k * x.mT + b.f(x).mT).mT),
    "flattened": lambda b, x: (
        b.n((b.k * x.transpose(0, 1) + b.f(x).transpose(0, 1)).flatten(0, 1))
        .view(5, 2, WIDTH)
        .transpose(0, 1)
    ),
    "checkpointed": lambda b, x: b.n(
        b.k * x + torch.utils.checkpoint.checkpoint(b.f, x, use_reentrant=False)
    ),
}
WRONG = {
    "alpha_on_branch": lambda b, x: b.n(x + b.k * b.f(x)),
    "alpha_missing": lambda b, x: b.n(b.k * (x + b.f(x))),
    "alpha_twice": lambda b, x: b.n(b.k * x + b.f(x) / b.k),
    "alpha_in_preln": lambda b, x: b.k * x + b.f(b.n(x)),
    "output_norm": lambda b, x: b.n(b.k * x + functional.rms_norm(b.f(x), [WIDTH])),
    "wrong_multiplier": lambda b, x: b.n(b.k * x + b.f(b.k * x)),
    "norm_sites": pre_norm,
}


@pytest.mark.parametrize("form", RIGHT)
def test_other_ways_to_write_it(form):
    audit = dn.audit(nameless(4, RIGHT[form]), tokens())
    assert audit["verdict"] == "pass", audit


@pytest.mark.parametrize("cause", WRONG)
def test_a_mistake_in_the_forward_pass(cause):
    audit = dn.audit(nameless(4, WRONG[cause]), tokens(), rehearse=False)
    assert (audit["verdict"], causes(audit), audit.exit_code) == ("fail", [cause], 1)
    assert f"norm({ALPHA:.7g} * x + f(x))" in audit["findings"][0]["fix"]


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_mistake_in_one_mode(mode):
    model = nameless(4)
    model[2].rule = lambda b, x: b.n((1 if b.training == (mode == "train") else b.k) * x + b.f(x))
    (finding,) = dn.audit(model, tokens())["findings"]
    assert finding["message"].startswith(f"In {mode} mode: Alpha is missing")


UNREADABLE = {
    "no residual": lambda b, x: b.n(b.f(x)),
    "a norm on the skip": lambda b, x: b.k * b.n(x) + b.f(x),
    "a squashed sum": lambda b, x: b.n(b.k * x + b.f(x)).tanh(),
    "a squashed branch": lambda b, x: b.n(b.k * x + b.f(x).tanh()),
    "alpha by feature": lambda b, x: b.n(torch.linspace(1, 2, WIDTH) * x + b.f(x)),
    "a detached skip": lambda b, x: b.n(b.k * x.detach() + b.f(x)),
    "a detached branch": lambda b, x: b.n(b.k * x + b.f(x).detach()),
    "a tight clamp": lambda b, x: b.n(b.k * x + b.f(x).clamp(-1e-3, 1e-3)),
    "all masked": lambda b, x: b.n(b.k * x + b.f(x).masked_fill(torch.tensor(True), 0)),
    "a where on the data": lambda b, x: b.n(torch.where((y := b.k * x + b.f(x)) > 0, y, 0)),
    "a mask from the data": lambda b, x: b.n(b.k * x + (y := b.f(x)) * (y > 0)),
    "eight bits": lambda b, x: b.n((b.k * x + b.f(x)).to(torch.float8_e5m2).float()),
    "added twice": lambda b, x: b.n(b.k * x + (y := b.f(x)) + y),
    "a rolled skip": lambda b, x: b.n(b.k * x.roll(1, 1) + b.f(x)),
    "a scrambled skip": lambda b, x: b.n(b.k * x.mT.reshape(x.shape) + b.f(x)),
    "scrambled tokens": lambda b, x: b.n((b.k * x + b.f(x)).transpose(0, 1).reshape(x.shape)),
    "a norm over tokens": lambda b, x: (y := b.k * x + b.f(x)) / y.std(1, keepdim=True),
    "a hidden kernel": lambda b, x: b.n(b.k * x + torch.from_numpy(b.f(x).numpy(force=True)).to(x)),
}


@pytest.mark.parametrize("where", [0, 3, 7])
@pytest.mark.parametrize("form", UNREADABLE)
def test_what_cannot_be_read_is_no_pass(form, where):
    model = nameless(4)
    model[where].rule = UNREADABLE[form]
    # What follows the last sum is a head's business, but it may hide the norm on that sum.
    if where != 7 or form not in ("a squashed sum", "a where on the data"):
        assert dn.inspect(model, tokens())["unknown"]
    if (form, where) != ("a squashed sum", 7):
        assert dn.audit(model, tokens())["verdict"] != "pass"


NORMS = {
    "rms": lambda x, g: g * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)),
    "std": lambda x, g: g * (x - x.mean(-1, keepdim=True)) / (x.std(-1, keepdim=True) + 1e-6),
    "var": lambda x, g: (x - x.mean(-1, True)) / (x.var(-1, False, True) + 1e-5).sqrt() * g,
    "centred": lambda x, g: g * ((y := x - x.mean(-1, True)) / y.square().mean(-1, True).sqrt()),
    "length": lambda x, g: functional.normalize(x, dim=-1) * WIDTH**0.5 * g,
    "sum": lambda x, g: x / ((x * x).sum(-1, keepdim=True) / WIDTH).sqrt() * g,
    "einsum": lambda x, g: x * (torch.einsum("btd,btd->bt", x, x)[..., None] / WIDTH) ** -0.5 * g,
    "one plus": lambda x, g: functional.rms_norm(x.double(), [WIDTH]).float() * (1 + (g - 1)),
    "scalar gain": lambda x, g: x * (g[:1] * WIDTH**0.5 / x.norm(dim=-1, keepdim=True)),
}


def written_norm(formula):
    class Gadget(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.z = nn.Parameter(torch.ones(width))

        def forward(self, x):
            return formula(x, self.z)

    return Gadget


@pytest.mark.parametrize("form", NORMS)
def test_norms_written_by_hand(form):
    audit = dn.audit(nameless(4, norm=written_norm(NORMS[form])), tokens())
    assert audit["verdict"] == "pass", audit


@pytest.mark.parametrize(("eps", "verdict"), [(1e-3, "pass"), (WIDTH, "inconclusive")])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x, g, eps: functional.layer_norm(x, [WIDTH], g, eps=eps),
        lambda x, g, eps: functional.rms_norm(x, [WIDTH], g, eps),
        lambda x, g, eps: g * x / (eps + x.std(-1, keepdim=True)),
        lambda x, g, eps: g * x * (x.square().mean(-1, keepdim=True) + eps).rsqrt(),
        lambda x, g, eps: functional.normalize(x, dim=-1, eps=eps) * WIDTH**0.5 * g,
    ],
)
def test_a_large_epsilon_is_no_pass(formula, eps, verdict):
    audit = dn.audit(nameless(4, norm=written_norm(partial(formula, eps=eps))), tokens())
    assert audit["verdict"] == verdict and ("epsilon" in str(audit)) == (verdict != "pass")


def attention_with(mix):
    def rule(b, x):
        v, q, k = b.f.p(x).unflatten(-1, (2, 3, -1)).permute(3, 0, 2, 1, 4)
        return b.n(b.k * x + b.f.r(mix(q @ k.mT / 32**0.5, v).transpose(1, 2).flatten(2)))

    return rule


@pytest.mark.parametrize(
    ("rule", "is_cut"),
    [
        (lambda b, x: b.n(torch.no_grad()(torch.mul)(x, b.k) + b.f(x)), True),
        (lambda b, x: b.n(torch.addcmul(b.f(x), x.data, torch.tensor(b.k))), True),
        (attention_with(lambda scores, v: scores.softmax(-1) @ v.detach()), True),
        (attention_with(lambda scores, v: scores.softmax(-1).detach() @ v), True),
        (attention_with(lambda scores, v: torch.no_grad()(torch.softmax)(scores, -1) @ v), True),
        (attention_with(lambda s, v: (s - s.amax(-1, True).detach()).softmax(-1) @ v), False),
    ],
)
def test_a_gradient_that_is_cut_on_one_path(rule, is_cut):
    model = nameless(4)
    model[2].rule = rule
    audit = dn.audit(model, tokens())
    assert audit["verdict"] == ("inconclusive" if is_cut else "pass")
    assert ("gradient is cut off" in " ".join(str(audit).split())) == is_cut


def test_spectral_norm_has_no_known_role():
    model = nameless(4)
    nn.utils.parametrizations.spectral_norm(model[1].f[2])
    assert dn.audit(model, tokens())["verdict"] == "inconclusive"


def test_mistakes_in_the_weights():
    model = nameless(4)
    with torch.no_grad():
        model[2].f.draw(BETA, value_gain=1)
        model[3].n.weight *= BETA
        model[5].f[2].bias += 1
    audit = dn.audit(model, tokens())
    found = {finding["cause"]: finding["tensors"] for finding in audit["findings"]}
    wanted = {"not_scaled": "2.f.p.weight", "norm_gain": "3.n.weight", "large_bias": "5.f.2.bias"}
    assert found == {cause: [name] for cause, name in wanted.items()}
    model[0].f.r.weight.data[0, 0] = torch.nan
    assert "not_finite" in causes(dn.audit(model, tokens(), weights=False))


def test_a_multiplier_inside_the_branch():
    class Loud(Stuff):
        def forward(self, x):
            return self[2](ALPHA * self[1](self[0](x)))

    model = nameless(4)
    model[1].f.__class__ = Loud
    assert causes(dn.audit(model, tokens())) == ["alpha_missing"]


@pytest.mark.parametrize(
    "rule",
    [
        lambda b, x: b.n(b.k * x + torch.no_grad()(b.f)(x)),
        lambda b, x: b.n(b.k * x + b.f(x) * (torch.rand_like(x) > 0.3 * b.training)),
        lambda b, x: b.n(b.k * x + b.f[2](b.f[1](3 * b.f[0](x)))),
        lambda b, x: b.n(b.k * x + b.f[2](b.f[0](x).relu() * (0.5 * b.f[0](x)))),
        lambda b, x: b.n(b.k * x + b.f(x) * (2.5 * x[..., :2].softmax(-1))[..., :1]),
    ],
    ids=["no_grad", "dropout without 1/keep", "before the activation", "on a gate", "on a router"],
)
def test_a_hidden_change_to_the_branch_is_no_pass(rule):
    model = nameless(4)
    model[3].rule = rule
    audit = dn.audit(model, tokens())
    assert audit["verdict"] != "pass" and "'3" in str(audit).replace(" 3.f", "'3")


@pytest.mark.parametrize(
    ("weigh", "verdict"),
    [
        (lambda scores: scores.softmax(-1), "pass"),
        (lambda scores: (e := scores.exp()) / e.sum(-1, keepdim=True), "pass"),
        (lambda scores: 5 * scores.softmax(-1), "inconclusive"),
        (torch.exp, "inconclusive"),
    ],
)
def test_heads_as_modules_of_their_own(weigh, verdict):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList(nn.Linear(WIDTH, WIDTH // 4, bias=False) for _ in range(12))
            self.r = nn.Linear(WIDTH, WIDTH, bias=False)
            for index, part in enumerate([*self.parts, self.r]):
                nn.init.normal_(part.weight, 0, (BETA if index >= 8 else 1) / WIDTH**0.5)

        def forward(self, x):
            ys = [part(x) for part in self.parts]
            heads = [weigh(ys[h] @ ys[h + 4].mT / 4) @ ys[h + 8] for h in range(4)]
            return self.r(torch.cat(heads, -1))

    model = nameless(4)
    for block in model[::2]:
        block.f = Heads()
    audit = dn.audit(model, tokens())
    assert audit["verdict"] == verdict, audit


def groups_for(model, **settings):
    return dn.param_groups(model, tokens(), lr=1e-3, base_layers=1, **settings)


def test_the_groups_follow_the_recipe():
    """docs/theory.md: r^(-1/2), r^(-3/4) and 1/r under Adam, and 1/r for SGD's norms alone."""
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nameless(16))
    groups = groups_for(model, weight_decay=0.1)
    of = {p: (g["lr"] / 1e-3, g["weight_decay"]) for g in groups for p in g["params"]}
    assert len(of) == len(list(model.parameters()))
    block = model[1][0]
    assert of[model[0].weight] == (1, 0.1)
    assert of[block.f.p.weight] == of[block.f.r.weight] == pytest.approx((1 / 4, 0.4))
    assert of[block.f.r.bias] == pytest.approx((1 / 8, 0))
    assert of[block.n.weight] == pytest.approx((1 / 16, 0))
    of = {p: g["lr"] / 1e-3 for g in groups_for(model, optimizer="sgd") for p in g["params"]}
    assert (of[block.f.r.weight], of[block.n.weight]) == pytest.approx((1, 1 / 16))


def test_mistakes_in_the_optimizer():
    model = nameless(4)

    def audit(optimizer, **settings):
        return dn.audit(model, tokens(), optimizer=optimizer, base_layers=1, **settings)

    right = torch.optim.AdamW(groups_for(model))
    torch.optim.lr_scheduler.LambdaLR(right, lambda step: step / 100)
    assert audit(right)["verdict"] == "pass"
    assert set(causes(audit(right, lr=1e-2))) == {"wrong_rate"}
    assert set(causes(audit(torch.optim.AdamW(model.parameters())))) == {"wrong_rate"}
    assert set(causes(audit(torch.optim.SGD(groups_for(model))))) == {"wrong_rate"}
    assert causes(audit(torch.optim.AdamW(groups_for(copy.deepcopy(model))))) == ["no_group"]
    assert causes(audit([right, right])) == ["two_groups"]
    flattened = torch.optim.AdamW(groups_for(model))
    torch.optim.lr_scheduler.StepLR(flattened, 10)
    for group in flattened.param_groups:
        group["lr"] = 1e-3
    assert set(causes(audit(flattened))) == {"wrong_rate"}
    model[1].f[0].requires_grad_(False)
    assert audit(right)["verdict"] == "inconclusive"
    model.requires_grad_()
    assert audit(torch.optim.RMSprop(groups_for(model)))["verdict"] == "pass"
    other = torch.optim.LBFGS(groups_for(model)[:1])
    other.param_groups = right.param_groups
    assert audit(other)["verdict"] == "inconclusive"
    assert audit(other, steps_like="adam", rehearse=False)["verdict"] == "pass"


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this torch has no Muon")
def test_muon_beside_adamw():
    model = nameless(4)
    groups = groups_for(model, optimizer="muon", adamw={"lr": 1e-4})
    pair = [
        torch.optim.Muon([group for group in groups if group["use_muon"]]),
        torch.optim.AdamW([group for group in groups if not group["use_muon"]]),
    ]
    assert dn.audit(model, tokens(), optimizer=pair, base_layers=1, lr=1e-3)["verdict"] == "pass"


class DividedInBlocks(nn.TransformerEncoderLayer):
    def _sa_block(self, *args, **kwargs):
        return super()._sa_block(*args, **kwargs) / ALPHA

    def _ff_block(self, x):
        return super()._ff_block(x) / ALPHA


def test_pytorchs_fast_path_skips_alpha():
    layer = DividedInBlocks(WIDTH, 2, 128, batch_first=True)
    model = nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    assert "copies" in causes(dn.audit(model, tokens()))
    (finding,) = dn.audit(model, tokens(), weights=False)["findings"]
    assert "fast path" in finding["message"]
    trained = model.eval()(tokens())
    with torch.no_grad():
        assert not torch.allclose(model(tokens()), trained, atol=1e-2)


class Restless(nn.Module):
    """Changes all that it can, and may then raise."""

    def __init__(self, raises):
        super().__init__()
        self.stack, self.statistics, self.raises = nameless(2), nn.BatchNorm1d(5), raises
        self.generator = torch.Generator()
        self.register_buffer("expanded", torch.ones(1).expand(3))

    def train(self, mode=True):
        self.stack[0].f.r.weight.data += 1e-3
        return super().train(mode)

    def forward(self, x):
        self.calls = getattr(self, "calls", 0) + 1
        self.statistics.weight.data.mul_(1.0001)
        self.statistics.bias.data = self.statistics.bias.data + 1e-4
        x += random.random() + torch.randn(1) + torch.randn(1, generator=self.generator)
        self.last = x * self.statistics.weight[0]
        x = self.stack(self.statistics(x))
        return x if not self.raises else 1 / 0


@pytest.mark.cpu
@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("name", ["inspect", "audit", "param_groups", "measure", "verify"])
def test_nothing_is_changed(name, raises):
    model, example = Restless(False), tokens()
    optimizer = torch.optim.AdamW(model.parameters())
    model(example.clone()).sum().backward()
    optimizer.step()
    model.stack[1].eval()
    model.raises = raises

    def state():
        tensors = [model.state_dict(), [p.grad for p in model.parameters()], example]
        tensors += [
            optimizer.state_dict()["state"],
            torch.get_rng_state(),
            model.generator.get_state(),
        ]
        hooks = [
            (m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
        ]
        return copy.deepcopy(tensors), (hooks, model.calls, random.getstate())

    def make(layers):
        return (
            (model, optimizer)
            if layers == 2
            else (m := nameless(16), torch.optim.Adam(m.parameters()))
        )

    call = {
        "inspect": lambda: dn.inspect(model, example),
        "audit": lambda: dn.audit(model, example, optimizer=optimizer),
        "param_groups": lambda: dn.param_groups(model, example, lr=1),
        "measure": lambda: dn.measure(model, optimizer, example),
        "verify": lambda: dn.verify(make, example, depths=[2, 16], trials=2),
    }[name]
    tensors, rest = state()
    if raises:
        pytest.raises(ZeroDivisionError, call)
    else:
        call()
    torch.testing.assert_close(state()[0], tensors, atol=0, rtol=0)
    assert state()[1] == rest


def test_a_cache_in_the_example_stays_empty():
    model, example = tiny("llama")
    cache = transformers.DynamicCache()
    dn.inspect(model, example | {"past_key_values": cache, "use_cache": True})
    assert cache.get_seq_length() == 0


def test_weights_that_eval_swaps_in_are_left_as_they_were():
    model, example = tiny("llama", 1)
    table, average = model.embed_tokens, torch.ones_like(model.embed_tokens.weight)
    table.max_norm = 1
    table.train = lambda mode: setattr(table.weight, "data", average)
    dn.inspect(model, example)
    assert (average == 1).all()
