"""A plan's multipliers as an optimizer's groups, and what they are for the optimizer at hand."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from numbers import Number
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..._call import logger
from ..._core import InputError, decay_multiplier
from .kinds import decay_form, kinds_of, muon_scaling_of

Group = dict[str, Any]
Plan = Mapping[str, Any]
#: The settings that a plan scales.
SCALED = ("lr", "eps", "weight_decay")
MULTIPLIERS = (*(f"{key}_multiplier" for key in SCALED), "l2_multiplier")
#: The key under which a group of `optimizer()` keeps the multipliers that `step` applies.
IN_STEP = "step_multipliers"
#: The key of what a group of `param_groups()` still has to take from its optimizer.
PENDING = "unscaled"
#: That includes the way in which the optimizer decays.
FORM = "decay_form"


def tuned_options(plan: Plan, use_muon: bool) -> dict[str, Any]:
    """What most of the base's tensors had, in Muon or in the other optimizer. Groups show these."""
    votes: dict[str, Counter[Any]] = defaultdict(Counter)
    for group in plan["groups"]:
        for key, value in (group["tuned"] or {}).items() if group["use_muon"] == use_muon else ():
            if value is not None:
                votes[key][tuple(value) if key == "betas" else value] += len(
                    group["parameters"]
                ) * bool(value)
    return {key: own.most_common(1)[0][0] for key, own in votes.items()}


def about(group: Group, plan: Plan) -> Group:
    """One of the plan's groups. Its multipliers are on `tuned_options`, if the plan has those."""
    own = group | {"planned_for": plan["optimizer"], "muon_scaling": plan["muon_scaling"]}
    own["is_wider"] = (group["factors"] or {}).get("width", 1) != 1
    shown = tuned_options(plan, group["use_muon"]) if group["tuned"] else {}
    for multiplier, key in zip(MULTIPLIERS, (*SCALED, "weight_decay"), strict=True):
        if shown.get(key) and group["tuned"][key] is not None:
            own[multiplier] *= group["tuned"][key] / shown[key]
    return own


