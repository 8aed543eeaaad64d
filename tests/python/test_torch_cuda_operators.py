"""The operators that a GPU runs, under their own names and schemas, with kernels for the CPU."""

import deepnorm.torch as dn
import pytest
import torch
from stacks import causes
from torch import Tensor, nn
from torch.nn import functional

pytestmark = pytest.mark.cpu
aten = torch.ops.aten


def weights_of(q, k, causal, scale):
    logits = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    later = torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1) & causal
    return logits.masked_fill(later, -torch.inf).softmax(-1)


def attend(q, k, v, causal, scale):
    return weights_of(q, k, causal, scale) @ v


def gradients(g, q, k, v, causal, scale):
    p, dp = weights_of(q, k, causal, scale), g @ v.mT
    logits = p * (dp - (dp * p).sum(-1, keepdim=True)) * (scale or q.shape[-1] ** -0.5)
    return logits @ k, logits.mT @ q, p.mT @ g


def swapped(*tensors):
    return [each.transpose(1, 2) for each in tensors]


@pytest.fixture(scope="module", autouse=True)
def kernels():
    def flash(q, k, v, _p=0, causal=False, _debug=False, *, scale=None):
        sums, (a, b, c, d) = q.new_zeros(q.shape[:3]), torch.zeros(4, dtype=torch.long)
        lengths = q.shape[2], k.shape[2]
        return attend(q, k, v, causal, scale), sums, a, b, *lengths, c, d, torch.empty(0)

    def cudnn(q, k, v, _bias, _sums, *rest, scale=None):
        return flash(q, k, v, *rest, scale=scale)

    def backward(causal_at, *more):
        def kernel(g, q, k, v, *rest, scale=None):
            return *gradients(g, q, k, v, rest[causal_at], scale), *more

        return kernel

    library = torch.library.Library("aten", "IMPL")
    for name, kernel in {
        "flash_attention": flash,
        "flash_attention_backward": backward(-3),
        "cudnn_attention": cudnn,
        "cudnn_attention_backward": backward(-1),
        "efficient_attention": lambda *args, scale=None: cudnn(*args, scale=scale)[:4],
        "efficient_attention_backward": backward(-1, None),
    }.items():
        library.impl(f"_scaled_dot_product_{name}", kernel, "CPU")
    yield
    library._destroy()


@torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
def flash_attn(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool
) -> Tensor:
    """The leading arguments of flash-attn 2's operator, which takes the tokens before the heads."""
    return attend(*swapped(q, k, v), causal, softmax_scale).transpose(1, 2).contiguous()


def flash_attn_backward(context, g):
    q, k, v, _, scale, causal = context.inputs
    return *swapped(*gradients(*swapped(g, q, k, v), causal, scale)), None, None, None


flash_attn.register_autograd(
    flash_attn_backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "inputs", inputs)
)

KERNELS = {
    "cpu": lambda x, p, s: functional.scaled_dot_product_attention(*x, None, p, True, scale=s),
    "flash": lambda x, p, s: aten._scaled_dot_product_flash_attention(*x, p, True, scale=s)[0],
    "efficient": lambda x, p, s: aten._scaled_dot_product_efficient_attention(
        *x, None, True, p, True, scale=s
    )[0],
    "cudnn": lambda x, p, s: aten._scaled_dot_product_cudnn_attention(
        *x, None, True, p, True, scale=s
    )[0],
    "flash-attn": lambda x, p, s: flash_attn(*swapped(*x), p, s or 32**-0.5, True).transpose(1, 2),
}


class Layer(nn.Module):
    def __init__(self, kernel, dropout, scale):
        super().__init__()
        self.kernel, self.dropout, self.scale = kernel, dropout, scale
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)
        self.ffn = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
        self.gains = nn.ParameterList(torch.ones(64) for _ in range(2))

    def add(self, x, y, gain):
        if self.kernel == "cpu" or not hasattr(aten, "_fused_rms_norm"):  # torch 2.6 has none.
            return functional.rms_norm(x + y, [64], gain, 1e-6)
        y = torch.native_dropout(y, 0.0, True)[0] if self.training else y
        return aten._fused_rms_norm(x + y, [64], gain, 1e-6)[0]

    def forward(self, x):
        heads = swapped(*self.qkv(x).unflatten(-1, (3, 2, 32)).unbind(2))
        mixed = KERNELS[self.kernel](heads, self.dropout * self.training, self.scale)
        x = self.add(x, self.out(mixed.transpose(1, 2).flatten(2)), self.gains[0])
        return self.add(x, self.ffn(x), self.gains[1])


def model_with(kernel, dropout=0.0, scale=None):
    torch.manual_seed(0)
    layers = (Layer(kernel, dropout, scale) for _ in range(2))
    return nn.Sequential(nn.Embedding(100, 64), *layers, nn.Linear(64, 100))


IDS = torch.arange(24, device="cpu").view(2, 12) * 37 % 100


@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "cpu"])
def test_a_fused_kernel_is_read_as_the_cpus_is(kernel):
    model, plain = model_with(kernel, scale=1.0), model_with("cpu", scale=1.0)
    plan = dn.apply(model, IDS)
    assert (
        plan["tensors"]
        == dn.plan(plain, IDS)["tensors"]
        != dn.plan(model_with(kernel), IDS)["tensors"]
    )
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=1e-3)
    result = dn.audit(model, IDS, plan=plan, optimizer=optimizer)
    assert (result["verdict"], result["not_checked"]) == ("pass", []), result

    sharp, wanted = (dn.diagnose(model_with(name, scale=30.0), IDS) for name in (kernel, "cpu"))
    assert causes(sharp) == ["attention_logits"]
    logits = [each["layers"][0]["attention_logits"] for each in (sharp, wanted)]
    assert logits[0] == pytest.approx(logits[1])
    assert causes(dn.diagnose(model_with(kernel, dropout=0.9), IDS)) == ["heavy_dropout"]


class Experts(nn.Module):
    """As in cuBLAS, the order of a product's sum depends on its number of rows."""

    def __init__(self, leak):
        super().__init__()
        self.leak, self.norm, self.router = leak, nn.LayerNorm(64), nn.Linear(64, 4)
        self.matrices = nn.Parameter(torch.randn(4, 2, 64, 64) / 8)

    @staticmethod
    def times(x, w):
        return x @ w if len(x) % 2 else x[:, :32] @ w[:32] + x[:, 32:] @ w[32:]

    def forward(self, x):
        h = self.norm(x).flatten(0, 1)
        (weight, chosen), y = self.router(h).softmax(-1).topk(2), torch.zeros_like(h)
        for expert, (up, down) in enumerate(self.matrices):
            rows, slots = (chosen == expert).nonzero(as_tuple=True)
            own = self.times(self.times(h[rows], up).relu(), down)
            y = y.index_add(0, rows, own * weight[rows, slots, None])
        return x + y.view_as(x) + self.leak * x.roll(1, 0)


@pytest.mark.parametrize(("leak", "found"), [(0, []), (0.2, ["mixed_sequences"])])
def test_sixteen_bit_experts_under_float32_logits(leak, found):
    layers = Experts(leak), Experts(0), nn.LayerNorm(64), nn.Linear(64, 100)
    model = nn.Sequential(nn.Embedding(100, 64), *layers).bfloat16()
    model.batch_first = True
    model.register_forward_hook(lambda _m, _x, logits: logits.float())
    result = dn.diagnose(model, IDS)
    assert (causes(result), result["doubts"]) == (found, [])
