import dataclasses

import numpy as np
import pytest
from jax.extend import core
from jax.interpreters import ad, mlir

from jaxmem._fit.problem import Problem
from jaxmem._graph.lower import Lowering


@pytest.fixture
def gpu_rules(monkeypatch):
    """A CPU runs plans that were made by a GPU's rules."""

    def for_a_gpu(*args):
        return dataclasses.replace(Lowering(*args), platform="gpu")

    monkeypatch.setattr("jaxmem._fit.problem.Lowering", for_a_gpu)


@pytest.fixture
def large_gpu_rules(gpu_rules, monkeypatch):
    """And a scan's small ops are planned as if they were large."""
    monkeypatch.setattr("jaxmem._graph.launches.priced", lambda body, rates: body)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr("jaxmem._graph.tiles.least_bytes", lambda platform: 2**12)


@pytest.fixture
def lucky_heap(monkeypatch):
    """Makes every plan compile to those temporaries, and that edition's to one byte less."""
    compile_plan = Problem.compile

    def favour(edition, temporaries):
        def compile_(problem, plan, route, used):
            step = compile_plan(problem, plan, route, used)
            memory = step.memory._replace(temporaries=temporaries - (used == edition))
            return dataclasses.replace(step, memory=memory)

        monkeypatch.setattr(Problem, "compile", compile_)

    return favour


@pytest.fixture
def drift():
    """An identity that gives slightly less at each further run in a program.

    XLA rounds a rerun otherwise only now and then.
    """
    primitive, runs = core.Primitive("drift"), []

    def lower(ctx, x):
        module = ctx.module_context.module
        shift = np.float32(sum(earlier is module for earlier in runs) * 2**-21)
        runs.append(module)
        return mlir.lower_fun(lambda x: x - shift, multiple_results=False)(ctx, x)

    primitive.def_abstract_eval(lambda x: x)
    ad.defjvp(primitive, lambda tangent, x: tangent)
    mlir.register_lowering(primitive, lower, cacheable=False)
    return primitive.bind
