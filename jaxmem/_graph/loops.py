"""Builds a step's program, with the bodies of its loops and branches."""

import dataclasses
from collections.abc import Container
from typing import Any

from jax.extend import core
from jax.interpreters import partial_eval

from jaxmem import _compat
from jaxmem._graph import masks, numbers, pairs, purity, repeats, shifts, tangles
from jaxmem._graph.bodies import jaxprs
from jaxmem._graph.flatten import Context, Flattener, fresh_inputs, tidy
from jaxmem._graph.program import Joined, Program
from jaxmem._planner import editions


def build(jaxpr: Any, edition: int = editions.LATEST) -> Program:
    """The program of a whole step."""
    opened, consts = _compat.open_jaxpr(jaxpr)
    # Loops must have no dead results: a store whose fetch JAX dropped would never be claimed.
    pruned, _ = partial_eval.dce_jaxpr(opened, [True] * len(opened.outvars), instantiate=True)
    is_recent = edition >= editions.PROGRAMS
    builder = _Builder(
        joins_conds=is_recent,
        hands_over=is_recent,
        repeats_kernels=edition >= editions.KERNELS,
        mask_reach=masks.reach(edition),
        gradients_first=edition >= editions.PARTNERS,
        parts_pullbacks=edition >= editions.PULLBACKS,
        sinks_masks=edition >= editions.LIFTED_MASKS,
        crops_masks=edition >= editions.CROPS,
    )
    program = builder.body(core.ClosedJaxpr(pruned, list(consts)), Context())
    numbers.mark(program)
    for part in list(program.walk()) if edition >= editions.SHIFTS else ():
        shifts.move(part)
    return program


def depends_on_edition(program: Program) -> bool:
    """Whether an earlier edition may build another program than this one of the latest."""
    nodes = (node for part in program.walk() for node in part.nodes)
    return any(node.name in ("cond", pairs.hand_over_p.name) for node in nodes)


def has_kernels(program: Program) -> bool:
    """Whether it has one that the editions before `KERNELS` took for an effect."""
    nodes = (node for part in program.walk() for node in part.nodes)
    return any(node.is_function and purity.has_own_refs(node.eqn) for node in nodes)


def has_masks(program: Program) -> bool:
    """Whether it may have one that an edition before `MAPPED_MASKS` broadcasts any earlier."""
    nodes = [node for part in program.walk() for node in part.nodes]
    spread = {node for node in nodes if node.name == "broadcast_in_dim"}
    is_twice_spread = any(node.inputs[0].node in spread for node in spread)
    return is_twice_spread or any(masks.combines(node.eqn) for node in nodes)


def has_three_joinable(jaxpr: Any) -> bool:
    """With fewer ops that can be in a pair, `PARTNERS` and `PULLBACKS` build no other program."""
    eqns = _compat.all_equations(_compat.open_jaxpr(jaxpr)[0].eqns)
    return sum(eqn.primitive.name in pairs.KINDS for eqn in eqns) >= 3


def join_passes(forward: Any, backward: Any, results: int) -> Joined:
    """`forward` gives `results` outputs and then what it saves, which `backward` takes first."""
    flattener, inputs = Flattener(), fresh_inputs(forward)
    returned = flattener.inline(forward, inputs, Context())
    saved = returned[results:]
    operands = fresh_inputs(backward)[len(saved) :]
    turn = pairs.add_turn(flattener, returned[:results], operands)
    outputs = flattener.inline(backward, saved + operands, Context(level=1))
    # The user may still `vmap` this. Every branch of a `cond` then runs, and would run its copies.
    builder = _Builder(joins_conds=False, hands_over=True)
    joined = builder.joined(Joined(Program(inputs, flattener.nodes, outputs), turn))
    numbers.mark(joined.body)
    return joined


@dataclasses.dataclass(frozen=True)
class _Builder:
    joins_conds: bool
    hands_over: bool
    repeats_kernels: bool = True
    mask_reach: int = 0
    gradients_first: bool = True
    parts_pullbacks: bool = False
    sinks_masks: bool = False
    crops_masks: bool = False

    def flattener(self, *, unrolls: bool = False, unmerged: Container[str] = ()) -> Flattener:
        return Flattener(
            unrolls=unrolls,
            unmerged=unmerged,
            marks_carries=self.parts_pullbacks,
            merges_conds=self.joins_conds,
            repeats_kernels=self.repeats_kernels,
            mask_reach=self.mask_reach,
            sinks_masks=self.sinks_masks,
            crops_masks=self.crops_masks,
        )

    def body(self, jaxpr: Any, context: Context) -> Program:
        flattener, inputs = self.flattener(), fresh_inputs(jaxpr)
        outputs = flattener.inline(jaxpr, inputs, context)
        scans = [node for node in flattener.nodes if node.name == "scan"]
        shared = tangles.sharing(flattener.nodes) if self.parts_pullbacks else []
        unrolls = tangles.is_a_short_second_derivative(scans)
        unrolls |= "scan" in shared and tangles.can_unroll(scans)
        if unrolls or shared:
            # Two gradients of one function each have a forward op, unless the two are merged.
            flattener = self.flattener(unrolls=unrolls, unmerged=shared)
            outputs = flattener.inline(jaxpr, inputs, context)
        return self.opened(Program(inputs, flattener.nodes, outputs))

    def joined(self, joined: Joined) -> Joined:
        joined = Joined(self.opened(joined.body), joined.turn)
        return pairs.handing_over(joined) if self.hands_over else joined

    def opened(self, program: Program) -> Program:
        program = repeats.merge(tidy(program))
        uses = program.uses()
        kinds = [kind for kind in pairs.KINDS if kind != "cond" or self.joins_conds]
        joinable = [node for node in program.nodes if node.name in kinds and jaxprs(node)]
        # A smoother runs back over a filter's outputs as a gradient would. Joined with each other,
        # neither could drop what it saves for its own.
        for in_any_pass in (False, True) if self.gradients_first else (True,):
            for node in joinable:
                if not node.joint and (forward := pairs.partner(node, in_any_pass=in_any_pass)):
                    pairs.join(forward, node, uses, self.joined, self.flattener)
        for node in program.nodes:
            if node.joint is None:
                node.bodies = tuple(self.body(b, Context.inside(node)) for b in jaxprs(node))
        return program
