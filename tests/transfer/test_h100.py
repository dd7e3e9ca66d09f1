"""The programs of `jaxmem.transfer`, compiled for an H100. Nothing here runs on one."""

import jax
import numpy as np
import pytest

from benchmarks.h100 import on_h100
from jaxmem._transfer import programs, selfcheck

pytestmark = pytest.mark.h100


def test_xla_adds_no_copy_of_an_array_but_the_second_one_of_a_detached_offload(monkeypatch):
    (card,) = on_h100(jax.ShapeDtypeStruct((), np.int32)).sharding.device_set
    assert selfcheck.engine_works(card, present=False)
    kinds, compiled = (programs.Kind((1024, 256), np.dtype(np.float32)),), []
    compile_ = jax.stages.Lowered.compile
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda self: compiled.append(compile_(self)))
    programs.offload(card, kinds, True, True)
    programs.offload(card, kinds, False, True)
    programs.reload(card, kinds, True, True)
    programs.in_place("join", card, kinds, True)

    figures = [program.memory_analysis() for program in compiled]
    assert all(figure.temp_size_in_bytes < 4096 for figure in figures)
    new_mib = [(f.output_size_in_bytes - f.alias_size_in_bytes) >> 20 for f in figures]
    assert new_mib == [1, 0, 1, 0]
