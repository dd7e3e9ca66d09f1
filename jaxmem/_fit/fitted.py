"""The function that `fit` returns."""

import functools
import threading
import types
import warnings
from collections.abc import Hashable
from typing import Any, Generic, ParamSpec, TypeVar

import jax

from jaxmem import _compat
from jaxmem._fit import budget as budgets
from jaxmem._fit import leaves, objects, tuning, verify
from jaxmem._fit.call import Call, adapted_function, leaf_key
from jaxmem._fit.planned import Planned
from jaxmem._fit.problem import Problem
from jaxmem._fit.request import Request
from jaxmem._fit.step import Step
from jaxmem._report.plan import Plan
from jaxmem.autotune._tuner import Status, Tuner

P = ParamSpec("P")
R = TypeVar("R")


@jax.jit
def _settings_token() -> leaves.Static:
    """Traced again, giving a new token, whenever a setting changes that makes `jax.jit` retrace."""
    return leaves.Static(object())


class Fitted(Generic[P, R]):
    """A step that stays inside a budget. It is planned once for each set of argument types."""

    def __init__(self, step: Step, request: Request) -> None:
        functools.update_wrapper(self, step.fun, updated=())
        self._step, self._request = step, request
        self._budgets: dict[tuple[Any, ...], int | None] = {}
        self._planned: dict[Hashable, Planned] = {}
        self._recent: tuple[Any, Planned | None] = None, None
        self._tuner = Tuner(request.tuning)
        self._lock = threading.RLock()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined, unused-ignore]
            return self._step.fun(*args, **kwargs)
        call = Call.raw(self._step, args, kwargs)
        # Hashing 200 shapes and shardings would take longer than the dispatch. Comparing them with
        # the last call's is quick, since a step's results share these objects with its last ones.
        signature = _quick_signature(call)
        recent, planned = self._recent
        if planned is not None and signature is not None and signature == recent:
            return self._run(planned, call)

        if self._request.target is not None:
            raise ValueError(
                "A step with a target is planned for cards that are not here, so it cannot run. "
                "Use its plan, lower or trace, or leave target out."
            )
        adapted = call.adapted(self._step)
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(adapted.trees())):
            warnings.warn(
                "A fitted step was called inside another JAX transformation, where its budget "
                "cannot be checked, so it runs unplanned. Apply jaxmem.fit outermost.",
                stacklevel=2,
            )
            results = leaves.reveal(adapted_function(self._step)(*adapted.args, **adapted.kwargs))
            return objects.put_back(adapted.objects, results) if adapted.objects else results
        planned = self._plan_for(adapted)
        if not adapted.objects and not leaves.hides_any(adapted.trees()):
            self._recent = signature, planned
        return self._run(planned, adapted)

    def plan(self, *args: Any, **kwargs: Any) -> Plan:
        """What is decided for these arrays or `ShapeDtypeStruct`s. Print it to read it."""
        return self._plan_for(self._adapt(args, kwargs)).outcome.plan

    def trace(self, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """The planned step, traced. Takes arrays or `ShapeDtypeStruct`s."""
        return self._plan_for(self._adapt(args, kwargs)).outcome.executable.traced

    def lower(self, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """The planned step, lowered: `.compile().memory_analysis()` checks the plan's peak."""
        planned = self._plan_for(self._adapt(args, kwargs))
        with planned.problem.context():
            return planned.outcome.executable.traced.lower()

    def verify(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Runs the fitted and the plain step on copies of the arguments, and compares them.

        It is outside the budget, and runs the step's effects twice; three times if a difference
        has to be weighed against the step's own sensitivity to rounding.

        Raises:
          AssertionError: they differ by more than rounding explains.
          MemoryError: the plain step does not fit on the device. Nothing has run.
        """
        call = self._adapt(args, kwargs)
        shapes = (isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(call.trees()))
        if self._request.target is not None or any(shapes):
            raise ValueError("verify runs the step, so it needs real arrays and no target.")
        planned = self._plan_for(call)
        planned.outcome.runner.reserve()
        verify.verify(planned.problem, planned.outcome.executable, call)

    def tuning_status(self) -> Status:
        """How far tuning has come: `step_id`, `cache_size`, `cache_hit_rate` and `searches`."""
        return self._tuner.status()

    def _adapt(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        return Call.raw(self._step, args, kwargs).adapted(self._step)

    def _run(self, planned: Planned, call: Call) -> Any:
        # The arrays are passed too, so that a timed step starts only when they are ready.
        return self._tuner.step(
            planned, lambda: tuning.offer(planned), call, call.args, call.kwargs
        )

    def _plan_for(self, call: Call) -> Planned:
        arrays, structure = jax.tree.flatten(call.dynamic())
        key = _settings_token.eval_shape(), call.static_key(), structure, *map(leaf_key, arrays)
        with self._lock, jax.core.eval_context():
            if key not in self._planned:
                problem = Problem(self._step, call, self._request.target)
                self._planned[key] = Planned(problem, self._request, self._budget(problem, arrays))
            return self._planned[key]

    def _budget(self, problem: Problem, arrays: list[Any]) -> int | None:
        budget = self._request.budget
        if isinstance(budget, int | str):
            return None if isinstance(budget, str) else budget
        # Resolved once, so that a second shape is not planned around the first one's leftovers.
        devices = tuple(problem.likely_devices if jax.device_count() == 1 else problem.devices)
        if devices not in self._budgets:
            self._budgets[devices] = budgets.resolve(budget, devices, arrays, self._request.target)
        return self._budgets[devices]


def _quick_signature(call: Call) -> Any:
    """Equal only for calls that one plan serves. None if JAX cannot take some leaf."""
    arrays, structure = jax.tree.flatten(call.dynamic())
    avals, shardings = _compat.avals_and_shardings(arrays)
    for at, leaf in () if all(shardings) else enumerate(arrays):
        if shardings[at] is None:
            try:
                avals[at] = type(leaf), jax.typeof(leaf), getattr(leaf, "sharding", None)
            except TypeError:
                return None
    return _settings_token.eval_shape(), call.static_key(), structure, avals, shardings
