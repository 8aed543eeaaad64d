"""How each parameter is used, whatever its role: what it sums over, and whether it ends a branch.

That is all that the rule `own` needs, so this reads models whose sublayers fit no known form.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from ..tracing.graph import Node, attention_operands
from .branch import reaches
from .passthrough import Steps
from .reading import Reading
from .rows import Product, factors_of, product_at
from .stream import live_nodes

#: What comes out of these weighs other values, and is not itself added to the stream.
SQUASHES = frozenset(("sigmoid", "tanh", "softplus", "exp", "topk", "sort", "max"))


@dataclass
class TensorUse:
    #: How many values a product with it sums over: 1 if none reads it, and 0 if that is not known.
    fan_in: int = 0
    is_depthwise: bool = False
    is_looked_up: bool = False
    #: No other matrix follows it.
    is_head: bool = False
    #: The fixed multipliers between the norm before it and the logits, or the residual stream.
    multiplier: float = 1
    #: Those on the matrix itself, as under equalized learning rates. A head's count as the logits'.
    on_matrix: float = 1
    #: The number of the residual stream that it writes to.
    stream: int | None = None
    #: Where each product's part of it starts. A bank of all layers' matrices has one for each.
    offsets: list[int] = field(default_factory=list)


def _behind(
    start: list[Node], width: int | None, seen: set[Node]
) -> tuple[set[Node], list[Product], list[Node]]:
    """All that lies between these nodes and the matrices that give `width` values to each token.

    It returns those matrices too, and the operands of what it would not go through.
    """
    passed, products, blocked, stack = set(), [], [], list(start)
    while stack:
        if (node := stack.pop()) in seen or not node.is_active:
            continue
        seen.add(node)
        if (
            (product := product_at(node))
            and width in (None, product.rows)
            and not product.has_window
        ):
            products.append(product)
        elif node.name in SQUASHES or node.traits.is_softmax or attention_operands(node):
            blocked += node.inputs
        else:
            passed.add(node)
            stack += node.inputs
    return passed, products, blocked


def _streams(reading: Reading) -> list[tuple[set[Node], list[Product]]]:
    """From the output back, each stream's nodes, and the matrices that read it and write to it."""
    found, seen = [], set[Node]()
    starts: list[tuple[list[Node], int | None]] = [(reading.trace.outputs, None)]
    while starts:
        nodes, width = starts.pop(0)
        passed, products, blocked = _behind(nodes, width, seen)
        later = set(passed)
        ids = [node.id for node in passed]
        for node in reading.trace.nodes[min(ids) : max(ids)] if products and ids else ():
            if not later.isdisjoint(node.inputs):
                later.add(node)
        writers = [product for product in products if product.data in later]
        starts += [([p.data], p.columns) for p in products if p.data not in later]
        if writers:
            found.append((passed, writers))
        elif blocked:
            starts.append((blocked, None))
    return found


def _fixed(steps: Steps, nodes: Iterable[Node]) -> float:
    """The product of their multipliers, but for those that are learned or are not one number."""
    own = (step for node in nodes if (step := steps[node]) and not step.multiplier)
    return math.prod(abs(s.factor) for s in own if s.kind == "scale" and abs(s.factor) > 0)


def _moves_before(steps: Steps, node: Node) -> Iterator[Node]:
    while (
        (step := steps[node])
        and step.kind in ("copy", "scale")
        or (node.traits.moves and node.inputs)
    ):
        yield node
        node = step.source if step else node.inputs[0]


def _on_matrix(reading: Reading, product: Product) -> float:
    """1 unless it is on the stored values. After a rounding or a norm, it undoes a division."""
    line = list(_moves_before(reading.steps, product.weight))
    is_stored = not line or any(x.parameters and not x.inputs for x in line[-1].inputs)
    is_fixed = reading.trace.measured.isdisjoint(product.weight.parameters)
    return _fixed(reading.steps, line) if is_stored and is_fixed else 1


def _multiplier(
    steps: Steps, product: Product, readers: Mapping[Node, list[Node]], is_head: bool
) -> float:
    """Up to the residual sum; or for a head, up to the first operation that is no multiplier."""
    node, after = product.node, []
    for _ in range(64):
        later = [
            n for n in readers[node] if n.traits.moves or ((s := steps[n]) and s.kind != "norm")
        ]
        if not (later := later or ([] if is_head else readers[node])):
            break
        others = (steps.root(x) for x in later[0].active_inputs if x is not node)
        if (
            not is_head
            and later[0].name in ("add", "sub")
            and any(reaches(product.data, x) for x in others)
        ):
            break
        after.append(node := later[0])
    return _fixed(steps, (*_moves_before(steps, product.data), *after))


