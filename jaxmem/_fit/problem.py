"""A step traced for one set of argument types, and the compiling of its plans."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jaxmem import _compat
from jaxmem._device.targets import Target
from jaxmem._fit import host_arguments, placement
from jaxmem._fit.call import Call, adapted_function
from jaxmem._fit.step import Step
from jaxmem._graph import costs, crops, lifted_masks, loops, selection, shardings, shifts
from jaxmem._graph.lower import Lowering
from jaxmem._graph.program import Program, Value
from jaxmem._planner import editions
from jaxmem._planner.graph import Graph, Tiling
from jaxmem._planner.plans import GraphPlan
from jaxmem._report.plan import Memory
from jaxmem._rewrite import audit, probe, substitutes
from jaxmem._rewrite.emit import emit
from jaxmem._rules import Rule
from jaxmem._state import mixed_meshes
from jaxmem._transfer import agreement
from jaxmem._transfer.barrier import barrier
from jaxmem._transfer.routes import EngineRoute, Route


@dataclasses.dataclass(frozen=True)
class Executable:
    traced: jax.stages.Traced
    compiled: jax.stages.Compiled
    memory: Memory
    plan: GraphPlan | None = None
    """None for the step as it was written."""
    engine_bytes: int = 0


def is_out_of_memory(error: BaseException) -> bool:
    text = str(error)
    is_jax = isinstance(error, jax.errors.JaxRuntimeError)
    return is_jax and ("RESOURCE_EXHAUSTED" in text or "Out of memory" in text)


class Problem:
    def __init__(self, step: Step, call: Call, target: Target | None) -> None:
        self._function, self._options = adapted_function(step), dict(step.options)
        if call.objects and "out_shardings" in self._options:
            self._options["out_shardings"] = self._options["out_shardings"], None
        self.target = target
        self._mesh: Mesh | None = None
        self._structures: dict[int, Program] = {}
        self._placed: list[Program] = []  # Those whose values have their shardings.
        # Only types are kept, so that planning holds no array alive.
        self.call = dataclasses.replace(host_arguments.placed(call).map(_abstract), objects=[])
        if target is not None:
            self._move_to(target)
        self._function = host_arguments.typed(self._function, self.call)
        with self.context():
            self.traced = self._trace(self._function, self._options)

    def _move_to(self, target: Target) -> None:
        meshes = [s.mesh for s in self._given_shardings() if isinstance(s, NamedSharding)]
        if not (ambient := jax.sharding.get_abstract_mesh()).empty:
            self._mesh = target.mesh(ambient)
        mesh = self._mesh or (target.mesh(meshes[0]) if meshes else None)
        if mesh is None and target.count > 1:
            raise ValueError(
                f"The target has {target.count} cards, but no argument is sharded over a mesh."
            )
        for key in {"in_shardings", "out_shardings"} & self._options.keys():
            self._options[key] = jax.tree.map(
                lambda s: target.sharding(s, mesh) if isinstance(s, jax.sharding.Sharding) else s,
                self._options[key],
            )

        def moved(leaf: Any) -> Any:
            if leaf.sharding is None and "in_shardings" in self._options:
                return leaf
            return leaf.update(sharding=target.sharding(leaf.sharding, mesh))

        self.call = self.call.map(moved)

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with jax.set_mesh(self._mesh) if self._mesh else contextlib.nullcontext():
            yield

    def _trace(self, function: Callable[..., Any], options: dict[str, Any]) -> jax.stages.Traced:
        return jax.jit(function, **options).trace(*self.call.args, **self.call.kwargs)

    @functools.cached_property
    def plain(self) -> Executable | None:
        """The step under `jax.jit`. None if it is too large to compile, as it can be for a TPU."""
        try:
            plain = self._compile(self.traced)
            mended = mixed_meshes.out_shardings(self.traced, plain.compiled)
            if mended is None:
                return plain
            with self.context():
                traced = self._trace(self._function, self._options | {"out_shardings": mended})
            return self._compile(traced)
        except jax.errors.JaxRuntimeError as error:
            if is_out_of_memory(error):
                return None
            raise

    def _given_shardings(self) -> list[Any]:
        placed = [leaf.sharding for leaf in jax.tree.leaves(self.call.trees())]
        placed += [self._options.get(f"{side}_shardings") for side in ("in", "out")]
        return [s for s in jax.tree.leaves(placed) if isinstance(s, jax.sharding.Sharding)]

    @functools.cached_property
    def _given_mesh(self) -> Mesh | None:
        meshes = [s.mesh for s in self._given_shardings() if isinstance(s, NamedSharding)]
        return next((mesh for mesh in meshes if isinstance(mesh, Mesh)), None)

    @functools.cached_property
    def likely_devices(self) -> list[Any]:
        """Those that the arguments show. Only a compile shows a mesh that the step closes over."""
        default = jax.default_device.value
        fallback = (
            jax.local_devices(backend=default) if isinstance(default, str | None) else [default]
        )
        return _devices_of(self._given_shardings()) or fallback[:1]

    @functools.cached_property
    def devices(self) -> list[Any]:
        if self.plain is None:
            return self.likely_devices
        placed = [self.plain.compiled.input_shardings, self._output_shardings]
        return _devices_of(jax.tree.leaves(placed)) or self.likely_devices

    @property
    def devices_per_process(self) -> int:
        return max(collections.Counter(device.process_index for device in self.devices).values())

    @functools.cached_property
    def _output_shardings(self) -> Any:
        return self.plain and _compat.output_shardings(self.plain.compiled)

    @functools.cached_property
    def _jaxpr(self) -> Any:
        return self.traced.jaxpr if self._has_unreduced_ends else self.traced.lojax.jaxpr

    @functools.cached_property
    def _has_unreduced_ends(self) -> bool:
        """JAX 0.12 lowers such an argument or result to another type: a stack of its parts."""
        ends = (*self.traced.jaxpr.in_avals, *self.traced.jaxpr.out_avals)
        return any(a.sharding.spec.unreduced for a in ends if isinstance(a, jax.core.ShapedArray))

    def structure(self, edition: int = editions.LATEST) -> Program:
        """The program, with no more shardings than its types give."""
        if (
            (edition < editions.KERNELS and loops.has_kernels(self.structure()))
            or (edition < editions.MAPPED_MASKS and loops.has_masks(self.structure()))
            or (edition < editions.PARTNERS and loops.has_three_joinable(self._jaxpr))
            or (edition < editions.LIFTED_MASKS and lifted_masks.may_apply(self._jaxpr))
            or (edition < editions.CROPS and crops.may_apply(self._jaxpr))
            or (edition < editions.SHIFTS and shifts.may_apply(self._jaxpr))
        ):
            pass  # The latest program cannot show what else differs in this edition's.
        elif edition < editions.PROGRAMS and loops.depends_on_edition(self.structure()):
            edition = editions.FIRST
        elif edition < editions.PARTLY_MANUAL and shardings.hides_any(self.structure()):
            edition = editions.PARTLY_MANUAL - 1  # The same ops, which get other shardings.
        else:
            edition = editions.LATEST
        if edition not in self._structures:
            self._structures[edition] = loops.build(self._jaxpr, edition)
            shardings.from_types(self._structures[edition])
        return self._structures[edition]

    def program(self, edition: int = editions.LATEST) -> Program:
        program = self.structure(edition)
        if program not in self._placed:
            arrays = [value for value in program.inputs if value.is_array]
            if len(self.devices) > 1 and any(value.sharding is None for value in arrays):
                enters_maps = edition >= editions.PARTLY_MANUAL
                probe.annotate(program, self._compile_flat, enters_maps=enters_maps)
            self._placed.append(program)
        return program

    def placement(self, program: Program) -> dict[str, Any] | None:
        """What `assume` takes. None if it would take the compiles to be sure."""
        if self.devices != self.likely_devices:
            return None
        if len(self.devices) == 1:
            return {}
        mesh = self._given_mesh
        return placement.encode(program, self._output_shardings, mesh) if mesh else None

    def assume(self, known: dict[str, Any] | None, edition: int = editions.LATEST) -> None:
        """Takes from a stored plan what would otherwise be learnt by compiling."""
        program = self.structure(edition)
        if (
            known is None
            or program in self._placed
            or bool(known) != (len(self.likely_devices) > 1)
        ):
            return
        if known and self._given_mesh:
            structure = self.traced.out_tree
            self._output_shardings = placement.decode(known, program, structure, self._given_mesh)
        self.devices = self.likely_devices
        self._placed.append(program)

    def _is_placed(self, value: Value) -> bool:
        return len(self.devices) == 1 or shardings.is_placed(value)

    def graph(
        self,
        rates: costs.Rates,
        rules: Sequence[Rule],
        edition: int,
        program_edition: int,
        tiling: Tiling = Tiling.NONE,
    ) -> Graph:
        program, platform = self.program(program_edition), self.devices[0].platform
        donated = [info.donated for info in jax.tree.leaves(self.traced.args_info)]
        actions = {v: rule.action for v, rule in selection.select(program, rules).items()}
        lowering = Lowering(
            rates, self._is_placed, actions, platform, edition, program_edition, tiling
        )
        return lowering.step(program, donated)

    @property
    def options_digest(self) -> str:
        """What else decides how the step compiles."""
        specs = [
            (s.mesh.shape_tuple, s.spec) for s in self._given_shardings() if hasattr(s, "spec")
        ]
        return repr(
            [specs, self._options.get("compiler_options"), self._options.get("keep_unused")]
        )

    @property
    def shapes(self) -> str:
        """A short name for the arguments' types."""
        types = [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(self.call.trees())]
        return ", ".join(types if len(types) <= 4 else [f"{len(types) - 3} arrays", *types[-3:]])

    def _trace_flat(self, flat: Callable[..., Any], options: dict[str, Any]) -> jax.stages.Traced:
        static = self.call.static

        @functools.wraps(self._function)
        def function(*args: Any, **kwargs: Any) -> Any:
            return flat(*jax.tree.leaves(Call(args, kwargs, static).trees()))

        # A rerun is meant to reuse its key. The step as it was written has been checked.
        with self.context(), jax.debug_key_reuse(False):
            return self._trace(function, options)

    def _compile_flat(self, flat: Callable[..., Any]) -> jax.stages.Compiled:
        kept = ("static_", "in_", "compiler_")
        options = {key: value for key, value in self._options.items() if key.startswith(kept)}
        with self.context():
            return self._trace_flat(flat, options).lower().compile()

    def compile(self, plan: GraphPlan, route: Route, edition: int) -> Executable | None:
        """None if XLA did not keep the plan's copies in place. `edition` is the program's."""
        program = self.program(edition)
        structure, options = self.traced.out_tree, dict(self._options)
        given = dict(options.get("compiler_options") or {})
        for key, value in _compat.barrier_options(self.devices[0].platform).items():
            given[key] = ",".join(filter(None, [given.get(key), value]))
        options["compiler_options"] = given
        if (
            len(self.devices) > 1
            and self._output_shardings is not None
            and not self._has_unreduced_ends
        ):
            options["out_shardings"] = self._output_shardings  # Barriers must not change them.

        platform, agreed = self.devices[0].platform, None
        substitute = functools.partial(
            substitutes.find, platform=platform, is_placed=self._is_placed, edition=edition
        )
        if isinstance(route, EngineRoute) and agreement.is_needed(self.devices):
            agreed = agreement.Agreement(route.arena, shardings.mesh_of(program))
        spares = edition >= editions.OVERWRITES and _compat.keeps_barriers(platform)
        inlines = edition >= editions.LONE_TRIPS and isinstance(route, EngineRoute)

        def rewritten(*inputs: Any) -> Any:
            outputs = emit(
                program,
                plan,
                route,
                inputs,
                agreed,
                substitute,
                spares_overwritten=spares,
                inlines_lone_trips=inlines,
            )
            if agreed and self.devices_per_process < len(self.devices):
                # Asking tells the other processes. Without the barrier, JAX would drop the call.
                outputs = barrier((outputs, agreed.is_sound(outputs)))[0]
            return structure.unflatten(outputs)

        traced = self._trace_flat(rewritten, options)
        engine_bytes = route.arena.nbytes if isinstance(route, EngineRoute) else 0
        executable = dataclasses.replace(
            self._compile(traced), plan=plan, engine_bytes=engine_bytes
        )
        if engine_bytes and not audit.copies_are_in_place(executable.compiled.as_text() or ""):
            return None
        return executable

    def _compile(self, traced: jax.stages.Traced) -> Executable:
        with self.context():
            compiled = traced.lower().compile()
        figures: Any = compiled.memory_analysis()
        if figures is None:
            raise NotImplementedError("This backend gives no memory figures to hold a budget to.")
        arguments = figures.argument_size_in_bytes + self._uncounted_constants
        outputs = figures.output_size_in_bytes - figures.alias_size_in_bytes
        return Executable(traced, compiled, Memory(arguments, outputs, figures.temp_size_in_bytes))

    @functools.cached_property
    def _uncounted_constants(self) -> int:
        if _compat.CONSTANTS_COUNT_AS_ARGUMENTS:
            return 0
        constants = {id(const): const for const in _compat.open_jaxpr(self.traced.jaxpr)[1]}
        avals = map(jax.typeof, constants.values())
        return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


def _abstract(leaf: Any) -> Any:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    aval = jax.typeof(leaf)
    is_ref = isinstance(leaf, jax.Ref)
    # An array that nobody placed may still be moved to wherever the others are.
    sharding = leaf.sharding if is_ref or getattr(leaf, "committed", False) else None
    return jax.ShapeDtypeStruct(
        aval.shape, aval.dtype, sharding=sharding, weak_type=aval.weak_type, is_ref=is_ref
    )


def _devices_of(placed: Sequence[Any]) -> list[Any]:
    concrete = [s for s in placed if not isinstance(getattr(s, "mesh", None), AbstractMesh)]
    return sorted({d for s in concrete for d in s.device_set}, key=lambda device: device.id)
