"""Records a forward pass as a graph of operations, with shapes and constants but no activations."""

from __future__ import annotations

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ._chance import Chance, derived, drawn
from ._running import Example, arguments, backward_graph, model_kept, random_state_kept, tensors_in

#: These take only a shape from their first argument.
FILLS = {"fill", "zero", "bernoulli", "uniform", "normal"}
#: In an ordinary pass these change nothing, or only padding.
GUARDS = {"clamp", "clamp_min", "clamp_max", "masked_fill", "nan_to_num", "native_dropout", "where"}
SOFTMAXES = {"_softmax", "_safe_softmax"}
#: Larger tensors of indices are not kept, and a matrix that they split then has no known role.
MOST_INDICES = 1 << 16


@dataclass(frozen=True)
class Constant:
    """A tensor that multiplies another. Zeros beside other values are a mask, and are left out."""

    mean: float
    is_uniform: bool


@dataclass(eq=False, slots=True)
class Node:
    """One tensor, and the operation that made it."""

    id: int
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    is_float: bool
    #: The modules that were running, from the outermost.
    modules: tuple[str, ...]
    op: Any = None
    name: str = ""
    #: By the schema's names, with nodes for tensors.
    args: dict[str, Any] = field(default_factory=dict)
    inputs: list[Node] = field(default_factory=list)
    #: Which of the operation's results this is.
    index: int = 0
    #: An activation, as against what parameters and constants alone decide.
    is_active: bool = False
    #: The parameters behind a tensor that is not active.
    parameters: frozenset[str] = frozenset()
    constant: Constant | None = None
    indices: Tensor | None = None
    is_causal: bool | None = None
    chance: Chance | None = None
    #: A guard that lets its input through.
    is_idle_guard: bool = False
    #: Whether it, or a tensor behind it, takes a gradient.
    follows_gradient: bool = False
    #: Whether it was used where it should have passed that gradient back, and could not.
    loses_gradient: bool = False
    #: Its length, if a module was called with it.
    norm: Tensor | None = None
    #: The modules that returned it, from the innermost.
    returned_by: list[str] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_size(self) -> int:
        """Without the copies that broadcasting makes."""
        return math.prod(n for n, step in zip(self.shape, self.stride, strict=True) if step)


@dataclass
class Trace:
    nodes: list[Node]
    outputs: list[Node]
    #: For each module, the first tensor that each of its calls returned.
    calls: dict[str, list[Node | None]]
    classes: dict[str, type]
    is_finite: bool
    #: The parameters that are to be trained, and that no gradient reaches.
    cut_off: set[str]


@cache
def _describe(op: Any) -> tuple[str, list[str], bool]:
    name: str = op.__name__.split(".")[0]
    schema = op._schema.arguments if hasattr(op, "_schema") else None
    if schema is None:  # A higher-order operation, such as flex_attention.
        return name, ["query", "key", "value"] if name == "flex_attention" else [], False
    writes = bool(schema and schema[0].alias_info and schema[0].alias_info.is_write)
    return name.rstrip("_"), [argument.name for argument in schema], writes


def _takes_only_a_shape(name: str) -> bool:
    return name in FILLS or name.endswith("_like") or name.startswith("new_")


def is_product(name: str) -> bool:
    return name.endswith(("mm", "matmul", "convolution")) or "_mm_" in name or name == "mv"


def attention_operands(node: Node) -> list[Node] | None:
    """Query, key and value of a fused kernel, from whichever library."""
    for names in (("query", "key", "value"), ("q", "k", "v")):
        if all(isinstance(node.args.get(name), Node) for name in names):
            return [node.args[name] for name in names]
    return None


def _summary(tensor: Tensor) -> Constant:
    values = tensor.detach().float().flatten()
    low, high = (float(end) for end in values.aminmax())
    if low == 0 and high > 0:
        low = float(values[values != 0].min())
    return Constant(high, True) if low == high else Constant(float(values.mean()), False)


