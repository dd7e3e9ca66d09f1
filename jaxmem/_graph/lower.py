"""Describes a program to the planner."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence, Set

import jax
import jax.numpy as jnp

from jaxmem._graph import (
    aliases,
    collectives,
    costs,
    cpu,
    cudnn,
    demands,
    gpu,
    launches,
    noise,
    operands,
    order,
    outer,
    phases,
    picks,
    primitives,
    purity,
    rectifiers,
    rows,
    scatters,
    slow_ops,
    splits,
    tile_costs,
    tiles,
)
from jaxmem._graph.bodies import Role, passed_in, roles
from jaxmem._graph.collectives import Collectives
from jaxmem._graph.folding import Tiled
from jaxmem._graph.kernels import Kernel, Kernels
from jaxmem._graph.program import Joined, Joint, Node, Program, Value
from jaxmem._graph.reruns import Reruns
from jaxmem._planner import editions
from jaxmem._planner.graph import Form, Graph, Kind, Nest, Op, Pair, Tiling
from jaxmem._rules import Action

_SMALLEST_COPY = 1024
_WHILE_TRIPS = 8  # Unknown. It only weighs a `while` against the work around it.


@dataclasses.dataclass(frozen=True)
class Lowering:
    rates: costs.Rates
    is_placed: Callable[[Value], bool]
    """Whether it is known how the value is spread over the devices, as a copy of it must."""
    actions: Mapping[Value, Action] = dataclasses.field(default_factory=dict)
    """What the user's rules say."""
    platform: str = ""
    edition: int = editions.LATEST
    program_edition: int = editions.LATEST
    tiling: Tiling = Tiling.NONE

    def step(self, program: Program, donated: Sequence[bool]) -> Graph:
        phase = self._phases(program)
        outputs = collectives.unconstrained(program) if self._knows_collectives else []
        return self._graph(
            program,
            phase if any(phase.values()) else phases.split_at_peak(program),
            resident=[*program.inputs, *program.outputs, *outputs],
            lasting=program.inputs,
            donated=[value for value, given in zip(program.inputs, donated, strict=True) if given],
        )

    def _phases(self, program: Program) -> dict[Node, int]:
        phase, is_recent = phases.phases(program, None), self.program_edition >= editions.PULLBACKS
        return phases.with_each_pullback(phase) if is_recent else phase

    def layer(self, joined: Joined, activations: Sequence[Value]) -> Graph:
        """One layer's two passes. Its other inputs last anyway, as parameters do."""
        lasting = [value for value in joined.body.inputs if value not in activations]
        phase = phases.phases(joined.body, joined.turn)
        return self._graph(joined.body, phase, resident=lasting, lasting=lasting, turn=joined.turn)

    def _nested(self, node: Node, body: Program) -> Graph:
        taken, given = roles(node.eqn)
        unsliced = (Role.WHOLE, Role.CARRY)
        return self._graph(
            body,
            self._phases(body),
            resident=[
                *_with(body.inputs, taken, *unsliced),
                *_with(body.outputs, given, *unsliced),
            ],
            lasting=body.inputs,
            donated=_with(body.inputs, taken, Role.CARRY),
        )

    def _joined(self, joint: Joint, way: Joined) -> Graph:
        body, forward = way.body, roles(joint.forward.eqn)[0]
        taken, given = [role for _, role in passed_in(joint.backward)], roles(joint.backward.eqn)[1]
        phase = phases.phases(body, way.turn)
        unsliced = (Role.WHOLE, Role.CARRY)
        results = _with(body.outputs, given, *unsliced)
        return self._graph(
            body,
            phase,
            resident=[
                *_with(body.inputs, forward, Role.WHOLE),
                *_with(way.turn.outputs, taken, *unsliced),
                *(value for value in results if value.node and phase[value.node]),
            ],
            lasting=_with(body.inputs, forward, Role.WHOLE, Role.SLICE),
            turn=way.turn,
        )

    def _graph(
        self,
        program: Program,
        phase: dict[Node, int],
        *,
        resident: Sequence[Value],
        lasting: Sequence[Value],
        donated: Sequence[Value] = (),
        turn: Node | None = None,
    ) -> Graph:
        knows_scatters = self.edition >= editions.SCATTERS
        if knows_scatters:
            program, phase = scatters.simplify(program, phase)
        if self.platform == "gpu" and self.program_edition >= editions.PICKS:
            program, phase = picks.rename(program, phase)
        if self.edition >= editions.OUTER_PRODUCTS:
            program, phase = aliases.rename(program, phase, outer.renamed)
        if self.platform == "gpu" and self.program_edition >= editions.NOISE:
            program, phase = aliases.rename(program, phase, noise.renamed)
        if self.program_edition >= editions.RECTIFIERS:
            program, phase = rectifiers.rewire(program, phase)
        for tiling in self.tiling:
            program, phase = tiles.fold(
                program,
                phase,
                self.platform,
                self.is_placed,
                self._is_saved,
                tiling,
                self.program_edition,
            )
        knows_splits = self.program_edition >= editions.SPLITS
        if knows_splits:
            program, phase = splits.expand(program, phase)
        cpu_rules = self.platform == "cpu" and self.edition >= editions.CPU_HABITS
        knows_melting = cpu_rules and self.edition >= editions.MELTED
        melted = cpu.melted(program, phase) if knows_melting else {}
        if self.edition < editions.MELTED_OPERANDS:
            melted = dict.fromkeys(melted, 0)
        if self.program_edition >= editions.ORDER:
            program = order.readers_first(program, phase, melted.keys())
        tail = set() if turn else phases.tail(program)
        reruns = Reruns.of(program, phase, self.program_edition)
        copied = self._copied(program, reruns.exact)
        solid = {*program.outputs, *(turn.inputs if turn else ()), *reruns.exact, *copied}
        joins = splits.joins(program) if knows_splits and self.platform == "gpu" else {}
        solid.update(part for parts in joins.values() for part in parts)
        group = {
            node: (phase[node], node in tail, {*map(self.actions.get, node.outputs)})
            for node in program.nodes
        }
        position = {node: at for at, node in enumerate(program.nodes)}
        cancels = self.program_edition >= editions.TRANSPOSES
        kernels = Kernels(program, group, solid, cancels=cancels)

        values = [*program.inputs, *(v for kernel in kernels.kernels for v in kernel.outputs)]
        number = {value: index for index, value in enumerate(values)}
        op_of = {node: at for at, kernel in enumerate(kernels.kernels) for node in kernel.nodes}

        def numbers(these: Iterable[Value]) -> tuple[int, ...]:
            return tuple(number[value] for value in kernels.bases(these))

        ops, pairs, nests = [], [], []
        brings = reruns.brings(op_of)
        tied = reruns.tied(kernels, op_of, self._settled(kernels, phase))
        melted = {value: nbytes for value, nbytes in melted.items() if value in number}
        knows_rows = self.platform == "gpu" and self.edition >= editions.ROW_STATISTICS
        statistics = rows.statistics(program.nodes) if knows_rows else {}
        slow = slow_ops.flops(program) if cpu_rules and self.edition >= editions.SLOW_OPS else {}
        knows_cudnn = self.platform == "gpu" and self.program_edition >= editions.CUDNN
        traffic = Collectives.of(program, tail) if self._knows_collectives else Collectives()
        for at, kernel in enumerate(kernels.kernels):
            node, inputs = kernel.nodes[0], kernels.inputs(kernel)
            arithmetic = 0.0 if node is turn else costs.arithmetic(kernel.nodes, self.rates, slow)
            sent = sum(traffic.sent.get(member, 0) for member in kernel.nodes)
            arithmetic += sent / self.rates.collective_bytes
            kind = max(primitives.kind(member) for member in kernel.nodes)
            if kind == Kind.REDUCE and kernel.outputs[0] in statistics:
                kind = Kind.DEAR
            # A scatter's result is its operand, laid out.
            scatters_in = knows_scatters and primitives.is_scatter(node)
            laid_out = _workspace(node, kernels, int(scatters_in)) if kind == Kind.HEAVY else 0
            laid_out += cpu.random_workspace(node) if knows_melting else 0
            laid_out += cudnn.workspace(node) if knows_cudnn else 0
            laid_out += traffic.buffers.get(node, 0)
            ends_sum = cpu_rules and phase[node] > 0 and cpu.sums_columns(kernel.nodes[-1])
            ops.append(
                Op(
                    numbers(inputs),
                    numbers(kernel.outputs),
                    kind,
                    0.0 if node is turn else self._seconds(kernel, inputs, arithmetic),
                    phase[node],
                    flops=costs.matmul_flops(node),
                    least_seconds=0 if self._is_timed_by_body(node) else arithmetic,
                    workspace=max(laid_out, cpu.workspace(kernel) if cpu_rules else 0),
                    pure=not purity.has_effect(node.eqn),
                    repeatable=reruns.allows(kernel) and node not in tail,
                    tail=node in tail,
                    closes=ends_sum or not copied.isdisjoint(kernel.outputs),
                    opens=not joins.keys().isdisjoint(kernel.nodes),
                    overwrites=scatters_in and bool(kernels.bases(node.inputs[:1])),
                    brings=tuple(brings.get(at, ())),
                    is_tied=at in tied or noise.is_in(kernel) or sent > 0,
                    label=position[kernel.nodes[-1]],
                    source=kernel,
                )
            )
            if isinstance(node, Tiled):
                ops[-1] = tile_costs.priced(ops[-1], node, self._inside_tiles, self.rates)
            elif node.joint and node is node.joint.forward:
                pairs.append(self._pair(node.joint, op_of, numbers))
            elif node.bodies:
                trips = node.eqn.params.get("length", _WHILE_TRIPS if node.name == "while" else 1)
                nests.append(Nest(at, tuple(self._nested(node, b) for b in node.bodies), trips))
        unfused = cpu.unfused(program.nodes) if cpu_rules else set()
        unfused.update(value for node in traffic.sent for value in node.outputs)
        unsummed = number.keys() & traffic.unsummed if self.platform == "gpu" else set()
        reshaped = cpu.reshaped(kernels.kernels if cpu_rules else ())
        prices_chunks = cpu_rules and self.edition >= editions.CHUNKS
        wide = self._matrices(program, copied)
        has_epilogues = self.platform == "gpu" and self.edition >= editions.EPILOGUES
        epilogues = gpu.epilogues(kernels.kernels, wide, of_convolutions=knows_cudnn)
        has_sections = self.platform == "gpu" and self.edition >= editions.SECTIONS
        fuses_norms = self.platform == "gpu" and self.program_edition >= editions.NORMS
        graph = Graph(
            ops,
            [melted.get(value, value.nbytes) for value in values],
            numbers(program.inputs),
            numbers(program.outputs),
            frozenset(numbers(filter(self._is_movable, values))) - {*numbers([*lasting, *melted])},
            resident=frozenset(numbers(resident)),
            lasting=frozenset(numbers(lasting)),
            donated=frozenset(numbers(donated)),
            unfused=frozenset(number[value] for value in unfused & number.keys()),
            intact=frozenset(numbers(reshaped)),
            copied=frozenset(numbers(copied)),
            melted=frozenset(numbers(melted)),
            unsummed=frozenset(number[value] for value in unsummed),
            trailing=frozenset(number[value] for value in number.keys() & traffic.trailing),
            forms={number[v]: form for v, form in self._forms(values, wide).items() if v in number},
            epilogues=frozenset(epilogues if has_epilogues else ()),
            row_bytes={number[v]: nbytes for v, nbytes in statistics.items() if v in number},
            turn=op_of[turn] if turn else None,
            pairs=tuple(pairs),
            nests=tuple(nests),
            byte_seconds=1 / self.rates.memory_bytes,
            overlap_seconds=traffic.overlapped / self.rates.collective_bytes * has_sections,
            cache_bytes=cpu.CACHE_BYTES * prices_chunks,
            trip_seconds=cpu.TRIP_OPS * self.rates.op_seconds * prices_chunks,
            spot_bytes=cpu.SPOT_BYTES * (cpu_rules and self.edition >= editions.SPOT_COPIES),
            on_cpu=self.platform == "cpu",
            joins_stages=has_sections and not any(map(primitives.is_in_flight, values)),
            fuses_freely=self._fuses_freely,
            spares_branches=self.program_edition >= editions.BRANCHES,
            finishes_functions=self.program_edition >= editions.LAST_STEPS,
            wide_floats=frozenset(number[v] for v in values if fuses_norms and _is_wide_float(v)),
            fuses_norms=fuses_norms,
            own_tiling=tiles.kinds(program),
            edition=self.edition,
            values=values,
        )
        return demands.impose(graph, self.actions)

    def _is_saved(self, value: Value) -> bool:
        return self.actions.get(value) in (Action.KEEP, Action.OFFLOAD)

    def _inside_tiles(self, program: Program, phase: dict[Node, int]) -> Graph:
        plain = dataclasses.replace(self, actions={}, tiling=Tiling.NONE)
        return plain._graph(program, phase, resident=(), lasting=program.inputs)

    def _settled(self, kernels: Kernels, phase: Mapping[Node, int]) -> set[int]:
        """The ops that have just one rerun if they follow a rounding or are compared."""
        if self.platform != "cpu":
            return set()
        if self.program_edition < editions.FOLLOWERS:
            return set(range(len(kernels.kernels)))
        return cpu.written_out(kernels, phase)

    def _copied(self, program: Program, compared: Set[Value]) -> set[Value]:
        """A copy stands in for its source, unless a rule saves that or it is compared exactly."""
        is_recent = self.program_edition >= editions.LOOP_OPERANDS
        return {
            view
            for view in (operands.copied(program.nodes) if is_recent else ())
            if (source := primitives.base(view)) not in compared
            and self.actions.get(source) not in (Action.KEEP, Action.OFFLOAD)
        }

    @property
    def _knows_collectives(self) -> bool:
        return self.program_edition >= editions.COLLECTIVES

    @property
    def _fuses_freely(self) -> bool:
        is_recent = self.program_edition >= editions.FUSIONS and self.edition > editions.FIRST
        return self.platform == "gpu" and is_recent

    def _matrices(self, program: Program, copied: Iterable[Value]) -> dict[Value, Form]:
        found = cpu.matrices(copied) if self.platform == "cpu" else {}
        if self.platform == "gpu" and self.edition >= editions.MATRICES:
            found = gpu.matrices(program.nodes, batched=self.program_edition >= editions.BATCHES)
        return {v: form for v, form in found.items() if v.node and self.is_placed(v)}

    def _forms(self, values: Iterable[Value], wide: dict[Value, Form]) -> dict[Value, Form]:
        if self.platform != "gpu" or self.program_edition < editions.BATCHES:
            return wide
        made = (v for v in values if v.node and v.is_array and self.is_placed(v))
        return gpu.without_unit_axes(made, wide)

    def _seconds(self, kernel: Kernel, inputs: Sequence[Value], arithmetic: float) -> float:
        first = kernel.nodes[0]
        is_excerpt = first.name in ("gather", "slice", "dynamic_slice")  # Reads only what it gives.
        read = [v for v in inputs if not (is_excerpt and v is first.inputs[0])]
        return costs.seconds(arithmetic, [*read, *kernel.outputs], self.rates)

    def _is_timed_by_body(self, node: Node) -> bool:
        return bool(node.bodies or node.joint) and self.edition >= editions.LOOP_TIMES

    def _pair(
        self,
        joint: Joint,
        op_of: dict[Node, int],
        numbers: Callable[[Iterable[Value]], tuple[int, ...]],
    ) -> Pair:
        forward, taken = joint.forward, roles(joint.forward.eqn)[0]
        length = forward.eqn.params.get("length", 1)
        bodies = tuple(self._joined(joint, way) for way in joint.ways)
        if length > 1 and self.edition >= editions.LAUNCHES:
            bodies = tuple(launches.priced(body, self.rates) for body in bodies)
        if length > 1 and self.platform == "cpu" and self.edition >= editions.STACK_COPIES:
            bodies = tuple(dataclasses.replace(body, hot_bytes=cpu.HOT_BYTES) for body in bodies)
        if length > 1 and self.program_edition >= editions.SLICES:
            bodies = tuple(map(_slicing, bodies))
        return Pair(
            op_of[forward],
            op_of[joint.backward],
            numbers(forward.outputs[-1:])[0],
            bodies,
            length,
            sum(value.nbytes for value in _with(joint.ways[0].body.inputs, taken, Role.CARRY)),
            {at: numbers([v]) for at, v in enumerate(forward.operands) if taken[at] != Role.CARRY},
            is_choice=forward.name == "cond",
            unroll=launches.unroll(forward),
        )

    def _is_movable(self, value: Value) -> bool:
        if value.nbytes < _SMALLEST_COPY or jnp.issubdtype(value.aval.dtype, jax.dtypes.extended):
            return False
        # XLA packs smaller elements in its own way.
        whole_bytes = value.aval.dtype == bool or jax.dtypes.itemsize_bits(value.aval.dtype) >= 8
        return whole_bytes and self.is_placed(value) and not primitives.is_in_flight(value)


