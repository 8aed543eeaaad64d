"""Reads what a residual addition adds: its branches, their multipliers, and each tensor's role."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

from torch import Tensor

from ..tracing.graph import Node, attention_operands
from .passthrough import Passage, Step, Steps, gain_of, passage
from .rows import Product, factors_of, mask_before, product_at
from .stream import Addition, terms_of

#: The factors in GELU's formulas.
GELU_FACTORS = (0.5, 0.5**0.5, (2 / math.pi) ** 0.5, 0.044715, 1.702)


class State(Enum):
    """One walk goes back from the sum to the fork. A path's state says what it has passed."""

    #: Nothing but sums, multipliers and norms.
    TAIL = auto()
    #: The last matrix; and then an activation function too.
    UP = auto()
    GATE = auto()
    #: Attention, as its values or as its weights; and from those, as a query or a key.
    VALUE = auto()
    SCORE = auto()
    QUERY = auto()
    KEY = auto()
    #: A product with the tail, as its weights.
    ROUTER = auto()
    #: A first matrix, or something that mixes tokens and is not attention.
    DEEP = auto()

    __hash__ = object.__hash__  # Enum's own is written in Python.


FEEDING = (State.UP, State.GATE)
#: These carry the branch's values, and the next only weigh them.
CARRYING = (*FEEDING, State.VALUE)
WEIGHING = (State.QUERY, State.KEY, State.SCORE, State.ROUTER)
BIASES = {State.TAIL: "last_bias", State.DEEP: "unknown"}
BIASES |= dict.fromkeys(CARRYING, "inner_bias") | dict.fromkeys(WEIGHING, "score_bias")


class Use(NamedTuple):
    """One role of a parameter, or of some of its rows."""

    name: str
    role: str
    #: Outputs and inputs, for a matrix.
    shape: tuple[int, int] | None = None
    axis: int | None = None
    rows: tuple[tuple[int, int], ...] | None = None
    #: For a norm's gain, which acts as slope · stored + offset.
    acts_as: tuple[float, float] | None = None


class Onward(NamedTuple):
    """An operand that the walk goes on to."""

    node: Node
    state: State
    #: Whether its values map to those of the node that it came from.
    keeps_mask: bool = False


@dataclass(eq=False)
class Branch:
    """All that lies behind one last matrix."""

    last: Product
    tail: Passage
    #: The states in which each matrix was reached, with the mask of the values that were.
    products: dict[Product, dict[State, Tensor | None]] = field(default_factory=dict)
    #: The lines that leave the fork, by the state in which they were reached.
    entries: list[tuple[State, Node]] = field(default_factory=list)
    #: The softmax or the fused kernel.
    attention: Node | None = None
    #: What each attention weighs. Heads may be modules of their own.
    values: list[Node] = field(default_factory=list)
    mixers: set[str] = field(default_factory=set)
    norms: set[State] = field(default_factory=set)
    is_cut: bool = False
    #: The operations that were passed, in each state.
    passed: list[tuple[State, Node]] = field(default_factory=list)
    #: What multiplies the last matrix's input, and so not its bias.
    inner_factor: float = 1
    #: "attn", "cross", "ffn", "conv" or "other", once its roles are assigned.
    kind: str = "other"


def uses_of_step(step: Step, state: State) -> list[Use]:
    is_norm = step.kind in ("norm", "gain", "shift")
    uses = []
    for name in step.multiplier.parameters if step.multiplier else ():
        if not is_norm:
            role = "layer_scale" if state is State.TAIL else "unknown"
            uses.append(Use(name, "router" if state in WEIGHING else role))
        elif all(map(math.isfinite, acts_as := gain_of(step))):
            uses.append(Use(name, "temperature" if state in WEIGHING else "norm", acts_as=acts_as))
        else:
            uses.append(Use(name, "unknown"))
    for name in step.addend.parameters if step.addend else ():
        uses.append(Use(name, "shift" if is_norm else BIASES[state]))
    return uses


def reaches(node: Node, target: Node) -> bool:
    seen, stack = set(), [node]
    while stack:
        node = stack.pop()
        if node is target:
            return True
        if node.id > target.id and node not in seen:
            seen.add(node)
            stack += node.inputs
    return False


def is_linear(node: Node) -> bool:
    """In each of its operands. A clamp at 0 is a ReLU."""
    is_wide_clamp = node.name == "clamp" and node.args.get("min") != 0
    return node.traits.moves or node.traits.joins or node.name == "mul" or is_wide_clamp


