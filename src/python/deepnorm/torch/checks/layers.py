"""Watches and judges each layer: its stream, its tokens, and its attention's logits."""

import itertools
import math
import re
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._core import some_of
from .._running import plain_name, tensors_in
from ..planning.matching import kind_of
from ..tracing.graph import Trace, attention_keys, attention_scale
from ..tracing.operations import by_name, describe, traits_of
from .findings import Findings
from .outputs import similarity
from .rehearsal import Rehearsal, median, ratio

#: Logits are read among the first tokens alone, where a bias by distance is still small.
CORNER = 16
#: A logit below this is a mask.
MASKED = -9e3
MOST_FRESH_LOGITS, MOST_TRAINED_LOGITS = 10, 1000
MOST_SIMILARITY = 0.99
MOST_GROWTH_PER_LAYER = 4
MOST_OVER_MEDIAN = 100


def item_of(name: str) -> str:
    """The name up to its last number: a layer's, or an expert's."""
    return re.sub(r"\D*$", "", name)


def list_of(name: str) -> str:
    return item_of(name).rstrip("0123456789")


def layers_of(model: nn.Module, trace: Trace) -> list[str]:
    """The outermost modules with matrices that are items of a list, or are called again."""
    lists = defaultdict(list)
    for name, module in model.named_modules():
        calls = [node for node in trace.calls.get(name, ()) if node and node.is_active]
        parent, _, own = name.rpartition(".")
        # A linear layer or an embedding in a Sequential is an item too, but no layer.
        matrices = sum(parameter.dim() > 1 for parameter in module.parameters())
        if calls and matrices > 1 and (kind_of(own) != own or len(calls) > 1):
            lists[parent].append(name)
    # A stage, or a whole stack in a Sequential, holds the layers and is none itself.
    holders = {
        parent[:end]
        for parent, names in lists.items()
        if _are_in_turn(names, trace)
        for end in (len(parent), *(i for i, letter in enumerate(parent) if letter == "."))
    }
    items = {name for names in lists.values() for name in names} - holders
    return [
        name
        for names in lists.values()
        for name in names
        if name in items and items.isdisjoint(name[:i] for i, c in enumerate(name) if c == ".")
    ]


def _are_in_turn(names: list[str], trace: Trace) -> bool:
    """Experts and heads are lists too, but one's output is not the next one's input."""
    first, second = (*(trace.calls[name][0] for name in names[:2]), None)[:2]
    if not first or not second or len({trace.classes[name] for name in names}) > 1:
        return False
    between = trace.nodes[first.id + 1 : second.id + 1]
    return any(first in node.inputs for node in between if names[1] in node.modules)


@dataclass
class Layer:
    name: str
    stream_rms: float = math.nan
    gradient_rms: float = math.nan
    #: Of the squared change of the output in the first step. The layers' sum to under 1.
    update_share: float = math.nan
    #: The standard deviation over a query's keys, in its sharpest attention.
    attention_logits: float = math.nan
    token_similarity: float = math.nan


def _kernel_operands(op: Any, args: Any, kwargs: Any) -> tuple[Tensor, Tensor, float] | None:
    """A fused attention's queries and keys as [sequence][head][token][channel], and their scale."""
    operation = describe(op)
    name = operation.name
    if not any(word in f"{getattr(op, 'namespace', '')} {name}" for word in ("attention", "attn")):
        return None
    given = by_name(operation, args, kwargs)
    if not (keys := attention_keys(given, Tensor)) or given[keys[0]].dim() not in (3, 4):
        return None
    query, key = (given[each] if given[each].dim() == 4 else given[each][None] for each in keys[:2])
    # The kernels under PyTorch's own, and those of other libraries, take the tokens first.
    if not name.startswith(("_scaled_dot_product", "flex", "_cudnn")):
        query, key = query.transpose(1, 2), key.transpose(1, 2)
    return query, key, attention_scale(given, query.shape[-1])


class LayerWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, names: list[str], tokens_first: bool, hooks: ExitStack):
        super().__init__()  # type: ignore[no-untyped-call]
        #: One for each call, so that a shared layer has several.
        self.layers: list[Layer] = []
        self._current: Layer | None = None
        self._tokens_first = tokens_first
        self._scores: tuple[int, ...] = ()
        for name in names:
            module = model.get_submodule(name)
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(self._leave))

    def _enter(self, name: str, _module: nn.Module, _args: object) -> None:
        self._current = Layer(name)
        self.layers.append(self._current)

    def _leave(self, _module: nn.Module, _args: object, output: object) -> None:
        stream = next((t for t in tensors_in(output) if t.is_floating_point()), None)
        if self._current and stream is not None and stream.dim() > 1 and stream.numel():
            with _disable_current_modes(), torch.no_grad():
                self._current.stream_rms = float(stream.double().square().mean().sqrt())
                self._current.token_similarity = similarity(stream, self._tokens_first)
        self._current = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.__name__.split(".")[0], kwargs or {}
        result = op(*args, **kwargs)
        if name in ("bmm", "baddbmm"):
            self._scores = tuple(result.shape[-2:])
        elif self._current and traits_of(name).is_softmax:
            # A router's softmax follows no product of two activations. A sink adds one key.
            shape, scores = tuple(args[0].shape[-2:]), self._scores
            if args[0].dim() > 2 and scores and shape in (scores, (scores[0], scores[1] + 1)):
                self._note(args[0][..., :CORNER, : min(CORNER, scores[1])])
        elif self._current and (kernel := _kernel_operands(op, args, kwargs)):
            query, key, scale = kernel
            query, key = query[..., :CORNER, :].float(), key[..., :CORNER, :].float()
            if query.shape[1] % key.shape[1] == 0:
                key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
                self._note(query @ key.mT * scale)
        return result

    def _note(self, logits: Tensor) -> None:
        """About each query's own mean, which the softmax ignores."""
        is_open = logits > MASKED
        values, count = logits.double().masked_fill(~is_open, 0), is_open.sum(-1, keepdim=True)
        squares = ((values - values.sum(-1, keepdim=True) / count.clamp_min(1)) * is_open).square()
        if self._current and (freedom := (count - 1).clamp_min(0).sum()):
            deviation = float((squares.sum() / freedom).sqrt())
            if not deviation < self._current.attention_logits:
                self._current.attention_logits = deviation


