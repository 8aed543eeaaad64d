"""Holds each parameter's settings in the optimizer to the plan's, or else to the scheme's."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from ..._core import Assessment, InputError, check_tolerance, decay_multiplier, some_of
from ..optimizers.groups import (
    MULTIPLIERS,
    Group,
    Plan,
    about,
    fit_decays,
    in_effect,
    settle,
    step_multipliers,
    tuned_options,
)
from ..optimizers.kinds import decay_form, kinds_of, muon_scaling_of
from .findings import Findings
from .rehearsal import Launch
from .twin import learning_rates

Parameters = Mapping[str, nn.Parameter]
#: Schedulers keep rates in the groups, and set them later.
STORED_RATES = ("initial_lr", "max_lr", "swa_lr")
TITLES = {"sgd": "SGD", "adam": "Adam", "lamb": "LAMB", "muon": "Muon"}
REBUILD = "Build the optimizer with deepnorm.torch.optimizer, from the same plan."
OVERRIDE = (
    " Give it no such setting: to launch with another, make the plan from a base that has it."
)


@dataclass
class _Held:
    """One of an optimizer's groups, as its next step at the schedule's peak has it."""

    optimizer: Optimizer
    group: Group
    kind: str | None
    names: list[str]
    #: As it is now, and then as a scheduler keeps it for later.
    rates: list[float]

    def setting(self, key: str) -> float | None:
        value = in_effect(self.optimizer, self.group, key)
        return None if value is None else float(value)


@dataclass
class _Member:
    name: str
    held: _Held
    #: Its group in the plan.
    wanted: Group

    @property
    def is_outside(self) -> bool:
        return str(self.wanted["name"]).startswith("outside")


def _is_close(given: float, wanted: float) -> bool:
    return abs(given - wanted) <= check_tolerance * abs(wanted)


def _held(optimizer: Optimizer, parameters: Parameters, schedulers: Sequence[Any]) -> list[_Held]:
    names = {parameter: name for name, parameter in parameters.items()}
    tensors = [p for group in optimizer.param_groups for p in group["params"]]
    if names.keys().isdisjoint(tensors) and {p.dtype for p in tensors} - {p.dtype for p in names}:
        raise InputError(
            "the optimizer holds none of the model's tensors, but some of another type, as master "
            "weights are. Check a float32 model with its own optimizer."
        )
    groups = [dict(group) for group in optimizer.param_groups]
    for group in groups:  # As the first step would.
        settle(group, optimizer.defaults)
    fit_decays(optimizer, groups)
    stored = [key for key in STORED_RATES if all(key in group for group in groups)]
    held = []
    for group, kind, rate in zip(
        groups, kinds_of(optimizer), learning_rates(optimizer, schedulers), strict=True
    ):
        factor = step_multipliers(optimizer, group).get("lr", 1)
        rates = [factor * float(each) for each in (rate, *(group[key] for key in stored))]
        held.append(
            _Held(optimizer, group, kind, [names[p] for p in group["params"] if p in names], rates)
        )
    return held


def _check_memberships(
    held: list[_Held], parameters: Parameters, roles: Mapping[str, str], found: Findings
) -> None:
    counts = Counter(name for each in held for name in each.names)
    trained = [name for name, p in parameters.items() if p.requires_grad]
    if names := [name for name in trained if not counts[name]]:
        found.fail(
            "no_group",
            "Parameters are in no group of the optimizer, and never move.",
            "Build the optimizer after the last change to the model.",
            names,
        )
    if names := [name for name in trained if counts[name] > 1]:
        found.fail(
            "two_groups",
            "Parameters are listed twice, and take two steps.",
            "Give each to one group.",
            names,
        )
    under_muon = {name for each in held if each.kind == "muon" for name in each.names}
    if names := [n for n in trained if n in under_muon and roles.get(n) in ("embedding", "head")]:
        found.fail(
            "muon_on_table",
            "Muon steps an embedding or a head, and is meant for the layers' matrices.",
            "Give those to AdamW, as deepnorm.torch.optimizer does.",
            names,
        )


def _most_agreed(candidates: Iterable[float], implied: Iterable[float]) -> float:
    counts = Counter(implied)

    def votes(base: float) -> int:
        return sum(count for value, count in counts.items() if _is_close(value, base))

    return max(sorted(set(candidates), reverse=True), key=votes, default=0)


def _hold(
    rows: Iterable[tuple[_Member, float, float]],
    base: float,
    what: str,
    fail: Callable[[str, list[str]], None],
) -> bool:
    """Each row has a value and its multiplier. Returns whether all are the base's times that."""
    wrong = defaultdict(list)
    for member, value, multiplier in rows:
        if not _is_close(value, base * multiplier) or (multiplier and not value and "rate" in what):
            wrong[member.wanted["name"], value, multiplier].append(member.name)
    for (group, value, multiplier), names in wrong.items():
        fail(
            f"{what} {group} is {value:.4g}, where {base:.4g} times {multiplier:.4g} is "
            f"{base * multiplier:.4g}.",
            names,
        )
    return not wrong