class Reader:
    def __init__(self, addition: Addition, steps: Steps) -> None:
        self.addition = addition
        self.steps = steps
        #: Of all but the branches' matrices, whose roles need the whole branch.
        self.uses: list[Use] = []
        self.branches: list[Branch] = []
        self.routers: list[Branch] = []
        #: Ends of the tail that are no matrix, with what was passed on the way.
        self.loose_ends: list[tuple[Node, Passage]] = []
        #: Whether one tensor is added twice.
        self.has_repeated_term = False
        self.tail_nodes: set[Node] = set()
        self._read_tail()

    def _weights_of(self, node: Node, state: State) -> Node | None:
        """The operand of an elementwise product that only weighs the other."""
        if node.name != "mul" or len(node.active_inputs) != 2:
            return None
        for operand in node.inputs:
            is_squashed = state is State.TAIL and self.steps.root(operand).name == "sigmoid"
            if is_squashed or operand.stored_size < max(x.stored_size for x in node.inputs):
                return operand
        return None

    def _read_tail(self) -> None:
        addition = self.addition
        # The last item says whether only sums and steps lie between the node and the end.
        stack = [(addition.end, Passage(), True)]
        while stack:
            node, passed, is_term = stack.pop()
            if node is addition.fork or node in self.tail_nodes:
                self.has_repeated_term |= is_term and node not in addition.skip
                continue
            if not node.is_active:
                self.uses += [Use(name, "last_bias") for name in node.parameters]
                continue
            self.tail_nodes.add(node)
            terms, weights = terms_of(node, self.steps), self._weights_of(node, State.TAIL)
            if node.id < addition.fork.id:
                self.loose_ends.append((node, passed))
            elif step := self.steps[node]:
                self.uses += uses_of_step(step, State.TAIL)
                stack.append((step.source, passed.then_earlier(step), is_term))
            elif terms:
                stack += [(x, passed.then_earlier(Step("scale", x, k)), is_term) for x, k in terms]
            elif (product := product_at(node)) and not product.has_window:
                self.branches.append(self._read_branch(product, passed))
            elif weights or node.traits.joins or node.traits.moves or node.is_idle_guard:
                stack += [(x, passed, False) for x in node.inputs if x is not weights]
                if weights:
                    router = Product(weights, weights, weights, 0, 0, 0)
                    self.routers.append(Branch(router, Passage()))
                    self._walk(self.routers[-1], State.ROUTER, with_masks=False)
            else:
                self.loose_ends.append((node, passed))

    def _read_branch(self, last: Product, tail: Passage) -> Branch:
        branch = Branch(last, tail)
        self._add_biases(last, State.TAIL)
        self._walk(branch, State.UP, with_masks=False)
        if branch.is_cut and not branch.mixers and self._may_be_fused(branch):
            branch = Branch(last, tail)
            self._walk(branch, State.UP, with_masks=True)
        fork = self.addition.fork
        factor = passage(self.steps, last.data, fork).factor
        # Half of a product is how GELU is often written.
        is_gelu = any(node.name in ("tanh", "erf") for _, node in branch.passed)
        is_half = is_gelu and factor == 0.5 and self.steps.root(last.data).name == "mul"
        on_values = [passage(self.steps, values, fork).factor for values in branch.values]
        branch.inner_factor = (1 if is_half else factor) * agreed(on_values or [1])
        return branch

    @staticmethod
    def _may_be_fused(branch: Branch) -> bool:
        """A matrix has several roles, or more rows than this branch takes, as in ViT-22B."""
        return any(
            len(states) > 1 or (State.GATE in states and product.rows > branch.last.columns)
            for product, states in branch.products.items()
        )

    def _add_biases(self, product: Product, state: State) -> None:
        for operand in product.node.inputs:
            if operand is not product.weight and operand is not product.data:
                self.uses += [Use(name, BIASES[state]) for name in operand.parameters]

    def _add_operand(self, node: Node, operand: Node, state: State) -> None:
        """A parameter that is neither a matrix nor part of a step."""
        other = "router" if state in WEIGHING else "unknown"
        role = BIASES[state] if node.name in ("add", "sub") else other
        self.uses += [Use(name, role) for name in operand.parameters]

    def _walk(self, branch: Branch, start: State, with_masks: bool) -> None:
        fork = self.addition.fork
        pending: dict[Node, dict[State, Tensor | None]] = defaultdict(dict)
        pending[branch.last.data][start] = None
        while pending:
            node = max(pending, key=attrgetter("id"))
            states = pending.pop(node)
            if self.steps.root(node, fork) is fork:
                self._enter(branch, node, list(states))
                continue
            for state, mask in states.items() if node.id > fork.id else ():
                branch.passed.append((state, node))
                for operand, then, keeps_mask in self._onward(branch, node, state, mask):
                    if not operand.is_active and operand is not fork:
                        self._add_operand(node, operand, then)
                        continue
                    own = mask_before(node, mask, operand) if with_masks and keeps_mask else None
                    other = pending[operand].get(then, 0)
                    pending[operand][then] = None if own is None or other is None else own + other

    def _enter(self, branch: Branch, node: Node, states: list[State]) -> None:
        branch.entries += [(state, node) for state in states]
        for _, step in self.steps.line(node, self.addition.fork):
            self.uses += uses_of_step(step, State.ROUTER if State.ROUTER in states else State.DEEP)

    def _onward(
        self, branch: Branch, node: Node, state: State, mask: Tensor | None
    ) -> list[Onward]:
        if step := self.steps[node]:
            self.uses += uses_of_step(step, state)
            branch.norms |= {state} if step.kind == "norm" else set()
            return [Onward(step.source, state, True)]
        if product := product_at(node):
            return self._past_matrix(branch, product, state, mask)
        return (
            (self._past_attention(branch, node) if state in FEEDING else None)
            or (self._past_scores(branch, node) if state is State.SCORE else None)
            or self._past_mixer(branch, node, state)
            or self._past_elementwise(branch, node, state)
        )

    def _past_matrix(
        self, branch: Branch, product: Product, state: State, mask: Tensor | None
    ) -> list[Onward]:
        branch.products.setdefault(product, {})[state] = mask
        self._add_biases(product, state)
        if product.has_window:
            branch.mixers.add("window")
        return [Onward(product.data, state if state in (State.ROUTER, State.SCORE) else State.DEEP)]

    def _past_attention(self, branch: Branch, node: Node) -> list[Onward] | None:
        """A fused kernel, or the product of a softmax and the values."""
        if operands := attention_operands(node):
            branch.attention = node
            branch.values.append(operands[2])
            named = dict(zip(operands, (State.QUERY, State.KEY, State.VALUE), strict=True))
            return [Onward(x, named.get(x, State.SCORE)) for x in node.inputs]
        factors = factors_of(node)
        for weights, values in (factors, factors[::-1]) if factors else ():
            if softmax := self._squashed_by(weights):
                branch.attention = softmax
                branch.values.append(values)
                return [Onward(weights, State.SCORE), Onward(values, State.VALUE)]
        return None

    @staticmethod
    def _past_scores(branch: Branch, node: Node) -> list[Onward] | None:
        """The product of queries and keys, in an attention that is written out."""
        factors, softmax = factors_of(node), branch.attention
        if not factors or not softmax or attention_operands(softmax):
            return None
        is_flipped = softmax.inputs[0].stride[softmax.args.get("dim", -1)] != 1
        query, key = factors[::-1] if is_flipped and min(node.shape[-2:]) > 1 else factors
        named = {query: State.QUERY, key: State.KEY}
        return [Onward(x, named.get(x, State.SCORE)) for x in node.inputs]

    @staticmethod
    def _past_mixer(branch: Branch, node: Node, state: State) -> list[Onward] | None:
        """Anything else that mixes tokens, such as a scan or linear attention."""
        if state in WEIGHING:
            mixes = node.traits.is_scan and state is State.ROUTER
        else:
            is_product = bool(factors_of(node)) and state is not State.DEEP
            mixes = node.traits.is_scan or is_product or bool(attention_operands(node))
        if not mixes:
            return None
        branch.mixers.add("scan")
        return [Onward(operand, State.DEEP) for operand in node.inputs]

    def _past_elementwise(self, branch: Branch, node: Node, state: State) -> list[Onward]:
        branch.is_cut = branch.is_cut or node.traits.cuts
        weigher = self._weights_of(node, state) if state is not State.SCORE else None
        then = State.GATE if state is State.UP and not is_linear(node) else state
        return [Onward(x, State.ROUTER if x is weigher else then, True) for x in node.inputs]

    def _squashed_by(self, node: Node, or_sigmoid: bool = False) -> Node | None:
        """A softmax behind the node, or an exponential that is then divided by something."""
        is_divided = False
        while node.id > self.addition.fork.id and not factors_of(node):
            is_exponential = node.name == "exp" and node.shape[-2:].count(1) == 0
            if node.traits.is_softmax or (is_exponential and is_divided):
                return node
            if or_sigmoid and node.name == "sigmoid":
                return node
            active = node.active_inputs
            is_divided = is_divided or (node.name in ("mul", "div") and len(active) == 2)
            is_through = node.traits.moves or node.traits.guards
            if not active or not (is_through or node.name in ("mul", "div", "topk")):
                break
            node = active[0]
        return None

    def has_hidden_factor(self, branch: Branch) -> bool:
        """Whether a multiplier lies where it is not the whole branch's.

        A factor before a softmax or a sigmoid is a temperature, and leaves the size alone.
        """
        ends = () if branch in self.routers else (branch.last.data, *branch.values)
        counted = {node for end in ends for node, _ in self.steps.line(end, self.addition.fork)}
        names = {node.name for _, node in branch.passed}
        usual = (1, *GELU_FACTORS) if names & {"tanh", "erf", "sigmoid"} else (1,)
        for state, node in branch.passed:
            step = self.steps[node]
            if not step or step.kind != "scale" or step.multiplier or node in counted:
                continue
            is_weight = state in (State.SCORE, State.ROUTER) and self._squashed_by(node, True)
            known = usual if state in FEEDING else (1,)
            is_known = any(math.isclose(abs(step.factor), k, rel_tol=1e-3) for k in known)
            if (state in CARRYING or is_weight) and not is_known:
                return True
        return False


def agreed(values: list[float]) -> float:
    """NaN unless they are one number."""
    is_one = values and all(math.isclose(value, values[0], rel_tol=1e-6) for value in values)
    return values[0] if is_one else math.nan
