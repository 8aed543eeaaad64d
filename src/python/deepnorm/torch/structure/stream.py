"""Finds the residual additions, and the chains that they form."""

import heapq
from collections import defaultdict
from dataclasses import dataclass, field

from ..tracing.graph import Node, Trace
from .passthrough import Steps


@dataclass
class Addition:
    """end = alpha · fork + branches of the fork."""

    end: Node
    fork: Node
    alpha: float
    #: The nodes after the fork that lead to the end, from the last back.
    nodes: list[Node]
    #: Those of them that carry the fork itself to the end.
    skip: set[Node] = field(default_factory=set)
    #: Whether the sum also holds an activation from before the fork.
    has_older_term: bool = False


def terms_of(node: Node, steps: Steps) -> list[tuple[Node, float]] | None:
    """The node as a sum of earlier nodes, if it is one."""
    if step := steps[node]:
        return [(step.source, step.factor)] if step.kind in ("copy", "scale", "bias") else None
    if node.name not in ("add", "sub") or len(node.inputs) != 2:
        return None
    sign = -1 if node.name == "sub" else 1
    return [(node.args["self"], 1), (node.args["other"], sign * node.args.get("alpha", 1))]


def live_nodes(trace: Trace) -> list[Node]:
    """Those that the model's output depends on, from the last back."""
    needed = set(trace.outputs)
    for node in reversed(trace.nodes):
        if node in needed:
            needed.update(node.inputs)
    return [node for node in reversed(trace.nodes) if node in needed]


def addition_at(end: Node, steps: Steps) -> Addition | None:
    """Goes back from a sum to the fork: its latest term on which another term depends."""
    if steps[end] or not terms_of(end, steps):
        return None
    weights: dict[Node, float] = defaultdict(float, {end: 1})
    read: set[Node] = set()
    queue, queued = [(-end.id, end)], {end}
    nodes: list[Node] = []
    while weights:
        _, node = heapq.heappop(queue)
        weight = weights.pop(node, None)
        if weight is not None and node in read and node.size == end.size:
            is_last_term = not any(term.is_active for term in weights)
            if node.is_active or is_last_term:
                found = Addition(end, node, weight, nodes, {node}, not is_last_term)
                for later in reversed(nodes):
                    if any(term in found.skip for term, _ in terms_of(later, steps) or []):
                        found.skip.add(later)
                return found
        nodes.append(node)
        terms = None if weight is None else terms_of(node, steps)
        for term, factor in terms or []:
            weights[term] += factor * (weight or 0)
        if terms is None or node in read:
            read.update(node.inputs)
        for operand in node.inputs:
            if operand not in queued:
                queued.add(operand)
                heapq.heappush(queue, (-operand.id, operand))
    return None


def chains(live: list[Node], steps: Steps) -> list[list[Addition]]:
    """Each runs from the input up. Only copies, multipliers and norms lie between its links."""
    taken: set[Node] = set()
    found: list[list[Addition]] = []
    for node in live:
        chain: list[Addition] = []
        while node not in taken and (addition := addition_at(node, steps)):
            chain.append(addition)
            taken.update(addition.nodes)
            node = steps.root(addition.fork)
        if chain:
            found.append(chain[::-1])
    return found[::-1]