def _experts_summed(steps: Steps, product: Product) -> int:
    """One product may sum over all experts, whose router weights add up to about 1."""
    weighted = next(reversed(list(_moves_before(steps, product.data))), None)
    weighted = weighted.inputs[0] if weighted else product.data
    if weighted.name != "mul" or len(weighted.active_inputs) != 2:
        return 1
    node = min(weighted.inputs, key=lambda operand: operand.stored_size)
    each = weighted.size // max(node.stored_size, 1)
    while node.active_inputs and not (
        node.traits.is_softmax or node.name == "topk" or product_at(node)
    ):
        node = node.active_inputs[-1]
    is_routed = node.traits.is_softmax or node.name == "topk"
    return product.columns // each if is_routed and each > 1 and product.columns % each == 0 else 1


def _matrices_of(product: Product, parameters: Mapping[str, Tensor]) -> Iterable[str]:
    """A weight that is computed, as under weight norm, may have a vector in it too."""
    names = product.weight.parameters
    return [n for n in names if sum(s > 1 for s in parameters[n].shape) > 1] or names


def _note_reading(
    node: Node, steps: Steps, parameters: Mapping[str, Tensor], uses: Mapping[str, TensorUse]
) -> None:
    is_known = getattr(node.op, "namespace", "aten") == "aten" or node.traits.is_product
    for name in (name for operand in node.inputs for name in operand.parameters):
        uses[name].fan_in = max(uses[name].fan_in, int(is_known))
        uses[name].is_looked_up |= node.traits.is_lookup
    if product := product_at(node):
        weight, is_convolution = product.weight, node.name.endswith("convolution")
        for name in _matrices_of(product, parameters):
            uses[name].fan_in = (
                weight.size // weight.shape[0]
                if is_convolution
                else product.columns // _experts_summed(steps, product)
            )
            uses[name].offsets.append(weight.offset)
            uses[name].is_depthwise = is_convolution and weight.shape[1] == 1
    else:
        for vector in factors_of(node):
            for name in vector.parameters if len(vector.shape) == 1 else ():
                uses[name].fan_in = vector.size


def uses_of(
    reading: Reading, parameters: Mapping[str, Tensor], needs_ends: bool
) -> tuple[dict[str, TensorUse], int]:
    """For each parameter; and the width of the last stream, or 0 if none was found.

    Only where `needs_ends` does it find the multipliers of the matrices that end a branch.
    """
    uses, steps = {name: TensorUse() for name in parameters}, reading.steps
    streams = _streams(reading)
    for number, (passed, writers) in enumerate(streams):
        ends = {product.node: product for product in writers}
        written = [x for product in writers for x in product.node.inputs if x is not product.data]
        for node in passed:  # Their biases, and the gains of any norm on their output.
            if (step := steps[node]) and steps.root(node) in ends:
                written += filter(
                    None, (step.addend, step.multiplier if step.kind != "scale" else None)
                )
        for name in (name for node in written for name in node.parameters):
            uses[name].stream = number
    readers: dict[Node, list[Node]] = defaultdict(list)
    before_matrix: set[Node] = set()
    products, width = [], streams[0][1][0].rows if streams else 0
    for node in live_nodes(reading.trace):
        product = product_at(node)
        for operand in node.inputs:
            readers[operand].append(node)
        if product or node in before_matrix:
            before_matrix.update(node.inputs)
        if node.is_active:
            _note_reading(node, steps, parameters, uses)
        if product:
            products.append(product)
    for product in products:
        is_last = product.node not in before_matrix
        own = [uses[name] for name in product.weight.parameters]
        is_head = is_last and all(use.stream is None for use in own)
        if is_head or (needs_ends and (product.rows == width or not width)):
            multiplier = _multiplier(steps, product, readers, is_head)
            multiplier *= _on_matrix(reading, product) if is_head else 1
            biases = [
                uses[n] for x in product.node.inputs if x is not product.data for n in x.parameters
            ]
            for use in biases:
                use.multiplier = multiplier
        for use in own:
            use.is_head |= is_head
        for name in () if is_head else _matrices_of(product, parameters):
            uses[name].on_matrix = _on_matrix(reading, product)
    return uses, width
