import jax
import jax.numpy as jnp
import jaxlib.version
import pytest

import jaxmem
import jaxmem.device
from jaxmem._device import targets
from jaxmem._device.targets import Target

W = jax.ShapeDtypeStruct((256, 256), jnp.bfloat16)
X = jax.ShapeDtypeStruct((512, 256), jnp.bfloat16)
step = jax.grad(lambda w, x: jnp.tanh(x @ w).sum())


@pytest.mark.parametrize(
    ("text", "card", "count"),
    [("h100", "h100", 1), (" B200 x 8", "b200", 8), ("A100-40GBx2", "a100-40gb", 2)],
)
def test_a_target_is_a_card_and_a_count(text, card, count):
    assert Target.parse(text) == Target(card, count)


@pytest.mark.parametrize("text", ["v100", "h100x0", "h100x4097", "h100x", "", 100, ["h100"]])
def test_other_targets_are_refused_with_the_cards(text):
    with pytest.raises(ValueError, match="'a100', 'a100-40gb', 'h100', 'h200', 'b200'"):
        jaxmem.fit(step, target=text)


@pytest.mark.parametrize(
    ("installed", "cause"), [({}, "there is none"), ({"jax-cuda13-plugin": "0.9.0"}, "is 0.9.0")]
)
def test_without_the_right_plugin_the_error_gives_the_command(monkeypatch, installed, cause):
    monkeypatch.setattr(targets, "plugin_versions", lambda: installed)
    targets._devices.cache_clear()
    with pytest.raises(ImportError, match=cause) as caught:
        jaxmem.fit(step, target="h100").plan(W, X)
    assert f"CUDA plugin {jaxlib.version.__version__} " in str(caught.value)
    assert str(caught.value).endswith('pip install ".[target]"')


@pytest.mark.h100
@pytest.mark.parametrize(
    ("card", "advertised_gb", "capability"),
    [
        ("a100", 80, "8.0"),
        ("a100-40gb", 40, "8.0"),
        ("h100", 80, "9.0"),
        ("h200", 141, "9.0"),
        ("b200", 180, "10.0"),
    ],
)
def test_each_card_is_planned_for_from_shapes(card, advertised_gb, capability):
    plan = jaxmem.fit(step, target=card).plan(W, X)
    assert plan.budget_bytes == pytest.approx(0.75 * advertised_gb * 2**30, rel=0.02)
    assert plan.peak_bytes > 2 * (2 * W.size + X.size)
    assert f"NVIDIA {card[:4].upper()}" in str(plan) and "not run on it" in str(plan)
    assert Target.parse(card).devices[0].compute_capability.startswith(capability)


@pytest.mark.h100
def test_a_count_of_cards_needs_only_an_abstract_mesh():
    mesh = jax.sharding.AbstractMesh((8,), ("data",))
    x = X.update(sharding=jax.NamedSharding(mesh, jax.P("data")))
    plan = jaxmem.fit(step, target="h200x8").plan(W, x)
    assert plan._details.after.arguments == 2 * (W.size + X.size // 8)
    assert "HBM3e x 8" in str(plan)
    with pytest.raises(ValueError, match="Give target='h200x8'"):
        jaxmem.fit(step, target="h200x4").plan(W, x)


@pytest.mark.h100
def test_a_card_that_is_only_planned_for_has_no_counters():
    with pytest.raises(ValueError, match=r"H100.* is not in this machine"):
        jaxmem.device.memory_allocated(Target.parse("h100").devices[0])
