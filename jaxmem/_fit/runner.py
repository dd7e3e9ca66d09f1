"""Runs a planned step, and explains a failure."""

import dataclasses
from typing import Any

import jax

from jaxmem import _compat
from jaxmem._device import limits
from jaxmem._fit import budget, leaves, objects
from jaxmem._fit.call import Call
from jaxmem._fit.problem import Executable, Problem, is_out_of_memory
from jaxmem._transfer import selfcheck
from jaxmem._transfer.runs import Runs
from jaxmem._units import format_bytes


@dataclasses.dataclass(eq=False)
class Runner:
    problem: Problem
    executable: Executable

    def __post_init__(self) -> None:
        process = jax.process_index()
        self._devices = [d for d in self.problem.devices if d.process_index == process]
        self._hides = leaves.hides_any(self.executable.traced.out_info)
        self._has_run = False
        self._runs = None
        if nbytes := self.executable.engine_bytes:
            self._runs = Runs(self.executable.traced.jaxpr, self.problem.devices, nbytes)

    def reserve(self) -> None:
        for device in self._devices if self.executable.engine_bytes else ():
            selfcheck.reserve(device, self.executable.engine_bytes)

    def __call__(self, call: Call) -> Any:
        args, kwargs = call.dynamic()
        try:
            if self._runs is None:
                results = self.executable.compiled(*args, **kwargs)
            else:
                results = self._runs.launch(lambda: self.executable.compiled(*args, **kwargs))
            if not self._has_run:
                # Some backends report a failed allocation only in the results. It is likeliest in
                # the first run, so that one is waited for.
                jax.block_until_ready(results)
                self._has_run = True
        except jax.errors.JaxRuntimeError as error:
            if self._runs is not None:
                self._runs.finish()
            if is_out_of_memory(error):
                raise MemoryError(self._out_of_memory(call)) from error
            error.add_note(self._fate_of_donations(call))
            raise
        except Exception as error:
            if (value := _compat.special_value(error)) is None:
                raise
            raise FloatingPointError(
                f"invalid value ({value}) in the results of a fitted step. To find the op, call it "
                "under jax.disable_jit(), which ignores the budget. "
                + self._fate_of_donations(call)
            ) from None
        if self._hides:
            results = leaves.reveal(results)
        return objects.put_back(call.objects, results) if call.objects else results

    def _out_of_memory(self, call: Call) -> str:
        arguments, peak = jax.tree.leaves(call.trees()), self.executable.memory.peak
        free, device = min(
            ((limits.free_bytes(device) or 0, device) for device in self._devices),
            key=lambda pair: pair[0],
        )
        live = [leaf for leaf in arguments if not _is_deleted(leaf)]
        # The free bytes may lie in pieces, so the advice leaves a margin.
        advice = int(0.9 * min(free + budget.resident_bytes(live, device), peak))
        return (
            f"{device} ran out of memory in a step whose peak is {format_bytes(peak)}: "
            f"{free:_} bytes ({format_bytes(free)}) are free, and other arrays or programs hold "
            f"the rest. Free some, or try budget={advice:_} ({format_bytes(advice)}). "
            + self._fate_of_donations(call)
        )

    def _fate_of_donations(self, call: Call) -> str:
        if not any(info.donated for info in jax.tree.leaves(self.executable.traced.args_info)):
            return "No argument was donated, so all are intact."
        if any(map(_is_deleted, jax.tree.leaves(call.trees()))):
            return "The donated arguments are gone: restore them before the next step."
        return "The donated arguments survived."


def _is_deleted(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and leaf.is_deleted()