def _is_causal(weights: Tensor | None, hidden: Callable[[Tensor], Tensor]) -> bool | None:
    """Whether each first token is kept from the second, although the second may see itself."""
    if weights is None or weights.dim() < 2 or min(weights.shape[-2:]) < 2:
        return None
    return bool(hidden(weights[..., 0, 1]).all() and not hidden(weights[..., 1, 1]).all())


#: Operations that hide an addition, as plain ones.
_SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "addcmul": lambda x, a, b, value=1: x + a * b * value,
    "lerp": lambda x, end, weight: x * (1 - weight) + end * weight,
    "addmm": lambda x, a, b, beta=1, alpha=1: x * beta + torch.mm(a, b) * alpha,
    "rsub": lambda x, other, alpha=1: x * -alpha + other,
}


class _Recorder(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, undo: ExitStack, with_gradients: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.nodes: list[Node] = []
        self.modules: tuple[str, ...] = ()
        self.calls: dict[str, list[Node | None]] = defaultdict(list)
        self._undo, self._with_gradients = undo, with_gradients
        self._known: dict[int, tuple[weakref.ref[Tensor], Node]] = {}
        self._last_write: dict[int, Node] = {}
        self._unsaved = {storage_of(p): p for p in model.parameters()}
        self._names = {_place(p): name for name, p in model.named_parameters()}

    def add(self, tensor: Tensor, **fields: Any) -> Node:
        is_plain = tensor.layout == torch.strided and not tensor.is_nested
        shape = tensor.shape if is_plain else torch.Size()
        stride, offset = (tensor.stride(), tensor.storage_offset()) if is_plain else ((), 0)
        is_float = tensor.is_floating_point() or tensor.is_complex()
        node = Node(len(self.nodes), shape, stride, int(offset), is_float, self.modules, **fields)
        if not is_float and node.size <= MOST_INDICES:
            node.indices = tensor
        self.nodes.append(node)
        self._known[id(tensor)] = weakref.ref(tensor), node
        return node

    def node_of(self, tensor: Tensor) -> Node:
        reference, node = self._known.get(id(tensor), (None, None))
        if reference is None or node is None or reference() is not tensor:
            name = self._names.get(_place(tensor))
            return self.add(tensor, parameters=frozenset([name] if name else []))
        write = self._last_write.get(storage_of(tensor))
        if write is None or write.id <= node.id:
            return node
        # It was changed through another view of its memory.
        is_whole = write.stored_size * tensor.element_size() == tensor.untyped_storage().nbytes()
        inputs = [write] if is_whole else [node, write]
        return self.add(tensor, name="overwrite", inputs=inputs, **_provenance("", inputs))

    def enter(self, name: str, _module: nn.Module, args: object) -> None:
        first = next(tensors_in(args), None)
        if first is not None and (node := self.node_of(first)).is_active and node.norm is None:
            with _disable_current_modes():
                node.norm = torch.linalg.vector_norm(first.detach())
        self.modules += (name,)

    def leave(self, name: str, _module: nn.Module, _args: object, output: object) -> None:
        first = output[0] if isinstance(output, tuple | list) and output else output
        node = self.node_of(first) if isinstance(first, Tensor) else None
        self.calls[name].append(node)
        if node:
            node.returned_by.append(name)
        self.modules = self.modules[:-1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, names, writes = _describe(op)
        if writes and isinstance(args[0], Tensor):
            self._keep_weights(args[0])
        if name in _SPELLED_OUT and "out" not in kwargs:
            if name != "addmm" or self.node_of(args[0]).is_active or kwargs:
                self._note_gradients(args)
                with self, torch.no_grad():  # Autograd has seen the whole operation already.
                    result = _SPELLED_OUT[name](*args, **kwargs)
                    return args[0].copy_(result) if writes else result
        given = dict(zip(names or map(str, range(len(args))), args, strict=False)) | kwargs
        operands = {key: self._as_nodes(value) for key, value in given.items()}
        read = (operand for key, operand in operands.items() if key != "out")
        inputs = [node for node in _nodes_in(read) if node.is_float]
        if name == "copy":
            inputs = [operands["src"]]
        elif _takes_only_a_shape(name):
            inputs = []
        self._note_gradients(given if inputs else ())
        if name in ("mul", "div", "native_layer_norm") or name.endswith("_norm"):
            self._summarize(given, operands)
        guarded = _copy_of_active(given, operands) if name in GUARDS else None
        chance = _chance(name, given, operands, writes)
        result = op(*args, **kwargs)
        if name == "native_dropout":
            result = given["input"].clone(), torch.ones_like(result[1])
        elif name in ("rand", "rand_like", "uniform") and chance:
            result.fill_(chance.mean + 0.5 * chance.is_uniform)  # No layer is then dropped.
        fields = {"op": op, "name": name, "args": operands, **_provenance(name, inputs)}
        for index, tensor in enumerate(tensors_in(result)):
            node = self.add(tensor, inputs=inputs, index=index, **fields)
            node.chance = None if node.is_active else chance
            node.is_idle_guard = name in GUARDS and not chance and _passes(name, guarded, tensor)
            if writes or "out" in kwargs:
                self._last_write[storage_of(tensor)] = node
            if name in SOFTMAXES:
                node.is_causal = _is_causal(tensor, lambda weight: weight == 0)
            elif index == 0 and attention_operands(node):
                node.is_causal = _kernel_is_causal(given)
        return result

    def _note_gradients(self, operands: object) -> None:
        for tensor in tensors_in(operands) if self._with_gradients else ():
            node = self.node_of(tensor)
            if tensor.requires_grad:
                node.follows_gradient = True
            elif node.follows_gradient and torch.is_grad_enabled():
                node.loses_gradient = True

    def _as_nodes(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self.node_of(item) if isinstance(item, Tensor) else item for item in value]
        return self.node_of(value) if isinstance(value, Tensor) else value

    def _keep_weights(self, written: Tensor) -> None:
        """Some forward passes rescale their own weights."""
        if (weight := self._unsaved.pop(storage_of(written), None)) is not None:
            self._undo.callback(weight.data.copy_, weight.detach().clone())

    def _summarize(self, given: dict[str, Any], operands: dict[str, Any]) -> None:
        for key, node in operands.items():
            if isinstance(node, Node) and not (node.is_active or node.constant) and node.size:
                is_real = not (given[key].is_complex() or given[key].is_nested)
                if node.chance:
                    node.constant = Constant(node.chance.mean, True)
                elif is_real and (
                    not node.parameters or node.stored_size == max(node.shape, default=1)
                ):
                    node.constant = _summary(given[key])


def _chance(
    name: str, given: dict[str, Any], operands: dict[str, Any], writes: bool
) -> Chance | None:
    sources = [node.chance for node in _nodes_in(operands.values()) if node.chance]
    if _takes_only_a_shape(name) or not sources:
        return drawn(name, given, writes)
    return derived(name, sources[0], given.get("other"))


def _copy_of_active(given: dict[str, Any], operands: dict[str, Any]) -> Tensor | None:
    """The operation's one activation, before it can be overwritten."""
    active = [given[k] for k, x in operands.items() if isinstance(x, Node) and x.is_active]
    return active[0].clone() if len(active) == 1 else None


def _passes(name: str, before: Tensor | None, after: Tensor) -> bool:
    """A clamp must leave every value, and a mask some."""
    if before is None or name == "native_dropout":
        return True
    same = before == after
    return bool(same.all() if name.startswith("clamp") else same.any())


def _kernel_is_causal(given: dict[str, Any]) -> bool | None:
    if given.get("is_causal") or given.get("causal"):
        return True
    mask = given.get("attn_mask", given.get("attn_bias"))
    if mask is None:
        return None if "4" in given else False
    return _is_causal(mask, lambda m: ~m if m.dtype == torch.bool else m < -1e3)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _place(tensor: Tensor) -> tuple[int, int, torch.Size]:
    """Is the same for a parameter and its `.data`."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0, 0, torch.Size()
    return storage_of(tensor), int(tensor.storage_offset()), tensor.shape


def _nodes_in(values: Any) -> Iterator[Node]:
    for value in values:
        if isinstance(value, Node):
            yield value
        elif isinstance(value, list):
            yield from _nodes_in(value)


def _provenance(name: str, inputs: list[Node]) -> dict[str, Any]:
    parameters = frozenset().union(*(node.parameters for node in inputs))
    is_lookup = name in ("embedding", "_embedding_bag") or is_product(name)
    if any(node.is_active for node in inputs) or (is_lookup and parameters):
        return {"is_active": True, "follows_gradient": any(x.follows_gradient for x in inputs)}
    return {"parameters": parameters}


def _set_mode(model: nn.Module, training: bool, undo: ExitStack) -> None:
    """Some adapters merge their weights in `eval`, which a recorder undoes."""
    with _Recorder(model, undo):
        model.train(training)


def _cut_off(model: nn.Module, results: list[Tensor]) -> set[str]:
    graph = backward_graph(results)
    if any("CheckpointFunction" in node.name() for node in graph):  # It hides its parameters.
        return set()
    reached = {node.variable for node in graph if hasattr(node, "variable")}
    return {name for name, p in model.named_parameters() if p.requires_grad and p not in reached}


def trace(
    model: nn.Module, example: Example, training: bool = False, gradients: bool = False
) -> Trace:
    try:
        return _trace(model, example, training, gradients)
    except NotImplementedError:  # On the CPU, flex_attention has no backward pass.
        return _trace(model, example, training, with_gradients=False)


def _trace(model: nn.Module, example: Example, training: bool, with_gradients: bool) -> Trace:
    with model_kept(model), random_state_kept(0), ExitStack() as stack:
        args, kwargs = arguments(example)
        _set_mode(model, training, stack)
        recorder = _Recorder(model, stack, with_gradients)
        for tensor in tensors_in((args, kwargs)):
            is_mask = bool(((tensor == 0) | (tensor == 1)).all()) and tensor.dim() <= 2
            recorder.add(tensor, is_active=tensor.is_floating_point() and not is_mask)
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                stack.enter_context(module.register_forward_pre_hook(partial(recorder.enter, name)))
                stack.enter_context(module.register_forward_hook(partial(recorder.leave, name)))
        # The fast path runs a whole layer as one operation.
        mha = torch.backends.mha
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        nothing_saved = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: Tensor())
        with torch.set_grad_enabled(with_gradients), nothing_saved, recorder:
            results = [t for t in tensors_in(model(*args, **kwargs)) if t.is_floating_point()]
        outputs = [recorder.node_of(tensor) for tensor in results]
        # A head may mask logits with −∞.
        is_finite = all(float(t.detach().max()) < math.inf for t in results if t.numel())
        classes: dict[str, type] = {name: type(each) for name, each in model.named_modules()}
        cut_off = _cut_off(model, results) if with_gradients else set()
        return Trace(recorder.nodes, outputs, recorder.calls, classes, is_finite, cut_off)


def bypassed_parameters(model: nn.Module, example: Example) -> set[str]:
    """Those of torch.nn's layers whose Python code is skipped in eval mode without gradients."""
    if not any(isinstance(module, nn.TransformerEncoderLayer) for module in model.modules()):
        return set()
    args, kwargs = arguments(example)
    with model_kept(model), random_state_kept(0), torch.no_grad(), ExitStack() as stack:
        _set_mode(model, False, stack)
        with _Recorder(model, stack) as recorder:
            model(*args, **kwargs)
    fused = (node for node in recorder.nodes if node.name == "_transformer_encoder_layer_fwd")
    return {name for node in fused for operand in node.inputs for name in operand.parameters}
