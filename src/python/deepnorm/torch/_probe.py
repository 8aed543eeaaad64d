"""How far one step of the user's optimizer moves their model's output."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .._core import InputError
from ._reading import Reading
from ._running import Example, arguments, model_kept, random_state_kept, tensors_in

Loss = Callable[[Any], Tensor]
#: One, or several that share the parameters between them, as Muon and AdamW do.
Optimizers = Optimizer | Sequence[Optimizer]
#: The step is scaled until it moves the output by about this share: far above float32's rounding,
#: and far below where a deep stack stops being linear.
MOVE = 1e-3
LARGER_STEP = 4
#: The simulator's head.
CLASSES = 64


@dataclass
class Trial:
    #: The relative change of the output, for the optimizer's own learning rates.
    move: float
    #: The same, from a larger finite difference.
    larger_move: float
    #: For each stack.
    similarities: list[float]


class _SameChoices(TorchDispatchMode):
    """Repeats the first pass's choices of experts, since a switch is a jump and has no rate."""

    def __init__(self, choices: list[Tensor], is_first: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._choices = choices
        self._earlier: Iterator[Tensor] | None = None if is_first else iter(choices)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name = op.__name__.split(".")[0]
        if name not in ("topk", "argmax") and op is not torch.ops.aten.max.dim:
            return result
        chosen = result if name == "argmax" else result[1]
        if self._earlier is None:
            self._choices.append(chosen.clone())
            return result
        earlier = next(self._earlier, chosen)
        if earlier.shape != chosen.shape:
            return result
        if name == "argmax":
            return earlier.clone()
        axis = (args[2] if len(args) > 2 else -1) if name == "topk" else args[1]
        picks = earlier if earlier.dim() == args[0].dim() else earlier.unsqueeze(axis)
        return args[0].gather(axis, picks).view(earlier.shape), earlier.clone()


def listed(optimizers: Optimizers) -> list[Optimizer]:
    given: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    if not given or not all(hasattr(each, "param_groups") for each in given):
        raise InputError("the optimizer must be a torch.optim.Optimizer, or a list of them.")
    return given


def learning_rate(group: dict[str, Any]) -> float:
    """A scheduler may have set it to 0 for the first step."""
    rate = group.get("initial_lr", group.get("lr"))
    if rate is None:
        raise InputError("a group of the optimizer has no lr. Give it one.")
    return float(rate)


def _widened(value: Any) -> Any:
    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor

    return tree_map_only(Tensor, widen, value)


def _similarity(output: Tensor, tokens_first: bool) -> float:
    """The mean cosine between two tokens of a sequence, or with one token, of the batch."""
    tokens = output.transpose(0, 1) if tokens_first and output.dim() == 3 else output
    tokens = tokens.flatten(1, -2) if tokens.dim() > 2 else tokens.reshape(1, -1, output.shape[-1])
    units = nn.functional.normalize(
        tokens.transpose(0, 1) if tokens.shape[1] == 1 else tokens, dim=-1
    )
    present = units.square().sum((1, 2))
    pairs = (present * (present - 1)).sum()
    return float((units.sum(1).square().sum() - present.sum()) / pairs) if pairs > 0.5 else math.nan


def _random_label_loss(output: Tensor) -> Tensor:
    width = output.shape[-1]
    logits = output.reshape(-1, width) @ torch.randn(width, CLASSES).to(output) / math.sqrt(width)
    labels = torch.randint(CLASSES, (len(logits),)).to(output.device)
    return nn.functional.cross_entropy(logits, labels)


class _Twin:
    """A float32 copy of the model, on which steps are taken."""

    def __init__(self, model: nn.Module, example: Example, reading: Reading, seed: int) -> None:
        self.model = copy.deepcopy(model)
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.grad = None
            tensor.data = _widened(tensor.data)
        self.twin_of = dict(zip(model.parameters(), self.model.parameters(), strict=True))
        self.origins = {p: p.detach().clone() for p in self.model.parameters() if p.requires_grad}
        self._example, self._seed = example, seed
        self._choices: list[Tensor] = []
        self._is_first = True
        self._ends = stack_ends(reading)

    def run(self) -> tuple[Any, list[Tensor]]:
        """The model's result, and each stack's output. Every pass has the same dropout."""
        ends: dict[int, Tensor] = {}

        def keep(index: int, _module: nn.Module, _args: object, output: object) -> None:
            ends[index] = next(tensors_in(output)).clone()

        args, kwargs = _widened(arguments(self._example))
        with model_kept(self.model), random_state_kept(self._seed), ExitStack() as stack:
            for index, name in enumerate(self._ends):
                module = self.model.get_submodule(name)
                stack.enter_context(module.register_forward_hook(partial(keep, index)))
            with torch.enable_grad(), _SameChoices(self._choices, self._is_first):
                result = self.model(*args, **kwargs)
        self._is_first = False
        if self._ends and len(ends) == len(self._ends):
            return result, [ends[index] for index in sorted(ends)]
        main = [t for t in tensors_in(result) if t.is_floating_point() and t.dim() > 1][:1]
        if not main:
            raise InputError(
                "the model has no stack that was found, and returns no tensor to watch."
            )
        return result, main

    @torch.no_grad()
    def steps(self, optimizers: Sequence[Optimizer], boost: float) -> dict[Tensor, Tensor]:
        """What the optimizers add to each parameter. A boost lifts a tiny step out of rounding."""
        for parameter, origin in self.origins.items():
            parameter.copy_(origin)
        gradients = {p: p.grad.clone() for p in self.origins if p.grad is not None}
        for optimizer in optimizers:
            memo = {id(own): twin for own, twin in self.twin_of.items()}
            # A scheduler's wrapper and the hooks belong to the user's own optimizer.
            fields = {k: v for k, v in vars(optimizer).items() if k != "step" and "_hooks" not in k}
            twin = copy.deepcopy(optimizer, memo)
            vars(twin).update(copy.deepcopy(fields, memo))
            for state in twin.state.values():
                state.update(_widened(state))
            for group in twin.param_groups:
                group["lr"] = learning_rate(group) * boost
                group["params"] = [p for p in group["params"] if p in self.origins]
            twin.step()
        for parameter, gradient in gradients.items():  # Some optimizers write to it.
            parameter.grad = gradient
        return {p: (p - origin) / boost for p, origin in self.origins.items()}

    def move(self, steps: dict[Tensor, Tensor], scale: float, before: Tensor) -> float:
        with torch.no_grad():
            for parameter, origin in self.origins.items():
                # Adam moves every norm gain by one amount, so plain rounding would err one way.
                dither = torch.empty_like(origin).uniform_(-1, 1) * torch.finfo(origin.dtype).eps
                parameter.copy_(origin + (scale * steps[parameter] + dither * origin))
        after = self.run()[1][-1].detach()
        return float((after - before).double().norm() / before.double().norm())


def stack_ends(reading: Reading) -> list[str]:
    """For each stack, a module whose last call returns its output; or none at all."""
    ends = []
    for stack in reading.stacks:
        steps = reading.steps
        copies = (
            node
            for node in reading.trace.nodes[stack.output.id :]
            if node.returned_by
            and node.shape[-1:] == stack.output.shape[-1:]
            and steps.root(node, stack.output) is stack.output
            and all(step.kind == "copy" for _, step in steps.line(node, stack.output))
        )
        last = (m for n in copies for m in n.returned_by if reading.trace.calls[m][-1] is n)
        if (module := next(last, None)) is None:
            return []
        ends.append(module)
    return ends


def trial(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    example: Example,
    reading: Reading,
    loss: Loss | None,
    seed: int,
) -> Trial:
    own = set(model.parameters())
    if not any(p in own for each in optimizers for g in each.param_groups for p in g["params"]):
        raise InputError("the optimizer holds none of the model's parameters.")
    full_precision = torch.autocast(next(model.parameters()).device.type, enabled=False)
    with random_state_kept(seed), torch.inference_mode(False), torch.enable_grad(), full_precision:
        twin = _Twin(model, example, reading, seed)
        result, outputs = twin.run()
        value: Any
        if loss:
            value = loss(result)
        else:
            value = (
                result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
            )
            value = _random_label_loss(outputs[-1]) if value is None else value
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError("the loss must be one number that depends on the model's parameters.")
        with torch.compiler.set_stance("force_eager"):
            torch.autograd.backward(value, inputs=list(twin.origins))
        before = outputs[-1].detach()
        similarities = [
            _similarity(each.detach(), tokens_first(reading, i, each))
            for i, each in enumerate(outputs)
        ]
        del result, outputs, value
        steps, scale = twin.steps(optimizers, 1), 1.0
        moved = twin.move(steps, scale, before)
        for _ in range(8):
            if not math.isfinite(moved) and scale > 1e-6:
                scale *= 1e-3
            elif MOVE / 2 < moved < MOVE * 2 or not math.isfinite(moved) or scale > 1e9:
                break
            else:
                scale *= min(1e3, MOVE / moved) if moved else 1e3
                steps = twin.steps(optimizers, scale) if scale > 1 else steps
            moved = twin.move(steps, scale, before)
        if not any(step.any() for step in steps.values()):
            return Trial(0, 0, similarities)
        larger = twin.move(steps, LARGER_STEP * scale, before) / LARGER_STEP
        return Trial(moved / scale, larger / scale, similarities)


def tokens_first(reading: Reading, index: int, output: Tensor) -> bool:
    """Whether a stack's output is [token][sequence], as torch.nn's layers have it by default."""
    if index >= len(reading.stacks) or output.dim() != 3:
        return False
    branches = (b for s in reading.stacks[index].sublayers for b in s.reader.branches)
    values = next((b.values for b in branches if b.kind == "attn"), None)
    return values is not None and output.shape[1] != values.shape[-2] == output.shape[0]