@dataclass
class _Judge:
    """Of the parameters that one optimizer steps in one way."""

    members: list[_Member]
    kind: str
    plan: Plan | None
    found: Findings

    def __post_init__(self) -> None:
        self.optimizer = self.members[0].held.optimizer
        self.title = type(self.optimizer).__name__
        self.tuned = (
            tuned_options(self.plan, self.members[0].wanted["use_muon"]) if self.plan else {}
        )

    def _base_rate(self, index: int) -> float:
        """The parameters outside the stacks show it, since they mostly have no multiplier."""
        scaled = [m for m in self.members if m.wanted["lr_multiplier"]]
        inner, outer = (
            [
                m.held.rates[index] / m.wanted["lr_multiplier"]
                for m in scaled
                if m.is_outside == side
            ]
            for side in (False, True)
        )
        multipliers = {m.wanted["lr_multiplier"] for m in scaled}
        if index == 0 and outer and not _is_close(min(outer), max(outer)):
            self.found.note("The parameters outside the stacks have different learning rates.")
        if (
            index == 0
            and not outer
            and len(multipliers) == 1
            and multipliers != {1}
            and not step_multipliers(self.optimizer, scaled[0].held.group)
        ):
            self.found.doubt(
                f"All of {self.title}'s parameters have one multiplier, so nothing shows whether "
                "it is applied. Give lr, the learning rate at the base depth."
            )
        return _most_agreed(outer or inner, inner)

    def check_rates(self, lr: float | None, has_base: bool) -> bool:
        def is_free(member: _Member) -> bool:
            run = (member.wanted["factors"] or {}).get("run", 1)
            return member.is_outside and not self.tuned and member.wanted["lr_multiplier"] == run

        def fail(message: str, names: list[str]) -> None:
            more = "" if has_base else " If it has base_layers, give audit those too."
            own = (
                "you chose another rate than the base's"
                if self.tuned
                else "the embeddings have a learning rate of their own"
            )
            self.found.fail("wrong_rate", message + more, f"{REBUILD} If {own}, give lr.", names)

        for index in range(len(self.members[0].held.rates)):
            base = (index == 0 and (lr or self.tuned.get("lr"))) or self._base_rate(index)
            if index == 0:
                self.found.note(
                    f"{self.title}'s learning rates were checked against the multipliers for "
                    f"{TITLES[self.kind]}, times {base:.4g}."
                )
            rows = [
                (m, m.held.rates[index], m.wanted["lr_multiplier"])
                for m in self.members
                if not (is_free(m) and m.held.rates[index])
            ]
            what = "The learning rate " + ("that a scheduler will set for" if index else "of")
            if (base or index == 0) and not _hold(rows, base, what, fail):
                return False
        return True

    def _decay_multipliers(self) -> list[float]:
        """For the way in which this optimizer decays."""
        firsts = list({id(m.held): m for m in self.members}.values())
        form = decay_form(
            self.optimizer,
            [m.held.group for m in firsts],
            [m.wanted["lr_multiplier"] for m in firsts],
        )
        planned, multipliers, is_older = (
            self.plan["optimizer"] if self.plan else self.kind,
            [],
            False,
        )
        for member in self.members:
            wanted, group = member.wanted, member.held.group
            own = decay_multiplier(form, planned, *(wanted[key] for key in MULTIPLIERS))
            stated = step_multipliers(self.optimizer, group).get(
                "weight_decay", group.get("weight_decay_multiplier", own)
            )
            # A run goes on with the decay that it began with, which kept lr·wd as in its base.
            if (
                self.optimizer.state
                and not _is_close(stated, own)
                and _is_close(stated * wanted["lr_multiplier"], 1)
            ):
                own, is_older = stated, True
            multipliers.append(own)
        if is_older:
            self.found.note(
                "The run keeps the weight decay that it began with, and not the plan's."
            )
        return multipliers

    def check_decay(self) -> None:
        """Vectors may decay, and embeddings may not, unless the base's optimizer says otherwise."""
        pools = defaultdict(list)
        for member, multiplier in zip(self.members, self._decay_multipliers(), strict=True):
            value = member.held.setting("weight_decay") or 0
            if self.tuned or (multiplier and (value or not member.is_outside)):
                # With no plan, a decay must only make up for what its tensor has absorbed.
                pools[self.plan is None and member.wanted["name"].replace(".absorbed", "")].append(
                    (member, value, multiplier)
                )
        for rows in pools.values():
            self._check("weight_decay", rows, "wrong_decay", "The weight decay of")

    def check_epsilon(self) -> None:
        values = [(m, m.held.setting("eps")) for m in self.members if self.kind != "muon"]
        rows = [(m, value, m.wanted["eps_multiplier"]) for m, value in values if value is not None]
        if self.plan:
            self._check("eps", rows, "wrong_epsilon", "The epsilon of")
        elif names := [
            m.name for m, value, own in rows if own < 1 - check_tolerance and value >= 1e-8
        ]:
            self.found.note(
                f"The scheme also makes Adam's epsilon smaller, and {some_of(names)} have 1e-8 or "
                "more."
            )

    def _check(
        self, key: str, rows: list[tuple[_Member, float, float]], cause: str, what: str
    ) -> None:
        implied = [value / multiplier for _, value, multiplier in rows if multiplier]
        base = self.tuned.get(key, _most_agreed(implied, implied))
        fix = REBUILD + (OVERRIDE if self.tuned else "")
        _hold(rows, base, what, lambda message, names: self.found.fail(cause, message, fix, names))

    def check_inherited(self) -> None:
        for key in "betas", "momentum":
            given = [(m, m.wanted.get(key), m.held.group.get(key)) for m in self.members]
            pairs: list[tuple[Any, ...]] = [
                (m, *(x if isinstance(x, Sequence) else [x] for x in both))
                for m, *both in given
                if None not in both
            ]
            wrong = [row for row in pairs if not all(map(math.isclose, row[1], map(float, row[2])))]
            if wrong:
                self.found.fail(
                    f"wrong_{key}",
                    f"The optimizer has {key} {list(wrong[0][2])}, and the base had {wrong[0][1]}.",
                    REBUILD + OVERRIDE,
                    [m.name for m, _, _ in wrong],
                )


