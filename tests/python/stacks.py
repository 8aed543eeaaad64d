"""A stack whose names say nothing, and in which mistakes can be planted."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, FFN = 64, 2, 128


def deepnorm_constants(sublayers):
    """The paper's table for a single stack, with 2N written as K."""
    return sublayers**0.25, (4 * sublayers) ** -0.25


class Thing(nn.Module):
    """Attention with one matrix, whose rows are value, query and key for each head in turn."""

    def __init__(self, causal=False):
        super().__init__()
        self.p = nn.Linear(WIDTH, 3 * WIDTH)
        self.r = nn.Linear(WIDTH, WIDTH)
        self.causal = causal

    def forward(self, x):
        v, q, k = self.p(x).unflatten(-1, (HEADS, 3, -1)).permute(3, 0, 2, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        return self.r(mixed.transpose(1, 2).flatten(2))

    def draw(self, beta, value_gain=None):
        rows = self.p.weight.view(HEADS, 3, -1, WIDTH)
        rows.normal_(0, WIDTH**-0.5)
        rows[:, 0] *= beta if value_gain is None else value_gain
        nn.init.xavier_normal_(self.r.weight, beta)


class Stuff(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(WIDTH, FFN), nn.ReLU(), nn.Linear(FFN, WIDTH))

    def draw(self, beta):
        for matrix in self[0], self[2]:
            nn.init.xavier_normal_(matrix.weight, beta)


def post_norm(block, x):
    return block.n(block.k * x + block.f(x))


def pre_norm(block, x):
    return x + block.f(block.n(x))


class Block(nn.Module):
    def __init__(self, branch, alpha, rule, norm):
        super().__init__()
        self.f, self.n, self.k, self.rule = branch, norm(WIDTH), alpha, rule

    def forward(self, x):
        return self.rule(self, x)


def nameless(layers, rule=post_norm, norm=nn.LayerNorm, alpha=None, causal=False):
    """DeepNorm as the paper gives it, unless the arguments say otherwise."""
    right, beta = deepnorm_constants(2 * layers)
    branches = [branch for _ in range(layers) for branch in (Thing(causal), Stuff())]
    model = nn.Sequential(*(Block(branch, alpha or right, rule, norm) for branch in branches))
    with torch.no_grad():
        for branch in branches:
            branch.draw(beta)
            for name, bias in branch.named_parameters():
                bias *= not name.endswith("bias")
    return model


def tokens(batch=2, length=5):
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(batch, length, WIDTH, generator=generator, device="cpu")
    return values.to(torch.get_default_device())


def causes(result):
    return [finding["cause"] for finding in result["findings"]]
