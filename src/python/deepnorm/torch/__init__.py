"""Checks and converts a PyTorch model by running it, with no tensor names and no list of families.

    import deepnorm.torch as dn

    dn.apply(model, example)
    optimizer = torch.optim.AdamW(dn.param_groups(model, example, lr=1e-3, base_layers=6))
    assert dn.audit(model, example, optimizer=optimizer, base_layers=6)["verdict"] == "pass"

`example` is what the model is called with: a tensor, a tuple of arguments, or a dict of keywords.
Only `apply` and `fold` change the model.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from .._call import Result, call
from .._core import InputError
from . import _multipliers
from ._ladder import ladder
from ._observation import inspection, observation, views_of
from ._probe import Loss, Optimizers, learning_rates, listed
from ._reading import read
from ._running import Example, unwrapped
from ._trace import bypassed_parameters, trace

__all__ = ["apply", "audit", "fold", "inspect", "measure", "param_groups", "verify"]

Depth = int | tuple[int, int] | None
Model = TypeVar("Model", bound=nn.Module)


def inspect(model: nn.Module, example: Example) -> Result:
    """Finds the stacks, each sublayer's norm sites and multipliers, and each matrix's role."""
    model = unwrapped(model)
    return inspection(model, read(trace(model, example)))


def apply(
    model: nn.Module,
    example: Example,
    *,
    scheme: Any = "deepnorm",
    base_layers: Depth = None,
    **settings: Any,
) -> Result:
    """Draws the layers' weights, resets their norms and biases, and sets the multipliers.

    Raises InputError, with the line of `forward` to write, if the model's norms are not where the
    scheme has them. Nothing is then changed. `base_init` names a base other than Xavier.
    """
    model = unwrapped(model)
    reading = read(trace(model, example))
    seen = observation(model, reading, measured=True)
    sites = _multipliers.sites_of(reading)
    sublayers = [sublayer for stack in seen["stacks"] for sublayer in stack["sublayers"]]
    for sublayer, own in zip(sublayers, sites, strict=True):
        sublayer |= {f"can_scale_{part}": bool(found) for part, found in own.items()}
    result = call(
        "torch.apply", settings | {"scheme": scheme, "base_layers": base_layers}, (), seen
    )
    factors = _multipliers.factors(sites, result.pop("corrections"))
    owners, reused = _multipliers.owners_of(model), _multipliers.other_matrices(reading)
    with torch.inference_mode(False), torch.no_grad():
        for site, factor in factors.items():
            _multipliers.multiply(model, site, factor, owners, reused)
        for name, factor in result["embedding_factors"].items():
            model.get_parameter(name).mul_(factor)
        for tensor, draw in zip(seen["tensors"], result.pop("draws"), strict=True):
            parameter = model.get_parameter(tensor["name"])
            for view in views_of(parameter, tensor["axis"], tensor["rows"]) if draw else ():
                view.normal_(draw["mean"], draw["std"])
    torch.clear_autocast_cache()  # It holds copies of the old weights.
    return result


def fold(model: Model) -> Model:
    """Moves `apply`'s multipliers into the weights, so that the stock class loads them.

    The output stays the same, but steps do not: fold after training.
    """
    _multipliers.fold(unwrapped(model))
    torch.clear_autocast_cache()
    return model


def param_groups(
    model: nn.Module,
    example: Example,
    *,
    lr: float,
    weight_decay: float | None = None,
    scheme: Any = "deepnorm",
    base_layers: Depth = None,
    optimizer: str = "adam",
    **settings: Any,
) -> list[dict[str, Any]]:
    """Groups for a torch optimizer. `lr` is a rate that works with this scheme at `base_layers`.

    `weight_decay` goes to matrices and embeddings only. `optimizer` is adam, sgd, lamb or muon.
    """
    model = unwrapped(model)
    settings |= {"lr": lr, "weight_decay": weight_decay, "optimizer": optimizer}
    settings |= {"scheme": scheme, "base_layers": base_layers}
    seen = observation(model, read(trace(model, example)))
    parameters = list(model.named_parameters())
    return [
        group | {"params": [p for name, p in parameters if name in names]}
        for group in call("torch.param_groups", settings, (), seen)["groups"]
        if (names := set(group["params"]))
    ]


def audit(
    model: nn.Module,
    example: Example,
    *,
    optimizer: Optimizers | None = None,
    scheme: Any = "deepnorm",
    base_layers: Depth = None,
    weights: bool = True,
    **settings: Any,
) -> Result:
    """Checks the forward pass in both modes, the fresh weights, and the optimizer's groups.

    `weights=False` leaves the weights out, as for a resumed run. The other settings are `strict`,
    `base_init`, `lr` and `steps_like`.
    """
    model = unwrapped(model)
    seen = observation(model, read(trace(model, example)), measured=weights)
    seen["training"] = observation(
        model, read(trace(model, example, training=True, gradients=True))
    )
    bypassed = bypassed_parameters(model, example)
    for tensor in seen["tensors"]:
        for stack, index in tensor["places"] if tensor["name"] in bypassed else ():
            seen["stacks"][stack]["sublayers"][index]["bypassed"] = True
    names = {parameter: name for name, parameter in model.named_parameters()}
    seen["optimizers"] = [
        {
            "class": type(each).__name__,
            "groups": [
                {
                    "lr": rate,
                    "eps": group["eps"] if isinstance(group.get("eps"), float) else None,
                    "params": [names[p] for p in group["params"] if p in names],
                }
                for group, rate in zip(each.param_groups, learning_rates(each), strict=True)
            ],
        }
        for each in ([] if optimizer is None else listed(optimizer))
    ]
    settings |= {"scheme": scheme, "base_layers": base_layers, "weights": weights}
    return call("torch.audit", settings, (), seen)


def measure(
    model: nn.Module,
    optimizer: Optimizers,
    example: Example,
    *,
    loss: Loss | None = None,
    seed: int = 0,
) -> Result:
    """How far one step moves the last stack's output, for each unit of learning rate.

    `loss` takes the model's output. Without it, the output's own `loss` is used, or else the
    simulator's, on random labels. The step is taken on a float32 copy.
    """
    return ladder("measure", lambda _: (model, optimizer), example, [1], 1, loss, seed)


def verify(
    make: Callable[[int], tuple[nn.Module, Optimizers]],
    example: Example,
    *,
    depths: Sequence[int] = (6, 12, 24, 48),
    trials: int = 4,
    loss: Loss | None = None,
    seed: int = 0,
) -> Result:
    """Measures `make(layers)`, a fresh model and its optimizer, and judges the rates."""
    depths = sorted(set(depths))
    if len(depths) < 2 or depths[0] < 1 or trials < 2:
        raise InputError("verify needs two depths of 1 or more, and two trials or more.")
    return ladder("verify", make, example, depths, trials, loss, seed)
