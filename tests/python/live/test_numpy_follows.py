"""A follower's numpy() has each new version's values, from a GPU as on the host."""

import numpy as np
import pytest
from helpers import eventually

import bufsrv

PARTS = [..., (1, 2), slice(0), (slice(None, None, -1), slice(1, None, 2)), (slice(None), 0)]


@pytest.mark.parametrize("dtype", ["bool", "int16", "float64"])
def test_every_view_takes_the_new_values(client, device, dtype):
    def put(seed):
        values = np.random.default_rng(seed).integers(0, 3, (9, 8)).astype(dtype)
        client.put({"w": values}, "x", device=device, readonly=True)
        return values

    def assert_all_show(values):
        expected = [values, values.T, values, *(values[part] for part in PARTS)]
        assert [each.tolist() for each in arrays] == [each.tolist() for each in expected]

    first = put(0)
    live = client.follow("x")
    views = [live["w"].permute(1, 0), bufsrv.view(live["w"]), *(live["w"][part] for part in PARTS)]
    arrays = [live.numpy()["w"], *(view.numpy() for view in views)]
    kept = arrays[0].copy()
    values = put(1)
    assert live.refresh()
    assert_all_show(values)
    live.sleep()
    values = put(2)
    live.wake()
    assert_all_show(values)
    assert kept.tolist() == first.tolist()


def test_a_copy_from_a_gpu_keeps_no_version(serve, device):
    _, client = serve()
    client.put([1, 2], "x", device=device, readonly=True)
    array = client.follow("x").numpy()
    client.delete("x")
    eventually(lambda: client.stats().buffers == (device == "cpu"))
    assert array.tolist() == [1, 2]
