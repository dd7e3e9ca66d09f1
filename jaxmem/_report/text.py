"""A plan in words."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jaxmem._units import format_bytes

if TYPE_CHECKING:
    from jaxmem._report.plan import Layer, Plan

_MOST_LAYERS = 16
_MOST_LINES = 5
_MOST_ARGUMENTS = 6
_WIDEST_NAME = 64

_Row = tuple[str, Sequence[int]]


def describe(plan: "Plan") -> str:
    details = plan._details
    budget = "no limit" if plan.budget_bytes is None else format_bytes(plan.budget_bytes)
    lines = [f"Plan for {details.name} on {devices(plan)}. Budget: {budget}."]
    if details.is_target:
        lines.append("Compiled for that card, and not run on it.")
    lines += ["", *_memory(plan), *_arguments(plan), *_activations(plan), ""]
    if not details.is_rewritten:
        lines.append("The step is left as it was written.")
        if details.has_checkpoints:
            lines.append("The estimates leave out its own checkpoints, so it keeps less than that.")
    else:
        if plan.offloaded_bytes:
            lines.append(f"Offloaded to {details.route}.")
        cost = f"Estimated cost: {details.estimated_slowdown - 1:+.0%} time"
        if details.flops[0]:
            cost += f", {details.flops[1] / details.flops[0] - 1:+.0%} matmul FLOPs"
        lines.append(f"{cost}, over the same step with no budget.")
    lines += [*details.notes, *_largest(plan)]
    return "\n".join(map(printable, lines))


def devices(plan: "Plan") -> str:
    details = plan._details
    return details.device + (f" x {details.device_count}" if details.device_count > 1 else "")


def unreachable(plan: "Plan") -> str:
    """Why the leanest plan is still over its budget."""
    assert plan.budget_bytes is not None
    memory = plan._details.after
    lines = [
        f"{plan._details.name} does not fit in {format_bytes(plan.budget_bytes)}. The lowest peak "
        f"found is {format_bytes(plan.peak_bytes)}: budget={plan.peak_bytes:_} works.",
        f"That is {format_bytes(memory.arguments)} of arguments, {format_bytes(memory.outputs)} of "
        f"outputs and {format_bytes(memory.temporaries)} of temporaries.",
    ]
    if memory.outputs * 4 > memory.arguments and memory.outputs * 10 > memory.peak:
        lines.append("If the outputs replace arguments, donate_argnums lets them share memory.")
    return "\n".join(map(printable, [*lines, *plan._details.notes, *_largest(plan)]))


def printable(line: str) -> str:
    """Names come from the user's code, and must not steer the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in line)


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column is set to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]).rstrip() for row in rows
    ]


def _memory(plan: "Plan") -> list[str]:
    rows = [["Compiled, on each device", "arguments", "outputs", "temporaries", "peak"]]
    for name, memory in (("plain jit", plan._details.before), ("fitted", plan._details.after)):
        figures = map(format_bytes, (*memory, memory.peak)) if memory else ("", "", "", "too large")
        rows.append([f"  {name}", *figures])
    return _table(rows)


def _arguments(plan: "Plan") -> list[str]:
    sizes = sorted(plan._details.arguments, key=lambda argument: -argument.nbytes)
    parts = [f"{name} {format_bytes(nbytes)}" for name, nbytes in sizes[:_MOST_ARGUMENTS]]
    if rest := sizes[_MOST_ARGUMENTS:]:
        parts.append(f"{len(rest)} more {format_bytes(sum(nbytes for _, nbytes in rest))}")
    return [f"Arguments, by their shapes: {', '.join(parts)}."] if parts else []


def _activations(plan: "Plan") -> list[str]:
    """Two tables with the same columns. One is enough if the layers are only known by line."""
    layers, lines = plan._details.layers, plan._details.lines
    if not layers:
        return []
    total = "all", (plan.kept_bytes, plan.recomputed_bytes, plan.offloaded_bytes)
    if set(layers) == set(lines):
        parts = {"by line": [*_most([(x.name, x[1:]) for x in lines], _MOST_LAYERS), total]}
    else:
        parts = {
            "by layer": [*_most(_runs(layers), _MOST_LAYERS), total],
            "by line": _most([(line.name, line[1:]) for line in lines], _MOST_LINES),
        }
    rows = []
    for title, part in parts.items():
        rows += [[""] * 4, [f"Activations {title} (estimated)", "kept", "recomputed", "offloaded"]]
        for name, figures in part:
            rows.append([f"  {_fit(name)}", *(format_bytes(n) if n else "-" for n in figures)])
    return _table(rows)


def _fit(name: str) -> str:
    name = printable(name)
    return name if len(name) <= _WIDEST_NAME else f"...{name[3 - _WIDEST_NAME :]}"


def _runs(layers: Sequence["Layer"]) -> list[_Row]:
    """If there are too many to list, neighbours with the same figures share a row."""
    if len(layers) <= _MOST_LAYERS:
        return [(layer.name, layer[1:]) for layer in layers]
    rows: list[_Row] = []
    for figures, alike in itertools.groupby(layers, key=lambda layer: layer[1:]):
        first, *others = (layer.name for layer in alike)
        name = f"{first} and the next {len(others)}" if others else first
        rows.append((name, [nbytes * (1 + len(others)) for nbytes in figures]))
    return rows


def _most(rows: list[_Row], count: int) -> list[_Row]:
    """The largest, in their order, and one row for all the others."""
    if len(rows) <= count + 1:
        return rows
    ranked = sorted(range(len(rows)), key=lambda at: -sum(rows[at][1]))
    rest = [rows[at][1] for at in ranked[count:]]
    others = f"{len(rest)} more", [sum(column) for column in zip(*rest, strict=True)]
    return [*(rows[at] for at in sorted(ranked[:count])), others]


def _largest(plan: "Plan") -> list[str]:
    buffers = plan._details.largest
    lines = [f"  {format_bytes(b.nbytes):>10}  {b.what}  {b.where}".rstrip() for b in buffers]
    return ["", "Largest buffers at the peak (estimated):", *lines] if lines else []
