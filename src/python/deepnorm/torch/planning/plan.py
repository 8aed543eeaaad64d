"""Makes a plan: gathers what is known of the model and its base, and asks the rule in C++."""

import json
from contextlib import ExitStack
from typing import Any

from torch import nn

from ..._call import Result, as_json, flags_of, logged
from ..._core import InputError, make_plan, token_count
from .._running import Example, by_default_on, unwrapped
from ..optimizers import guard
from ..structure.observation import Document
from .comparing import comparison
from .matching import kind_of
from .saved import require_unflattened
from .tuned import Tuned, tuned_settings
from .values import buffers_of, constant_buffers

RUNS = ("base_batch_tokens", "base_tokens", "batch_tokens", "tokens")


def _count(name: str, value: Any) -> float | None:
    return (
        None
        if value is None
        else token_count(str(value.item() if hasattr(value, "item") else value), name)
    )


def _settle(settings: Document, settled: Document) -> None:
    for key, value in settled.items():
        given = str(settings.get(key, value)).lower()
        if value is not None and given not in (value, value + "w"):
            raise InputError(
                f"{key} is {settings[key]!r}, and base_optimizer's is {value!r}. Leave it out."
            )
        settings[key] = value or settings.get(key)


def _by_kind(buffers: dict[str, Document]) -> dict[str, Document]:
    """What the layers' buffers of one name share. A local mask has more zeros than a global one."""
    kinds: dict[str, Document] = {}
    for name, look in sorted(buffers.items(), key=lambda each: each[1]["moments"][-1]):
        shared = kinds.get(kind_of(name), look)["traits"]
        kinds[kind_of(name)] = look | {"traits": [t for t in look["traits"] if t in shared]}
    return kinds


def made(model: nn.Module, example: Example, given: Document, measured: bool = True) -> Result:
    """Unless the weights are `measured`, the plan has only the optimizer's multipliers."""
    settings = {key: value for key, value in given.items() if value is not None}
    if "reach" in settings or settings.get("scheme") == "measured":
        raise InputError(
            "measured multipliers are gone, since their best rate was far from the base's. Give "
            "the tuned model as base: the scheme own needs no roles."
        )
    model, base, optimizers = (
        unwrapped(model),
        settings.pop("base", None),
        settings.pop("base_optimizer", None),
    )
    base, names = None if base is None else unwrapped(base), settings.pop("last_matrices", ())
    runs = [_count(name, settings.pop(name, None)) for name in RUNS]
    require_unflattened(list(model.parameters()))
    if optimizers is not None and base is None:
        raise InputError("base_optimizer needs the model that it steps. Give that as base.")
    if base is not None and (more := settings.keys() - {"scheme", "optimizer", "muon_scaling"}):
        raise InputError(
            f"the base settles the sizes and the initial values. Leave out {min(more)}."
        )
    tuned = Tuned() if base is None or optimizers is None else tuned_settings(base, optimizers)
    _settle(settings, tuned.keywords)

    document = comparison(
        model, example, base, [names] if isinstance(names, str) else list(names), measured
    )
    inherited = {} if base is None else guard.planned(base)
    for pair in document["pairs"]:
        old = inherited.get(pair["like"])
        if own := tuned.tensors.get(pair["like"]):
            pair["tuned"], old = own[0], own[1] | {"absorbed": old["absorbed"] if old else 1}
        pair["inherited"] = old
    has_run = base is not None and (
        guard.has_stepped(base) or any(p.grad is not None for p in base.parameters())
    )
    source = model if base is None else base
    with by_default_on(next((p.device for p in source.parameters()), "cpu")):
        looks = constant_buffers(source, example) if measured else {}
    looks = looks if base is None else _by_kind(looks)
    like = (lambda name: name) if base is None else kind_of
    document |= {
        "buffers": {name: looks[like(name)] for name in buffers_of(model) if like(name) in looks},
        "base_has_stepped": has_run,
        "has_base_sizes": any(f"base_{size}" in settings for size in ("layers", "width", "config")),
    }
    optimizer, scaling = settings.pop("optimizer", "adam"), settings.pop("muon_scaling", None)
    with ExitStack() as files:
        recipe = flags_of(settings, files)
        plan = logged(
            make_plan(
                as_json(document),
                recipe=recipe,
                optimizer=str(optimizer),
                muon_scaling=scaling and str(scaling),
                runs=runs,
            )
        )
    if tuned.options:
        plan["options"] = json.loads(as_json(tuned.options))
    return plan
