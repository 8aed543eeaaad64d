"""Gives a model its plan's initial values, unless that would lose something."""

import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..._call import Result, as_json, logged
from ..._core import InputError, check_apply
from .._running import (
    Example,
    is_distributed,
    is_sharded,
    plain_name,
)
from .._values import alignment, has_denormals, moments, normal, rewritten, views_of, whole
from ..structure.observation import Document
from ..tracing.trace import changed_buffers
from .saved import Loaded, parameters_of


def buffers_of(model: nn.Module) -> dict[str, Tensor]:
    return {
        plain_name(name): buffer
        for name, buffer in model.named_buffers()
        if (buffer.dim() or buffer.is_floating_point()) and buffer.layout == torch.strided
    }


def _traits(values: Tensor) -> list[str]:
    """What a constant such as the rotary frequencies has at any size, and stale memory has not."""
    flat = values.real.flatten().double()
    if flat.numel() < 2 or not flat.isfinite().all():
        return []
    rises = flat.diff()
    is_sorted = values.dim() == 1 and bool((rises > 0).all() or (rises < 0).all())
    found = {
        "sorted": is_sorted,
        "varied": flat.min() < flat.max(),
        "not_negative": flat.min() >= 0 and (is_sorted or flat.numel() >= 32),
        "whole": (flat == flat.round()).all() and flat.min() < flat.max(),
        "reaches_one": not is_sorted and flat.min() < flat.max() and flat.abs().max() == 1,
    }
    return [trait for trait, holds in found.items() if holds]


def _look(
    tensor: Tensor,
    init: Mapping[str, Any] | None = None,
    is_head: bool = False,
    is_coarse: bool = False,
) -> Document:
    """What shows whether a tensor is fresh, trained or uninitialized."""
    values = whole(tensor)
    parts = [views for views, _ in _draws(values, init)] if init and "parts" in init else [[values]]
    return {
        "moments": moments([values]),
        "shows_steps": tensor.requires_grad and not (is_coarse and values.any()),
        "traits": [] if isinstance(tensor, nn.Parameter) else _traits(values),
        "denormals": has_denormals(values),
        "alignments": [
            found for views in parts if (init or is_head) and (found := alignment(views))
        ],
    }


def _was_rounded(parameters: list[nn.Parameter]) -> bool:
    """Whether they were once saved in 16 bits, in which a gain of 1 forgets its first steps."""
    samples = (whole(p).flatten()[:256] for p in parameters if p.dim() > 1)
    values = next((each for each in samples if len(each.unique()) > 8), None)
    halves = torch.bfloat16, torch.float16
    return values is not None and any(
        torch.equal(values, values.to(h).to(values.dtype)) for h in halves
    )


def constant_buffers(model: nn.Module, example: Example) -> dict[str, Document]:
    """Without those that a forward pass changes, such as a counter, which rightly starts at 0."""
    if not (buffers := buffers_of(model)):
        return {}
    saved = {plain_name(key) for key in model.state_dict()}
    try:
        state = changed_buffers(model, example)
    except Exception:  # Train mode may need labels or a larger batch, which a plan does not.
        state = saved
    return {n: _look(each) | {"saved": n in saved} for n, each in buffers.items() if n not in state}


def _draws(values: Tensor, init: Mapping[str, Any]) -> Iterator[tuple[list[Tensor], Any]]:
    for part in init.get("parts", [init]):
        yield views_of(values, init.get("axis"), part.get("rows")), part


def _common_generator(looks: list[Document], plan: Result) -> torch.Generator | None:
    """Replicas must draw alike, whatever each rank's seed. Equal weights give one seed."""
    if not is_distributed():
        return None
    pairs = zip(looks, plan["tensors"], strict=True)
    kept = [look for look, tensor in pairs if len(tensor["shape"]) > 1 and not _is_drawn(tensor)]
    # Sums depend on the number of threads, and the largest value does not.
    largest = [look["moments"][3] for look in kept or looks]
    return torch.Generator().manual_seed(zlib.crc32(json.dumps(largest).encode()))


def _is_drawn(tensor: Mapping[str, Any]) -> bool:
    return tensor["init"] is not None and "rms" not in tensor["init"]


def _is_head(tensor: Mapping[str, Any]) -> bool:
    return bool(tensor["role"] == "head" or (tensor["role"] == "embedding" and tensor["aliases"]))


def initialize(model: nn.Module, plan: Loaded, redraw: bool, has_stepped: bool) -> Result:
    parameters = list(parameters_of(model, plan, views_serve=False).values())
    if any(p.is_meta for p in parameters):
        raise InputError("the model is on the meta device. Call to_empty first.")
    tensors, buffers = plan["tensors"], buffers_of(model)
    is_coarse = _was_rounded(parameters)
    looks = [
        _look(p, tensor["init"], _is_head(tensor), is_coarse or p.element_size() < 4)
        for p, tensor in zip(parameters, tensors, strict=True)
    ]
    document = {
        "tensors": looks,
        "buffers": {name: _look(buffers[name]) for name in plan["buffers"] if name in buffers},
    }
    result = logged(
        check_apply(
            plan.parsed, as_json(document), may_redraw=bool(redraw), has_stepped=has_stepped
        )
    )
    factors, generator = result.pop("factors"), _common_generator(looks, plan)
    with torch.inference_mode(False), torch.no_grad():
        for parameter, tensor in zip(parameters, tensors, strict=True):
            if _is_drawn(tensor):
                _draw(parameter, tensor["init"], generator)
            elif tensor["name"] in factors:
                parameter.mul_(factors[tensor["name"]])
    torch.clear_autocast_cache()  # It holds copies of the old weights.
    result.update(plan)
    return result


def _draw(parameter: Tensor, init: Mapping[str, Any], generator: torch.Generator | None) -> None:
    with rewritten(parameter) as values:
        for views, part in _draws(values, init):
            for view in views:
                if generator is None or is_sharded(parameter):
                    view.normal_(part["mean"], part["std"])
                else:
                    view.copy_(normal(view.shape, generator) * part["std"] + part["mean"])
