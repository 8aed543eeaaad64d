"""How far one step of the user's optimizer moves their model's output."""

import copy
import inspect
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
from . import _guard
from ._groups import settle
from ._reading import Reading
from ._running import (
    Example,
    arguments,
    backward_graph,
    model_kept,
    named_parameters,
    random_state_kept,
    results_in,
    tensors_in,
)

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
    #: The share of the sublayers whose branch took a step.
    moved_share: float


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


def _is_wrapper(optimizer: Any) -> bool:
    inner = getattr(optimizer, "optimizer", None)
    return isinstance(inner, Optimizer) and inner.state is getattr(optimizer, "state", None)


def listed(optimizers: Optimizers) -> list[Optimizer]:
    """Without wrappers, such as Accelerate's, that only pass a step on."""
    given: list[Any] = list(optimizers) if isinstance(optimizers, list | tuple) else [optimizers]
    given = [each.optimizer if _is_wrapper(each) else each for each in given]
    if not given or not all(hasattr(each, "param_groups") for each in given):
        raise InputError("the optimizer must be a torch.optim.Optimizer, or a list of them.")
    return given


def learning_rates(optimizer: Optimizer) -> list[float]:
    """Each group's rate as it is now, with any schedule scaled up to its peak."""
    groups = optimizer.param_groups
    if any(group.get("lr") is None for group in groups):
        raise InputError("a group of the optimizer has no lr. Give it one.")
    now = [float(group["lr"]) for group in groups]
    peaks = [float(group.get("max_lr", group.get("initial_lr", group["lr"]))) for group in groups]
    return [rate * (max(peaks) / max(now)) for rate in now] if max(now) > 0 else peaks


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


def _main_tensor(result: object) -> Tensor:
    for tensor in results_in(result):
        if tensor.dim() > 1:
            return tensor
    raise InputError("the model has no stack that was found, and returns no tensor to watch.")


def _random_label_loss(output: Tensor) -> Tensor:
    width = output.shape[-1]
    logits = output.reshape(-1, width) @ torch.randn(width, CLASSES).to(output) / math.sqrt(width)
    labels = torch.randint(CLASSES, (len(logits),)).to(output.device)
    return nn.functional.cross_entropy(logits, labels)


def _default_loss(result: Any, output: Tensor) -> Any:
    own = result.get("loss") if isinstance(result, dict) else getattr(result, "loss", None)
    if own is not None:
        return own
    # Inside a reentrant checkpoint, the stack's output has no gradient.
    return _random_label_loss(output if output.requires_grad else _main_tensor(result))


class _Twin:
    """Puts float32 copies in the place of the model's tensors. Use it inside `model_kept`.

    A deep copy of the model would leave its closures and compiled methods on the old weights.
    """

    def __init__(self, model: nn.Module, example: Example, reading: Reading, seed: int) -> None:
        self.model = model
        self.twin_of: dict[Tensor, Tensor] = {
            p: nn.Parameter(_widened(p.detach().clone()), p.requires_grad)
            for p in model.parameters()
        }
        self.twin_of |= {each: _widened(each.detach().clone()) for each in model.buffers()}
        for module in model.modules():
            tables: list[Any] = [module._parameters, module._buffers]
            for table in tables:
                for name, tensor in list(table.items()):
                    table[name] = self.twin_of.get(tensor, tensor)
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
        return result, [_main_tensor(result)]

    def backward(self, loss: Tensor) -> None:
        """Reentrant checkpoints forbid naming the inputs, so other leaves get their own back."""
        leaves = [node.variable for node in backward_graph([loss]) if hasattr(node, "variable")]
        with ExitStack() as stack:
            for leaf in leaves:
                if leaf not in self.origins:
                    stack.callback(setattr, leaf, "grad", leaf.grad)
                    leaf.grad = None
            loss.backward()

    def moved_share(self, steps: dict[Tensor, Tensor], reading: Reading) -> float:
        """Of the sublayers, or where none was found, of the parameters."""
        parameters = named_parameters(self.model)
        moved = {
            name
            for name, p in parameters.items()
            if p.grad is not None and p.grad.any() and steps[p].any()
        }
        units = [
            {use.name for use in sublayer.uses if use.role not in ("norm", "shift")}
            for stack in reading.stacks
            for sublayer in stack.sublayers
        ] or [{name} for name in parameters]
        return sum(bool(unit & moved) for unit in units) / len(units)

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
            for group, rate in zip(twin.param_groups, learning_rates(optimizer), strict=True):
                settle(group, twin.defaults)
                group["lr"] = rate * boost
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
    for each in optimizers:
        closure = inspect.signature(each.step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise InputError(f"{type(each).__name__} needs a closure, so it has no single step.")
    full_precision = torch.autocast(next(model.parameters()).device.type, enabled=False)
    with model_kept(model), random_state_kept(seed), full_precision, _guard.off():
        twin = _Twin(model, example, reading, seed)
        result, outputs = twin.run()
        with torch.enable_grad():
            value = loss(result) if loss else _default_loss(result, outputs[-1])
        if not isinstance(value, Tensor) or value.numel() != 1 or not value.requires_grad:
            raise InputError("the loss must be one number that depends on the model's parameters.")
        twin.backward(value)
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
            return Trial(0, 0, similarities, 0)
        larger = twin.move(steps, LARGER_STEP * scale, before) / LARGER_STEP
        return Trial(moved / scale, larger / scale, similarities, twin.moved_share(steps, reading))


def tokens_first(reading: Reading, index: int, output: Tensor) -> bool:
    """Whether a stack's output is [token][sequence], as torch.nn's layers have it by default."""
    if index >= len(reading.stacks) or output.dim() != 3:
        return False
    branches = (b for s in reading.stacks[index].sublayers for b in s.reader.branches)
    values = next((b.values[-1] for b in branches if b.kind == "attn"), None)
    return values is not None and output.shape[1] != values.shape[-2] == output.shape[0]
