"""What clipping and float16 do to absorbed multipliers, against the same ones written in forward.

Usage: tests/python/run ../bench/absorbing.py
"""

import copy
import logging
from typing import Any

import deepnorm.torch as dn
import torch
import transformers
from torch import nn
from transfer import batch, build

CASES = [("openai-gpt", "deepnorm", 24), ("llama", "completep", 24)]
CASES += [("openai-gpt", "deepnorm", 384), ("llama", "completep", 384)]
WIDTH, BASE_LAYERS, STEPS, MOST_TRAINED_LAYERS = 32, 2, 100, 24


def written(model: nn.Module, plan: Any) -> tuple[nn.Module, Any]:
    """The same function, with each multiplier on its module's output."""
    model, plan = copy.deepcopy(model), copy.deepcopy(dict(plan))
    factors = {}
    for tensor in plan["tensors"]:
        factor, tensor["absorbed"] = tensor["absorbed"], 1
        model.get_parameter(tensor["name"]).data /= factor
        tensor["lr_multiplier"] /= factor
        tensor["eps_multiplier"] *= factor
        factors[tensor["name"].rpartition(".")[0]] = factor
    for name, factor in factors.items():
        model.get_submodule(name).register_forward_hook(lambda _m, _a, y, c=factor: c * y)
    return model, plan


def trained(model: nn.Module, plan: Any, steps: int, clip: float) -> tuple[float, float]:
    """The first gradient's norm, and the held-out loss."""
    optimizer = dn.optimizer(torch.optim.AdamW, model, plan, lr=2e-3, weight_decay=0)
    generator, norms = torch.Generator().manual_seed(0), []
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch(generator)).loss.backward()
        norms.append(float(nn.utils.clip_grad_norm_(model.parameters(), clip)))
        optimizer.step()
    return norms[0], model(**batch(generator, held_out=True, size=64)).loss.item()


def float16_error(model: nn.Module) -> float:
    """The worst matrix's relative rounding error."""
    matrices = (p.detach() for p in model.parameters() if p.dim() > 1)
    return max(float((p.half().float() - p).norm() / p.norm()) for p in matrices)


def main() -> None:
    print("scheme, layers, form: first gradient's norm, float16's error, loss unclipped and at 1")
    for family, scheme, layers in CASES:
        torch.manual_seed(0)
        model = build(family, layers, WIDTH)
        plan = dn.apply(model, batch(torch.Generator()), scheme=scheme, base_layers=BASE_LAYERS)
        for form, (own, own_plan) in ("absorbed", (model, plan)), ("written", written(model, plan)):
            line = f"{trained(copy.deepcopy(own), own_plan, 1, 1)[0]:.3g}, {float16_error(own):.1e}"
            for clip in (torch.inf, 1) if layers <= MOST_TRAINED_LAYERS else ():
                line += f", {trained(copy.deepcopy(own), own_plan, STEPS, clip)[1]:.3f}"
            print(f"{scheme}, {layers}, {form}: {line}", flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("deepnorm").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    main()
