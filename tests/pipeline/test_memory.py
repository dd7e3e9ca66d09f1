import jax
import jax.numpy as jnp
import pytest

from benchmarks.pipeline_memory import activations_held, on_host, sampled_peaks
from benchmarks.pipeline_models import mlp
from jaxmem import BudgetError, pipeline, transfer
from jaxmem._transfer import selfcheck
from tests.pipeline.checks import piped, unpipelined
from tests.support import assert_close


@pytest.mark.slow
def test_live_bytes_under_1f1b_agree_with_simulate_and_do_not_grow():
    few, many = (activations_held("1f1b", count, rows=64, width=4) for count in (8, 64))
    assert [int(x + 0.01) for x in few] == [4, 3, 2, 1]
    assert many == few


@pytest.mark.parametrize("name", ["gpipe", "zb-h1"])
def test_live_bytes_agree_with_simulate(name):
    simulated = pipeline.simulate(pipeline.schedule(name, ranks=4, microbatches=8))
    measured = activations_held(name, 8, rows=64, width=4)
    assert measured == pytest.approx(simulated.peak_activations, abs=0.75)


def measured(model, step):
    """The fullest device's bytes in a call, which must give the unpipelined results."""
    with sampled_peaks(working=True) as peaks:
        result = step(*model.arguments)
    assert_close(result, unpipelined(model))
    return max(peaks.values())


def offloaded_bytes(monkeypatch):
    counts, offload = [], transfer.offload

    def counting(arrays):
        counts.append(sum(array.nbytes for array in arrays))
        return offload(arrays)

    monkeypatch.setattr(transfer, "offload", counting)
    return counts


def test_a_budget_is_met_by_recomputing_in_uneven_microbatches(monkeypatch):
    model, copies = on_host(mlp(1, 7, depth=4, rows=256)), offloaded_bytes(monkeypatch)
    budget = int(0.7 * measured(model, piped(model, "gpipe", 3)))
    assert budget / 2 < measured(model, piped(model, "gpipe", 3, budget=budget)) <= budget
    assert not copies  # With three microbatches, none waits long enough.


def test_the_lowest_budget_in_the_error_works_and_offloads(monkeypatch):
    def stage(weights, x):
        return jax.lax.scan(lambda x, w: (x + jnp.sin(x @ w), None), x, jnp.stack(weights))[0]

    model, copies = on_host(mlp(1, 24, depth=4, rows=256)), offloaded_bytes(monkeypatch)
    model.stages = [stage]
    with pytest.raises(BudgetError, match=r"Rank 0 cannot fit the budget of 1\.0 KiB") as caught:
        piped(model, "gpipe", 24, budget="1KiB")(*model.arguments)
    assert not copies
    lowest = caught.value.lowest_bytes
    peak = measured(model, piped(model, "gpipe", 24, budget=lowest))
    assert peak <= lowest
    assert peak < model.inputs.nbytes  # What recomputing alone would keep.
    assert copies

    # With no engine, offloading frees nothing on a CPU, so it must not be counted on.
    monkeypatch.setattr(selfcheck, "engine_works", lambda device: False)
    with pytest.raises(BudgetError):
        piped(model, "gpipe", 24, budget=lowest)(*model.arguments)


def test_min_lowers_the_peak_of_a_zero_bubble_schedule_with_two_chunks():
    model = on_host(mlp(2, 4, depth=4, rows=128))
    plain = measured(model, piped(model, "zb-v", 4))
    assert measured(model, piped(model, "zb-v", 4, budget="min")) < 0.8 * plain


def test_a_budget_needs_a_limit_to_be_a_share_of_and_a_device_for_each_rank():
    model = mlp(1, 2)
    with pytest.raises(ValueError, match="has no limit"):
        piped(model, budget="80%")(*model.arguments)
    with pytest.raises(ValueError, match="in several ranks"):
        piped(mlp(2, 2), budget="1GiB", devices=jax.devices()[:1] * 2)
