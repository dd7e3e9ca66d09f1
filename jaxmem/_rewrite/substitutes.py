"""The ops that run in another form, which gives the same values in less memory or time."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from jaxmem import _compat
from jaxmem._graph.flatten import Context, Flattener, fresh_inputs
from jaxmem._graph.program import Node, Value
from jaxmem._planner import editions
from jaxmem._rewrite import constants, convolutions, groups, indices, matmuls, pooling, wide_pools
from jaxmem._rewrite.replay import Scope, bind

Substitute = Callable[[Node, Sequence[Any]], Sequence[Any]]


class _Form(NamedTuple):
    since: int
    """The edition in which it came in."""
    applies: Callable[[Node], bool]
    run: Substitute
    suits_any_sharding: bool = False


_FORMS = {
    "cpu": (
        _Form(editions.SUBSTITUTES, matmuls.applies, matmuls.run),
        _Form(editions.SUBSTITUTES, pooling.applies, pooling.run),
        _Form(editions.UNIT_POOLS, pooling.only_strides, pooling.run),
        _Form(editions.WIDE_POOLS, wide_pools.applies, wide_pools.run),
        _Form(editions.GROUPS, groups.applies, groups.run),
        _Form(editions.INDICES, indices.applies, indices.run, suits_any_sharding=True),
        _Form(
            editions.CONVOLUTIONS, convolutions.applies, convolutions.run, suits_any_sharding=True
        ),
    ),
    "gpu": (
        _Form(editions.GPU_POOLS, pooling.applies, pooling.run),
        _Form(editions.UNIT_POOLS, pooling.only_strides, pooling.run),
        _Form(editions.WIDE_POOLS, wide_pools.applies, wide_pools.run),
    ),
}
"""The first that applies is taken."""


def on_any_device(node: Node) -> Substitute | None:
    return constants.run if constants.applies(node) else None


def find(
    node: Node, platform: str, is_placed: Callable[[Value], bool], edition: int
) -> Substitute | None:
    if edition >= editions.CONSTANTS and (found := on_any_device(node)):
        return found
    for form in _FORMS.get(platform, ()):
        applies = edition >= form.since and form.applies(node)
        if applies and (form.suits_any_sharding or all(map(is_placed, node.inputs))):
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