def completed(watched: list[Layer], run: Rehearsal) -> list[Layer]:
    """With what their parameters showed."""
    layers = [layer for layer in watched if not math.isnan(layer.stream_rms)]
    calls = Counter(layer.name for layer in layers)
    by_parameter = {tensor.parameter: tensor for tensor in run.tensors}
    update = sum(t.update_part for t in run.tensors if not math.isnan(t.update_part))
    for layer in layers:
        parameters = run.launch.model.get_submodule(layer.name).parameters()
        own = [by_parameter[p] for p in parameters if p in by_parameter]
        squares = sum(t.first_gradient**2 * t.parameter.numel() for t in own if t.has_gradient)
        layer.gradient_rms = math.sqrt(squares / max(1, sum(t.parameter.numel() for t in own)))
        if parts := [t.update_part for t in own if not math.isnan(t.update_part)]:
            layer.update_share = ratio(sum(parts) / calls[layer.name], update)
        layer.name = plain_name(layer.name + ".")[:-1]
    return layers


def _multiplies(sizes: list[float]) -> bool:
    """Additions make the stream grow as the layer's number at most, but for a jump at an output
    norm. Behind that jump they add about as much in each layer, where a factor adds more and more.
    """
    gains = [math.nan, *(b - a for a, b in itertools.pairwise(sizes))]
    return len(sizes) > 2 and all(
        gains[i] > sizes[i - 1] / i and not gains[i] < gains[i - 1]
        for i in range(len(sizes) // 2, len(sizes))
    )


def _check_fresh_stack(layers: list[Layer], has_distinct_tokens: bool, found: Findings) -> None:
    if has_distinct_tokens and layers[-1].token_similarity > MOST_SIMILARITY:
        first = next(layer for layer in layers if layer.token_similarity > MOST_SIMILARITY)
        found.fail(
            "collapse",
            f"The tokens have collapsed: their similarity is {first.token_similarity:.4f}, first "
            f"in {some_of([first.name])}. The layers below such a point get almost no gradient.",
            "Check that the embeddings tell tokens apart, and use a scheme that suits this depth.",
            [first.name],
        )
    sizes = [layer.stream_rms for layer in layers]
    growth = ratio(sizes[-1], sizes[0])
    if growth > MOST_GROWTH_PER_LAYER * len(layers) and _multiplies(sizes):
        found.fail(
            "stream_grows",
            f"The stream grows {growth:.3g} times over {len(layers)} layers, which is more than "
            "additions can give.",
            "Look for a second addition of the residual around a block that has its own, or a "
            "multiplier on it.",
            [layers[-1].name],
        )


def _check_trained_stack(layers: list[Layer], found: Findings) -> None:
    """A fresh model's first layer has a far smaller input than the others, and is always apart."""

    def strays(title: str, values: list[float]) -> list[tuple[int, str]]:
        middle = median(values)
        return [
            (i, f"its {title} is {value:.3g}, and the median is {middle:.3g}")
            for i, value in enumerate(values)
            if len(values) > 2 and value > MOST_OVER_MEDIAN * middle > 0
        ]

    sizes = [layer.stream_rms for layer in layers]
    own = strays("attention logits' deviation", [layer.attention_logits for layer in layers])
    own += strays("stream's rms", sizes)
    # One layer's fault reaches the gradients of all below it, so those come last.
    if not own and (own := strays("gradient's rms", [layer.gradient_rms for layer in layers])):
        # Where the stream leaps, the median layer is sick too, and the gradients below stand out.
        for i in range(own[0][0] + 1, len(layers)):
            if sizes[i] > MOST_OVER_MEDIAN * sizes[i - 1]:
                found.fail(
                    "out_of_line",
                    f"{some_of([layers[i].name])} makes the stream "
                    f"{ratio(sizes[i], sizes[i - 1]):.3g} times as large, and the gradients below "
                    "it are out of line.",
                    "Look at that layer's weights, and go back to a checkpoint from before they "
                    "grew.",
                    [layers[i].name],
                )
                return
    if own:
        index, how = min(own)
        found.fail(
            "out_of_line",
            f"The first layer that is out of line is {some_of([layers[index].name])}: {how}.",
            "Look at that layer's weights, and at the batch or the step at which it left the "
            "others.",
            [layers[index].name],
        )


def check(
    layers: list[Layer], is_trained: bool, has_distinct_tokens: bool, found: Findings
) -> None:
    most = MOST_TRAINED_LOGITS if is_trained else MOST_FRESH_LOGITS
    if sharp := next((layer for layer in layers if layer.attention_logits > most), None):
        found.fail(
            "attention_logits",
            f"Attention's logits have a deviation of {sharp.attention_logits:.3g}, first in "
            f"{some_of([sharp.name])}, so each query sees one key.",
            "Divide the logits by the root of the head size, and check the size of the layer's "
            "input. In a run, lower the learning rate or add a norm on queries and keys.",
            [sharp.name],
        )
    stacks = defaultdict(list)
    for layer in layers:
        stacks[list_of(layer.name)].append(layer)
    for stack in stacks.values():
        if is_trained:
            _check_trained_stack(stack, found)
        else:
            _check_fresh_stack(stack, has_distinct_tokens, found)
