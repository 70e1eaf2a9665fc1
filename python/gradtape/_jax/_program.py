"""A jaxpr as a graph, and as steps that can be run one by one."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jax.extend.core import Literal

from gradtape._arrays._graph import BACKWARD, FORWARD, Graph, Node, Port, ancestors
from gradtape._arrays._memory import is_float
from gradtape._jax import _places
from gradtape._jax._places import Place
from gradtape._jax._primitives import meaning_of

CALLS = {
    "jit": "jaxpr",
    "pjit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "core_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "shard_map": "jaxpr",
}
"""Each with the parameter that has its body."""
_CLOSED = {"io_callback": "it calls back into Python with effects", "get": "it reads or writes a mutable array"}
_CLOSED["shard_map"] = "it has a shard_map or a pmap"
_CLOSED |= dict.fromkeys(["swap", "addupdate"], _CLOSED["get"])
_SINGULAR = ("sqrt", "rsqrt", "pow", "log", "log1p", "acos", "asin", "atanh", "acosh", "atan2", "div")
"""Of the equations of one call, such as `jnp.linalg.norm`, these are the likeliest to have a derivative go wrong."""
_ARITHMETIC: dict[str, tuple[str | int, ...]] = {name: (name, 0, 1) for name in ("add", "sub", "mul", "div")}
_ARITHMETIC |= {"neg": ("neg", 0), "convert_element_type": ("same", 0), "sharding_constraint": ("same", 0)}


@dataclass
class Block:
    jaxpr: Any
    consts: Sequence[Any]
    equations: list["Equation"] = field(default_factory=list)


@dataclass
class Equation:
    own: Any
    node: Node
    bodies: list[Block]
    last_uses: list[Any] = field(default_factory=list)


def _bytes(variable: Any) -> int:
    return int(
        math.prod(getattr(variable.aval, "shape", ())) * getattr(getattr(variable.aval, "dtype", None), "itemsize", 0)
    )


def _ports(nodes: Sequence[Node], variables: Sequence[Any], names: Sequence[str] | None) -> list[Port]:
    """A name is a path into the arguments or the result, as in `params['dense'].kernel`."""
    names = names if names is not None and len(names) == len(nodes) else [""] * len(nodes)
    kinds = ((getattr(it.aval, "shape", None), getattr(it.aval, "dtype", None)) for it in variables)
    paths = (tuple(re.findall(r"[^\[\]'\".<>]+", name.replace("flat index ", ""))) for name in names)
    return list(map(Port, nodes, kinds, paths))


class Program:
    """It does not hold the closed jaxpr, by which it is cached."""

    def __init__(self, closed: Any) -> None:
        jaxpr, facts = closed.jaxpr, closed.jaxpr.debug_info
        self.closed: str | None = None
        self.has_effects = bool(jaxpr.effects)
        self.is_of_program = not _places.is_plumbing(facts.func_filename or "") or "keras" in facts.func_filename
        self._nodes: list[Node] = []
        self._places: dict[Node, Place] = {}
        inputs = [self._port() for _ in jaxpr.invars]
        self.block, outputs = self._block(closed, inputs, Place())
        self._find_derivatives(outputs)
        ports = _ports(inputs, jaxpr.invars, facts.arg_names), _ports(outputs, jaxpr.outvars, facts.result_paths)
        self.graph = Graph(self._nodes, *ports)
        self.loss = self._find_loss(jaxpr.outvars)
        others = [at for at in range(len(outputs)) if at != self.loss]
        self.updates = functools.cache(functools.partial(self.graph.updates, others))
        gradients = self.graph.gradients(self.updates(0)) if self.graph.has_backward else []
        # A number that is computed from the gradients, such as their norm, is not the gradient of a scalar weight.
        self.gradients = [
            (old, at)
            for old, at in gradients
            if jaxpr.outvars[at].aval.shape or outputs[at].name is None or outputs[at].phase == BACKWARD
        ]

    def _port(self, *inputs: Node) -> Node:
        self._nodes.append(node := Node(None, list(inputs)))
        return node

    def _block(self, closed: Any, inputs: Sequence[Node], outer: Place) -> tuple[Block, list[Node]]:
        jaxpr = getattr(closed, "jaxpr", closed)
        block, makers = Block(jaxpr, getattr(closed, "consts", ())), dict(zip(jaxpr.invars, inputs, strict=True))
        readers: dict[Any, Equation] = {}

        def maker(variable: Any) -> Node:
            if not isinstance(variable, Literal):
                return makers.get(variable) or Node(None)
            is_number = not variable.aval.shape and is_float(variable.aval.dtype)
            return Node(None, constant=float(variable.val) if is_number else None)

        for own in jaxpr.eqns:
            equation, outputs = self._equation(
                own, [maker(it) for it in own.invars], _places.of(own.source_info).inside(outer)
            )
            makers.update(zip(own.outvars, outputs, strict=True))
            readers |= {it: equation for it in (*own.invars, *own.outvars) if not isinstance(it, Literal)}
            block.equations.append(equation)
        results = {it for it in jaxpr.outvars if not isinstance(it, Literal)}
        for variable, equation in readers.items():
            equation.last_uses += [] if variable in results else [variable]
        return block, [maker(it) for it in jaxpr.outvars]

    def _loop(
        self, body: Any, before: Sequence[Node], carried: Sequence[Node], after: Sequence[Node], place: Place
    ) -> tuple[Block, list[Node]]:
        ports = [self._port(node) for node in carried]
        block, outputs = self._block(body, [*before, *ports, *after], place)
        for port, output in zip(ports, outputs, strict=False):
            port.inputs.append(output)
        return block, outputs

    def _equation(self, own: Any, inputs: list[Node], place: Place) -> tuple[Equation, list[Node]]:
        name, params = own.primitive.name, own.params
        self.closed = self.closed or _CLOSED.get(name)
        phase = BACKWARD if place.is_transposed else FORWARD
        node = Node(
            f"jax.{name}", inputs, place.frames(), place.path, phase, meaning_of(name), None, place.is_recomputed
        )
        if name in CALLS:
            body, outputs = self._block(params[CALLS[name]], inputs, place)
            return Equation(own, node, [body]), outputs
        if name == "scan":
            first, end = params["num_consts"], params["num_consts"] + params["num_carry"]
            body, outputs = self._loop(params["jaxpr"], inputs[:first], inputs[first:end], inputs[end:], place)
            return Equation(own, node, [body]), outputs
        if name == "while":
            first, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
            body, outputs = self._loop(params["body_jaxpr"], inputs[first:end], inputs[end:], [], place)
            return Equation(
                own, node, [self._block(params["cond_jaxpr"], inputs[:first] + outputs, place)[0], body]
            ), outputs
        if name == "cond":
            bodies, each = zip(*(self._block(branch, inputs[1:], place) for branch in params["branches"]), strict=True)
            return Equation(own, node, list(bodies)), [
                self._port(inputs[0], *outputs) for outputs in zip(*each, strict=True)
            ]
        node.bytes = sum(map(_bytes, own.outvars))
        # Optax takes a first moment as the gradient to the power of 1.
        node.arithmetic = ("same", 0) if (name, params.get("y")) == ("integer_pow", 1) else _ARITHMETIC.get(name, ())
        self._nodes.append(node)
        self._places[node] = place
        return Equation(own, node, []), [node] * len(own.outvars)

    def _find_derivatives(self, outputs: Sequence[Node]) -> None:
        """JAX computes a derivative's factors beside the forward op, and all of them have that op's place."""
        read = {source for node in self._nodes for source in node.inputs}
        ends = [*outputs, *(node for node in self._nodes if node not in read)]
        forward = ancestors(ends, lambda node: node.phase == FORWARD)
        # A loop's counter that nothing else reads leads to no end, and is no part of a derivative either.
        backward = ancestors([node for node in self._nodes if node.phase == BACKWARD], lambda _: True)
        primals: dict[Any, Node] = {}
        for node, place in self._places.items():
            if node not in forward and node in backward:
                node.phase = BACKWARD
            elif (known := primals.get(place.calls)) is None or str(known.name).removeprefix("jax.") not in _SINGULAR:
                primals[place.calls] = node
        for node, place in self._places.items():
            if node.phase == BACKWARD and not node.is_recomputed:
                node.forward = primals.get(place.calls)

    def _find_loss(self, variables: Sequence[Any]) -> int | None:
        """The last number that is computed under the derivative, if it is an output. Or else the output `loss`."""
        order = {node: at for at, node in enumerate(self._nodes)}
        numbers = (
            at for at, it in enumerate(variables) if getattr(it.aval, "shape", None) == () and is_float(it.aval.dtype)
        )
        nodes = {at: self.graph.outputs[at].node for at in numbers}
        own = [
            at
            for at, node in nodes.items()
            if node.phase == FORWARD and self._places.get(node, Place()).is_differentiated
        ]
        named = (at for at, node in nodes.items() if self._is_loss_computed_again(at) and node.phase == FORWARD)
        return max(own, key=lambda at: order[nodes[at]], default=next(named, None))

    def _is_loss_computed_again(self, output: int) -> bool:
        """One that reads a number which the call was given may be a running mean."""
        port = self.graph.outputs[output]
        if not self.graph.has_backward or port.path[-1:] != ("loss",):
            return False
        totals = {it.node for it in self.graph.inputs if it.kind == port.kind}
        return totals.isdisjoint(ancestors([port.node], lambda _: True))