def _is_wide_float(value: Value) -> bool:
    return primitives.is_float(value) and value.aval.dtype.itemsize >= 4


def _with(values: Sequence[Value], their: Sequence[Role], *wanted: Role) -> list[Value]:
    return [value for value, role in zip(values, their, strict=True) if role in wanted]


def _slicing(body: Graph) -> Graph:
    """A scan's body, with the inputs and outputs that are rows of its stacks."""
    assert body.turn is not None
    passed_on = {*body.ops[body.turn].inputs, *body.outputs}
    sliced = body.lasting - body.resident - passed_on
    stacked = frozenset(body.outputs) - body.resident
    return dataclasses.replace(body, sliced=sliced, stacked=stacked)


def _workspace(node: Node, kernels: Kernels, first: int) -> int:
    """The views that a heavy op needs laid out in memory, from its `first` operand on."""
    total = 0
    for value in node.inputs[first:] if not (node.bodies or node.joint) else ():
        view = value
        while kernels.is_view(view) and view.node and view.node.name in ("reshape", "squeeze"):
            view = view.node.inputs[0]
        is_matrix_transpose = view.node and view.node.name == "transpose" and len(view.shape) == 2
        if kernels.is_view(view) and not is_matrix_transpose:
            total += value.nbytes
    return total
