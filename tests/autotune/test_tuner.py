"""The candidates here move a clock of their own, so that no test depends on real time."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from jaxmem.autotune import Config
from jaxmem.autotune._tuner import Offer, Tuner, Unfit


class Bench:
    """A cost is the seconds of each run, the seconds of successive runs, or what making gives."""

    def __init__(self, config, search=True, **costs):
        self.now, self.made, self.winners = 0.0, [], []
        self.tuner = Tuner(config, clock=lambda: self.now)
        makers = {name: functools.partial(self.make, name, cost) for name, cost in costs.items()}
        self.offer = Offer("shapes", makers, search, self.winners.append)

    def make(self, name, cost):
        self.made.append(name)
        self.now += 1000
        if isinstance(cost, Exception):
            raise cost

        def run():
            self.now += cost.pop(0) if isinstance(cost, list) else cost
            return name

        return None if cost is None else run

    def run(self, keys):
        return "".join(self.tuner.step(key, lambda: self.offer) for key in keys)


def test_times_one_candidate_in_each_step_of_the_range_and_keeps_the_fastest():
    bench = Bench(Config(tuning_range=(2, 5)), a=3, b=1, c=2)
    assert bench.run("xxx") == "aaa"
    assert bench.made == ["a"]
    assert bench.run("xxxx") == "bcbb"
    assert bench.made == ["a", "b", "c"]
    (search,) = bench.tuner.status().searches
    assert (search.winner, search.seconds, search.untried) == ("b", {"a": 3, "b": 1, "c": 2}, ())
    assert bench.winners == [search]


def test_a_range_of_one_step_leaves_the_rest_untried_and_unmade():
    bench = Bench(Config(tuning_range=(1, 2)), a=3, b=1, c=2)
    bench.run("x")
    assert bench.tuner.status().searches == ()
    assert bench.run("xxx") == "aaa"
    assert bench.tuner.status().searches[0].untried == ("b", "c")
    assert bench.made == ["a"]


def test_spare_steps_forgive_a_slow_first_run():
    assert Bench(Config(tuning_range=(0, 4)), a=2, b=[9, 1, 1]).run("xxxxx") == "ababb"


@pytest.mark.parametrize("config", [Config(tuning_range=(1, 3)), Config(enable=False), None])
def test_counts_steps_with_tuning_on_or_off(config):
    bench = Bench(config, a=2, b=1)
    assert bench.tuner.status().step_id == -1
    for step in range(5):
        bench.run("x")
        status = bench.tuner.status()
        assert (status.step_id, status.cache_size) == (step, 1)
        assert status.cache_hit_rate == step / (step + 1)
    assert len(status.searches) == bool(config and config.enable)


def test_each_shape_in_the_range_has_a_search_and_later_ones_take_the_first_choice():
    bench = Bench(Config(tuning_range=(0, 4)), a=2, b=1)
    assert bench.run("xyxy" + "xyz") == "aabb" + "bba"
    status = bench.tuner.status()
    assert (status.cache_size, len(status.searches)) == (3, 2)


def test_a_known_winner_is_not_searched_for():
    bench = Bench(Config(), search=False, a=2, b=1)
    assert bench.run("x" * 12) == "a" * 12
    assert bench.tuner.status().searches == ()


def test_a_candidate_that_cannot_be_made_costs_no_step():
    bench = Bench(Config(tuning_range=(0, 2)), a=2, b=None, c=Unfit("big"), d=KeyError(1), e=1)
    with pytest.warns(UserWarning, match="'d' is left out.*KeyError"):
        assert bench.run("xxx") == "aee"
    (search,) = bench.tuner.status().searches
    assert (list(search.dropped), search.dropped["c"]) == (["b", "c", "d"], "big")


def test_a_step_that_fails_is_not_counted_and_its_candidate_is_not_run_again():
    bench = Bench(Config(tuning_range=(0, 3)), a=2, b=[])
    with pytest.raises(IndexError, match="tuning 'b'"):
        bench.run("xx")
    assert bench.tuner.status().step_id == 0
    assert bench.run("xxx") == "aaa"


@pytest.mark.slow
def test_two_processes_run_the_same_candidates_and_keep_the_same_winner():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    env = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(Path(__file__).parents[2])}
    processes = [
        subprocess.Popen(
            [sys.executable, __file__, address, str(rank)], env=env, stdout=subprocess.PIPE
        )
        for rank in range(2)
    ]
    try:
        outputs = [process.communicate(timeout=200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    for output in outputs:
        assert json.loads(output.splitlines()[-1]) == ["abdd", {"a": 9, "b": 8, "d": 4}]


def one_of_two_processes(address, rank):
    import jax

    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    # Alone, the first would keep c and the second b.
    costs = [{"a": 2, "b": 8, "c": 1, "d": 4}, {"a": 9, "b": 1, "c": None, "d": 3}][rank]
    bench = Bench(Config(tuning_range=(0, 3)), **costs)
    with jax.set_mesh(jax.make_mesh((jax.device_count(),), ("data",))):
        ran = bench.run("xxxx")
    print(json.dumps([ran, bench.tuner.status().searches[0].seconds]))


if __name__ == "__main__":
    one_of_two_processes(sys.argv[1], int(sys.argv[2]))
