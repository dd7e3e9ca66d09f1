"""The ops that run in another form, which gives the same values in less memory or time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem import _compat
from jaxmem._graph.flatten import Context, Flattener, fresh_inputs
from jaxmem._graph.program import Node, Value
from jaxmem._planner import editions
from jaxmem._rewrite import constants, convolutions, groups, indices, matmuls, pooling, wide_pools
from jaxmem._rewrite.replay import Scope, bind

Substitute = Callable[[Node, Sequence[Any]], Sequence[Any]]

_FORMS = {
    "cpu": (
        (editions.SUBSTITUTES, matmuls),
        (editions.SUBSTITUTES, pooling),
        (editions.WIDE_POOLS, wide_pools),
        (editions.GROUPS, groups),
        (editions.INDICES, indices),
        (editions.CONVOLUTIONS, convolutions),
    ),
    "gpu": ((editions.GPU_POOLS, pooling), (editions.WIDE_POOLS, wide_pools)),
}
"""With the edition in which each came in. The first that applies is taken."""


def on_any_device(node: Node) -> Substitute | None:
    return constants.run if constants.applies(node) else None


def find(
    node: Node, platform: str, is_placed: Callable[[Value], bool], edition: int
) -> Substitute | None:
    if edition >= editions.CONSTANTS and (found := on_any_device(node)):
        return found
    is_recent = edition >= editions.UNIT_POOLS and platform in _FORMS
    if is_recent and pooling.only_strides(node) and all(map(is_placed, node.inputs)):
        return pooling.run
    for since, form in _FORMS.get(platform, ()):
        if edition >= since and form.applies(node):
            suits_any_sharding = form in (indices, convolutions)
            if suits_any_sharding or all(map(is_placed, node.inputs)):
                return form.run
    return None


def body(
    scan: Node, substitute: Callable[[Node], Substitute | None] | None
) -> Callable[..., Sequence[Any]]:
    """The scan's body as it was written, but for the form of its convolutions."""
    jaxpr, flattener = scan.eqn.params["jaxpr"], Flattener()
    inputs = fresh_inputs(jaxpr)
    outputs = flattener.inline(jaxpr, inputs, Context.inside(scan)) if substitute else []
    forms = {
        node: form
        for node in flattener.nodes
        if substitute and node.name == "conv_general_dilated" and (form := substitute(node))
    }
    if not forms:
        return functools.partial(jax.core.eval_jaxpr, *_compat.open_jaxpr(jaxpr))

    def run(*operands: Any) -> list[Any]:
        scope = Scope(zip(inputs, operands, strict=True))
        for node in flattener.nodes:
            results = forms.get(node, bind)(node, scope.read(node.inputs))
            scope.update(zip(node.outputs, results, strict=True))
        return scope.read(outputs)

    return run
