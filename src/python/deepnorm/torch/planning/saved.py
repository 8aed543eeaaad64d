"""Reads a saved plan, and holds a model's parameters to it."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from functools import lru_cache
from pathlib import Path
from typing import Any

from torch import nn

from ..._call import Result, as_json, flags_of
from ..._core import InputError, Report, SavedPlan, load_plan, load_plan_file
from .._running import FSDP1_ORDER, is_flat_parameter, named_parameters

#: What `plan` returned, or its JSON: as text, parsed, in a file, or beside a checkpoint.
Plan = Mapping[str, Any] | str | os.PathLike[str]
#: A plan's name in a checkpoint's folder.
FILE = "deepnorm_plan.json"


def is_plan(value: object) -> bool:
    is_parsed = isinstance(value, Mapping) and isinstance(value.get("tensors"), list)
    return is_parsed or isinstance(value, str | os.PathLike)


class Loaded(Result):
    """A plan, and the same as C++ has read it."""

    def __init__(self, parsed: SavedPlan, report: Report) -> None:
        super().__init__(report)
        self.parsed = parsed


#: A launch gives one plan to several calls.
_load_text = lru_cache(maxsize=1)(load_plan)


def loaded(plan: Any) -> Loaded:
    """Checked, since a saved one may have been edited."""
    if not isinstance(plan, Mapping | str | os.PathLike):
        raise InputError(
            f"the plan is a {type(plan).__name__}. Give what plan() returned, or its saved JSON."
        )
    if isinstance(plan, Mapping):
        return Loaded(*_load_text(as_json(dict(plan))))
    if isinstance(plan, str) and plan.lstrip().startswith("{"):
        return Loaded(*_load_text(plan))
    with ExitStack() as files:
        path = Path(plan, FILE) if os.path.isdir(plan) else plan
        return Loaded(*load_plan_file(flags_of({"plan": path}, files)["plan"]))


def parameters_of(
    model: nn.Module, plan: Result, views_serve: bool = True
) -> dict[str, nn.Parameter]:
    """In the plan's order. Raises unless they are the plan's, by name and shape."""
    own = named_parameters(model)
    require_unflattened(list(own.values()), views_serve)
    advice = "Make the plan from this model, after the last change to it."
    for tensor in plan["tensors"]:
        name = tensor["name"]
        if name not in own:
            raise InputError(f"the model has no {name!r}, which the plan has. {advice}")
        if list(own[name].shape) != tensor["shape"] and not hasattr(own[name], "_fsdp_flattened"):
            raise InputError(
                f"{name!r} has the shape {list(own[name].shape)}, and {tensor['shape']} in the "
                f"plan. {advice}"
            )
    planned = {tensor["name"]: own.pop(tensor["name"]) for tensor in plan["tensors"]}
    untied = own.keys() & {alias for tensor in plan["tensors"] for alias in tensor["aliases"]}
    if untied:
        raise InputError(
            f"{min(untied)!r} is tied to another parameter in the plan, and not in the model. "
            "to_empty undoes ties, so tie it again."
        )
    if own:
        raise InputError(f"the plan has no {next(iter(own))!r}, which the model has. {advice}")
    return planned


def require_unflattened(parameters: list[nn.Parameter], views_serve: bool = False) -> None:
    """With use_orig_params, FSDP leaves views of its flat tensor, which an optimizer can step."""
    has_views = any(hasattr(p, "_fsdp_flattened") for p in parameters)
    if any(map(is_flat_parameter, parameters)) or (has_views and not views_serve):
        raise InputError(f"FSDP has flattened the parameters. {FSDP1_ORDER}")


def refuse_beside_plan(settings: dict[str, Any]) -> None:
    for name in (name for name, value in settings.items() if value is not None):
        raise InputError(f"{name} is given beside a plan, which settles it. Give it to plan().")