def _wanted(plan: Plan | None, assessment: Assessment, kind: str) -> dict[str, Group]:
    if plan is not None:
        return {
            name: own
            for group in plan["groups"]
            for own in [about(group, plan)]
            for name in group["parameters"]
        }
    wanted = assessment.step_multipliers(kind).items()
    return {
        name: dict(zip(MULTIPLIERS, numbers, strict=True), name=label, factors=None)
        for name, (label, numbers) in wanted
    }


def _is_planned_kind(members: list[_Member], kind: str, plan: Plan, found: Findings) -> bool:
    held, planned = members[0].held, plan["optimizer"]
    # In depth alone, Muon takes Adam's multipliers.
    is_exact = plan["muon_scaling"] or any(m.wanted["is_wider"] for m in members)
    wrong = [
        m.name
        for m in members
        for wanted in ["adam" if planned == "muon" and not m.wanted["use_muon"] else planned]
        if kind != wanted and (is_exact or {kind, wanted} != {"adam", "muon"})
    ]
    if wrong:
        found.fail(
            "wrong_rate",
            f"The optimizer steps as {TITLES[kind]} does, and the plan was made for "
            f"{TITLES[planned]}.",
            f"Make the plan with optimizer={kind!r}, or give each group to the optimizer that its "
            "use_muon says.",
            wrong,
        )
    elif held.kind == "muon" and plan["muon_scaling"] not in (
        None,
        scaling := muon_scaling_of(held.optimizer, held.group),
    ):
        wrong = [m.name for m in members]
        found.fail(
            "wrong_rate",
            f"The plan is for Muon's {plan['muon_scaling']} scaling, and this one's is {scaling}.",
            f"Make the plan with muon_scaling={scaling!r}.",
            wrong,
        )
    return not wrong


def check_groups(
    launch: Launch, parameters: Parameters, tensors: Iterable[Mapping[str, Any]], found: Findings
) -> list[list[_Held]]:
    """What needs no scheme. It returns each optimizer's groups, for `check_settings`."""
    held = [_held(optimizer, parameters, launch.schedulers) for optimizer in launch.optimizers]
    if held:
        roles = {tensor["name"]: tensor["role"] for tensor in tensors}
        _check_memberships([group for own in held for group in own], parameters, roles, found)
    return held


def check_settings(
    held: list[list[_Held]],
    parameters: Parameters,
    plan: Plan | None,
    assessment: Assessment,
    lr: float | None,
    steps_like: str | None,
    found: Findings,
) -> None:
    if steps_like is not None and steps_like not in TITLES:
        raise InputError(f"steps_like is {steps_like!r}. Choose from: {', '.join(TITLES)}.")
    trained = {name for name, p in parameters.items() if p.requires_grad}
    has_muon = any(each.kind == "muon" for own in held for each in own)
    for groups in held:
        for kind in dict.fromkeys(steps_like or each.kind for each in groups if each.names):
            if kind is None:
                found.doubt(
                    f"{type(groups[0].optimizer).__name__!r} does not step as SGD, Adam, LAMB or "
                    "Muon does, or would not step on its own, so there is no rule for its learning "
                    "rates. If one of theirs holds, give that as steps_like."
                )
                continue
            wanted, own = (
                _wanted(plan, assessment, kind),
                (g for g in groups if (steps_like or g.kind) == kind),
            )
            members = [
                _Member(n, g, wanted[n])
                for g in own
                for n in g.names
                if n in trained and n in wanted
            ]
            if not members or (plan and not _is_planned_kind(members, kind, plan, found)):
                continue
            judge = _Judge(members, kind, plan, found)
            # Beside Muon, AdamW has a rate of its own.
            if judge.check_rates(
                None if has_muon and kind == "adam" else lr, plan is not None or assessment.has_base
            ):
                judge.check_decay()
                judge.check_epsilon()
                judge.check_inherited()
            if not (plan and plan["relative"]) and (note := assessment.growth_note(kind)):
                found.note(note)
