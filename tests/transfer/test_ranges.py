"""`copy_range` against NumPy's slice assignment."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from jaxmem import transfer
from jaxmem._transfer.host_array import HostArray, contents

PLACES = {
    "device": jnp.array,
    "another device": lambda x: jax.device_put(x.copy(), jax.devices()[1]) + 0,
    "pool": lambda x: transfer.offload(jnp.array(x)).value,
    "pinned_host": lambda x: jax.device_put(
        jnp.array(x), make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    ),
    "numpy": np.array,
}


def address(array):
    if isinstance(array, HostArray):
        return contents(array)[1][0].handle
    return array.unsafe_buffer_pointer()


@pytest.mark.parametrize("target", [place for place in PLACES if place != "numpy"])
@pytest.mark.parametrize("source", PLACES)
def test_pieces_fill_the_destination_in_place(source, target):
    values, expected = np.arange(100, 150, dtype=np.int32), np.full(40, -1, np.int32)
    src, dst = PLACES[source](values), PLACES[target](expected)
    sharding, before = dst.sharding, address(dst)
    for start, at, size in [(0, 33, 7), (43, 0, 7), (5, 4, 7), (50, 40, 0)]:
        task = transfer.copy_range(src, dst, src_offset=start, dst_offset=at, size=size)
        assert dst.is_deleted()
        dst = task.value
        expected[at : at + size] = values[start : start + size]
    assert task.wait() is dst
    assert (address(dst), dst.sharding) == (before, sharding)
    np.testing.assert_array_equal(dst, expected)
    np.testing.assert_array_equal(src, values)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.bfloat16, np.bool_])
@pytest.mark.parametrize(("source", "target"), [("device", "pool"), ("pool", "device")])
def test_offsets_count_elements(source, target, dtype):
    values, expected = (np.arange(15) - 7).astype(dtype), np.zeros(11, dtype)
    src, dst = PLACES[source](values), PLACES[target](expected)
    result = transfer.copy_range(src, dst, src_offset=3, dst_offset=5, size=5).value
    expected[5:10] = values[3:8]
    assert np.asarray(result).tobytes() == expected.tobytes()


def test_ranges_at_any_offset_of_a_large_array():
    rng, length = np.random.default_rng(0), 1_500_001
    values, expected = (rng.integers(256, size=length, dtype=np.uint8) for _ in range(2))
    src, dst = jnp.array(values), transfer.offload(jnp.array(expected)).value
    for _ in range(20):
        size = rng.integers(length)
        start, at = rng.integers(length - size, size=2)
        dst = transfer.copy_range(src, dst, src_offset=start, dst_offset=at, size=size).wait()
        expected[at : at + size] = values[start : start + size]
        assert np.array_equal(dst, expected)


@pytest.mark.parametrize("place", ["device", "pool"])
def test_an_array_can_be_copied_onto_itself(place):
    x = PLACES[place](np.arange(8, dtype=np.int32))
    result = transfer.copy_range(x, x, src_offset=0, dst_offset=2, size=6).value
    assert np.asarray(result).tolist() == [0, 1, 0, 1, 2, 3, 4, 5]


def test_offsets_are_64_bits_wide():
    far, values = 2**31 + 5, np.arange(1, 5, dtype=np.uint8)
    # NumPy's zeros are untouched pages, which XLA takes over if they are aligned.
    pages = np.zeros(far + 200, np.uint8)
    pages = pages[-pages.ctypes.data % 64 :][: far + 8]
    pages[far : far + 4] = values
    big = jax.device_put(pages)
    for place in ("pool", "device"):
        small = PLACES[place](np.zeros(4, np.uint8))
        small = transfer.copy_range(big, small, src_offset=far, dst_offset=0, size=4).value
        np.testing.assert_array_equal(small, values)


@pytest.mark.parametrize("place", ["device", "pool"])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dst_offset": 5}, ValueError, "dst_offset=5 and size=4 end at 9, but dst has 8 "),
        ({"src_offset": 3}, ValueError, "src_offset=3 and size=4 end at 7, but src has 6 "),
        ({"dst_offset": 2**32}, ValueError, "end at 4294967300"),
        ({"size": -1}, ValueError, "size must not be negative, but is -1"),
        ({"src_offset": -2}, ValueError, "src_offset must not be negative, but is -2"),
        ({"size": 2.0}, TypeError, "size must be a whole number of elements, but is 2.0"),
        ({"src": np.ones((2, 3), np.int32)}, ValueError, r"src must be flat, .* 2: \(2, 3\)"),
        ({"src": np.ones(6, np.float32)}, TypeError, "src has dtype float32 and dst int32"),
        ({"src": [1, 2, 3, 4]}, TypeError, "src must be .* not list"),
        ({"stream": "main"}, TypeError, "stream must be"),
    ],
)
def test_a_wrong_call_writes_nothing(place, change, error, message):
    dst = PLACES[place](np.zeros(8, np.int32))
    call = {"src": jnp.ones(6, jnp.int32), "src_offset": 0, "dst_offset": 0, "size": 4} | change
    with pytest.raises(error, match=message):
        transfer.copy_range(dst=dst, **call)
    assert not np.asarray(dst).any()


def test_a_wrong_destination_is_named():
    def copy_to(dst):
        return transfer.copy_range(jnp.ones(4), dst, src_offset=0, dst_offset=0, size=1)

    spread = NamedSharding(jax.make_mesh((4,), ("a",)), PartitionSpec("a"))
    with pytest.raises(ValueError, match="spread over 4"):
        copy_to(jax.device_put(jnp.zeros(4), spread))
    with pytest.raises(TypeError, match="not ndarray"):
        copy_to(np.zeros(4, np.float32))
    with pytest.raises(TypeError, match="key_data"):
        copy_to(jax.random.split(jax.random.key(0)))
    copy_to(used := transfer.offload(jnp.zeros(4)).value)
    for use in (copy_to, np.asarray, transfer.reload):
        with pytest.raises(ValueError, match="Use that task's value"):
            use(used)