def unscaled_settings(group: Group, given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the group inherits from the base as they are, unless the user gave others."""
    own = {key: group[key] for key in ("betas", "momentum") if group.get(key) and key not in given}
    return {key: tuple(value) if key == "betas" else value for key, value in own.items()}


def groups_of(
    parameters: Mapping[str, nn.Parameter], plan: Plan, with_frozen: bool = False
) -> list[Group]:
    """The plan's groups that have any of these parameters."""
    groups = []
    for group in plan["groups"]:
        own = [parameters[name] for name in group["parameters"] if name in parameters]
        if own := [each for each in own if with_frozen or each.requires_grad]:
            groups.append(about(group, plan) | {"params": own})
    return groups


def is_number(value: Any) -> bool:
    """Python's, NumPy's or PyTorch's."""
    return isinstance(value, Number) or hasattr(value, "item")


def multiplied(group: Group) -> Group:
    """A group of `optimizer()`, as its step has it."""
    own = dict(group)
    for key, factor in group.get(IN_STEP, {}).items():
        if factor != 1 and is_number(own.get(key)):
            own[key] = own[key] * factor
        elif factor != 1 and key == "lr":
            raise InputError(f"a group's lr is {own.get(key)!r}, which takes no multiplier.")
    return own


def is_following(optimizer: Optimizer) -> bool:
    """A stock optimizer can be handed IN_STEP, in a saved state, and does nothing with it."""
    return hasattr(optimizer, "stock_class")


def step_multipliers(optimizer: Optimizer, group: Group) -> Mapping[str, float]:
    return group.get(IN_STEP, {}) if is_following(optimizer) else {}


def in_effect(optimizer: Optimizer, group: Group, key: str) -> Any:
    """A setting as the group's next step will have it. None unless it is one number."""
    own = dict(group)
    settle(own, optimizer.defaults)
    value = (multiplied(own) if is_following(optimizer) else own).get(key)
    return value if is_number(value) else None


class ScaledGroup(Group):
    """An optimizer hands a group its own ε and decay through `setdefault`, which scales them."""

    def setdefault(self, key: str, default: Any = None, /) -> Any:
        super().setdefault(key, default)
        settle(self, {key: default})
        return self[key]


def settle(group: Group, defaults: Mapping[str, Any]) -> None:
    """Scales what the group took from the optimizer. A copy of one does so at its first step."""
    if pending := [key for key in group.get(PENDING, ()) if key in defaults]:
        group[PENDING] = tuple(key for key in group[PENDING] if key not in pending)
    for key in pending:
        if is_number(group[key]) and group[key] == defaults[key]:
            group[key] = group[key] * group[f"{key}_multiplier"]


def scaled_group(group: Group, settings: Mapping[str, Any]) -> Group:
    """For any optimizer. A setting that is left out is left to it."""
    keys = ("name", *MULTIPLIERS, "params", "planned_for")
    own = ScaledGroup({key: group[key] for key in keys})
    own |= {"use_muon": group["use_muon"]} if group["planned_for"] == "muon" else {}
    own |= {} if group["weight_decay_multiplier"] else {"weight_decay": 0.0}
    own |= {k: v * group[f"{k}_multiplier"] if k in SCALED else v for k, v in settings.items()}
    own[PENDING] = (*(key for key in SCALED if key not in own), FORM)
    return own


def require_kinds(
    optimizer: Optimizer, groups: list[Group], planned: list[Group], may_be_unknown: bool = False
) -> None:
    """The multipliers depend on how the optimizer steps."""
    title = type(optimizer).__name__
    kinds = kinds_of(optimizer, alone=False, groups=groups)
    is_scaling_known = False
    for own, group, found in zip(groups, planned, kinds, strict=True):
        kind = group["planned_for"]
        if found is None and not may_be_unknown:
            raise InputError(
                f"{title} does not step as SGD, Adam, LAMB or Muon does, or would not step "
                f"on its own. If the plan's rules hold for it, give steps_like={kind!r}. If it "
                "wraps another optimizer, build it on deepnorm.torch.param_groups."
            )
        wanted = "adam" if kind == "muon" and not group["use_muon"] else kind
        # In depth alone, Muon takes Adam's multipliers.
        is_alike = (
            may_be_unknown
            and {found, wanted} == {"adam", "muon"}
            and not (group["is_wider"] or group["muon_scaling"])
        )
        if found not in (None, wanted) and not is_alike:
            raise InputError(
                f"{title} steps as {found} does, and the plan has {wanted} for the group "
                f"{group['name']!r}. Make it with optimizer={found!r}, or give that group to an "
                "optimizer of its kind."
            )
        if found == "muon" and group["muon_scaling"] and not is_scaling_known:
            is_scaling_known = True
            if (scaling := muon_scaling_of(optimizer, own)) != group["muon_scaling"]:
                raise InputError(
                    f"the plan is for Muon's {group['muon_scaling']} scaling, and this one's is "
                    f"{scaling}. Give plan muon_scaling={scaling!r}."
                )


def fitted(
    optimizer: Optimizer, groups: list[Group], planned: list[Group]
) -> list[dict[str, float]]:
    """For some of an optimizer's groups, the multipliers that give it the plan's steps."""
    if not groups:
        return []
    form = decay_form(optimizer, groups, [group["lr_multiplier"] for group in planned])
    pairs = zip(groups, planned, strict=True)
    if any("eps" in a and not is_number(a["eps"]) and b["eps_multiplier"] != 1 for a, b in pairs):
        title = type(optimizer).__name__
        logger.warning("note: %s's eps is not one number, so it gets no multiplier.", title)
    return [
        {
            "lr": group["lr_multiplier"],
            "eps": group["eps_multiplier"],
            "weight_decay": decay_multiplier(
                form, group["planned_for"], *(group[key] for key in MULTIPLIERS)
            ),
        }
        for group in planned
    ]


def fit_decays(optimizer: Optimizer, groups: list[Group]) -> None:
    """Those of `param_groups()` were made for AdamW's way to decay, before the optimizer was."""
    pending = [group for group in groups if FORM in group.get(PENDING, ())]
    for group, factors in zip(pending, fitted(optimizer, pending, pending), strict=True):
        group[PENDING] = tuple(key for key in group[PENDING] if key != FORM)
        if group["weight_decay_multiplier"] and "weight_decay" in group:
            change = factors["weight_decay"] / group["weight_decay_multiplier"]
            group["weight_decay"] = group["weight_decay"] * change
            group["weight_decay_multiplier"] = factors["weight_decay"]
