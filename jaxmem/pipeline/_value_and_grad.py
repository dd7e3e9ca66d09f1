"""The runner's public face."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxmem._units import parse_budget
from jaxmem.pipeline import _arguments, _budget, _lifetimes, _program, _ranks, _tied
from jaxmem.pipeline._arguments import Tree
from jaxmem.pipeline._derivatives import Model
from jaxmem.pipeline._run import Run
from jaxmem.pipeline._schedule import Schedule, require_schedule


def value_and_grad(
    stages: Sequence[Callable[[Any, Any], Any]],
    loss: Callable[[Any, Any], Any],
    schedule: Schedule,
    *,
    devices: Sequence[Any] | None = None,
    budget: int | float | str | None = None,
    tied: Sequence[Sequence[Sequence[Any]]] = (),
) -> Callable[[Sequence[Any], Any, Any], tuple[jax.Array, Any]]:
    """Runs a model as a pipeline, and gives the loss and gradients of the whole batch.

    Use it when a model's weights do not fit one device. It costs the schedule's bubble, and a
    dispatch from Python for each action, so an action should take a millisecond or more.

    Args:
      stages: functions `stage(params, x) -> x`, where `x` is any pytree of arrays.
      loss: `loss(output, targets)` returns a microbatch's mean over its examples, or
        `(sum, weight)` if the batch's loss is a weighted mean, as it is over unmasked tokens.
      schedule: has as many stages as `stages`.
      devices: a device or a `Mesh` for each rank. By default, the first of `jax.devices()`.
      budget: for each device, in the forms that `jaxmem.fit` takes. A rank that would exceed it
        recomputes or offloads what its microbatches in flight save.
      tied: groups of paths to copies of one weight, as in `[[(0, "embed"), (3, "head")]]`. Each
        copy gets the sum of their gradients.

    Returns:
      `f(params_by_stage, inputs, targets) -> (loss, grads_by_stage)`, which cuts `inputs` and
      `targets` along their first axis. Each gradient is on its stage's rank, and is None for a
      stage in another process. If a rank cannot fit, `f` raises `BudgetError` and runs nothing.
    """
    return _Pipeline(stages, loss, schedule, devices, budget, tied)


class _Pipeline:
    def __init__(
        self, stages: Any, loss: Any, schedule: Schedule, devices: Any, budget: Any, tied: Any
    ) -> None:
        self._schedule = require_schedule(schedule)
        _check_one_a_stage("stages", stages, schedule)
        named = {f"stages[{at}]": stage for at, stage in enumerate(stages)} | {"loss": loss}
        for name, function in named.items():
            if not callable(function):
                raise TypeError(f"{name} is {function!r:.80}, which is not a function.")
        self._budget, self._tied = parse_budget(budget), _tied.parse(tied, schedule.stages)
        self._ranks = _ranks.resolve(devices, schedule.ranks)
        _budget.check_ranks(self._budget, self._ranks)
        self._model = Model(tuple(stages), loss, [self._ranks[at] for at in schedule.stage_ranks])
        self._steps = _lifetimes.steps(schedule)
        self._programs: dict[Any, _program.Program] = {}
        self._shapes: set[Any] = set()

    def __call__(self, params_by_stage: Sequence[Any], inputs: Any, targets: Any) -> Any:
        _check_one_a_stage("params_by_stage", params_by_stage, self._schedule)
        ranks = self._model.ranks
        flat = [
            _arguments.flatten(params, f"params_by_stage[{at}]", needed=ranks[at].is_local)
            for at, params in enumerate(params_by_stage)
        ]
        flat.append(_arguments.flatten(inputs, "inputs", needed=ranks[0].is_local))
        flat.append(_arguments.flatten(targets, "targets", needed=ranks[-1].is_local))
        leaves, trees = zip(*flat, strict=True)
        # The caller's mesh is not that of any one rank, and the transfers here are all meant.
        with jax.set_mesh(None), jax.transfer_guard("allow"):
            if trees not in self._programs:
                self._programs[trees] = self._program_for(trees, jax.tree.leaves(leaves))
            loss, grads = Run(self._programs[trees], leaves[:-2], *leaves[-2:]).result()
        return loss, tuple(grads) if isinstance(params_by_stage, tuple) else grads

    def _program_for(self, trees: Sequence[Tree], arguments: list[Any]) -> _program.Program:
        ranks = [*self._model.ranks, self._model.ranks[0], self._model.ranks[-1]]
        # Weights often begin on the host and return from the optimizer on their ranks.
        placed = tuple(tree.on(rank) for tree, rank in zip(trees, ranks, strict=True))
        if placed not in self._programs:
            count, (*weights, inputs, targets) = self._schedule.microbatches, trees
            program = _program.build(
                self._model, self._steps, count, self._tied, weights, inputs, targets
            )
            # A new shape is new to every process, but a new layout may be so to only one.
            shapes = tuple((t.shape, t.dtype) for tree in trees for t in tree.types)
            together = jax.process_count() > 1 and shapes not in self._shapes
            _budget.hold(program, self._schedule, self._budget, arguments, together=together)
            self._shapes.add(shapes)
            self._programs[placed] = program
        return self._programs[placed]


def _check_one_a_stage(name: str, value: Any, schedule: Schedule) -> None:
    if not isinstance(value, list | tuple):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}. Give a list with an entry for each stage."
        )
    if len(value) != schedule.stages:
        raise ValueError(
            f"`{name}` has {len(value)} entries, but the schedule has {schedule.stages} stages on "
            f"its {schedule.ranks} ranks."
        )
