"""The models of tests/fixtures/torch-0.2.0. A change here would no longer fit those files."""

import torch
from torch import nn
from torch.nn import functional

WIDTH, VOCABULARY = 8, 11
EXAMPLE = torch.arange(24).view(3, 8) * 7 % VOCABULARY
CASES = {
    "deepnorm": ({"base_layers": 1}, torch.optim.AdamW, {}),
    "completep": (
        {"scheme": "completep", "base_layers": 1, "optimizer": "sgd"},
        torch.optim.SGD,
        {"momentum": 0.9, "weight_decay": 0.01},
    ),
    "lns": ({"scheme": "lns"}, torch.optim.Adam, {"amsgrad": True}),
}


class OffsetNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(width))

    def forward(self, x):
        return functional.rms_norm(x, [WIDTH], eps=1e-6) * (1 + self.weight)


class Layer(nn.Module):
    def __init__(self, scheme):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.norm = (OffsetNorm if scheme == "lns" else nn.LayerNorm)(WIDTH)
        self.is_post_norm = scheme == "deepnorm"

    def forward(self, x):
        if self.is_post_norm:
            return self.norm(x + self.down(self.up(x).tanh()))
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Sequential):
    def __init__(self, scheme):
        last = nn.Identity() if scheme == "deepnorm" else nn.LayerNorm(WIDTH)
        layers = nn.Sequential(Layer(scheme), Layer(scheme))
        super().__init__(
            nn.Embedding(VOCABULARY, WIDTH), layers, last, nn.Linear(WIDTH, VOCABULARY)
        )


def step(model, optimizer):
    optimizer.zero_grad()
    functional.cross_entropy(model(EXAMPLE).flatten(0, 1), EXAMPLE.roll(1).flatten()).backward()
    optimizer.step()
