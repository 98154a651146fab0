"""Subscripts and the other views, against NumPy."""

import random

import numpy as np
import pytest
from helpers import assert_same_bits

import bufsrv


def random_subscript(rng, shape):
    def bound(size):
        return rng.choice([None, None, rng.randint(-size - 2, size + 2), 10**30, -(10**30)])

    parts = []
    for size in shape[: rng.randint(0, len(shape))]:
        if size and rng.random() < 0.2:
            parts.append(rng.randrange(-size, size))
        else:
            step = rng.choice([None, None, 1, -1, 2, -3, 2**62])
            parts.append(
                slice(bound(size), bound(size), step) if rng.random() < 0.6 else slice(None)
            )
        if rng.random() < 0.1:
            parts.append(None)
    return (*parts, ...)


def random_reshape(rng, size):
    shape = []
    while size > 1:
        shape.append(rng.choice([d for d in range(1, size + 1) if size % d == 0]))
        size //= shape[-1]
    if shape and rng.random() < 0.3:
        shape[rng.randrange(len(shape))] = -1
    return shape[:12] if size else [0, 2]


def attempt(action, *arguments, **options):
    try:
        return action(*arguments, **options)
    except ValueError:
        return None


def test_chains_of_views_agree_with_numpy():
    for seed in range(3000):
        rng = random.Random(seed)
        shape = [rng.randint(1, 6) for _ in range(rng.randint(0, 4))]
        expected = np.arange(np.prod(shape, dtype=int), dtype=np.int32).reshape(shape)
        actual = bufsrv.view(expected)
        for _ in range(4):
            step = rng.choice(["index", "permute", "reshape", "view"])
            if step == "index":
                key = random_subscript(rng, expected.shape)
                expected, actual = expected[key], actual[key]
            elif step == "permute":
                axes = rng.sample(range(expected.ndim), expected.ndim)
                expected, actual = expected.transpose(axes), actual.permute(*axes)
            elif step == "reshape":
                new = random_reshape(rng, expected.size)
                expected = attempt(expected.reshape, new, copy=False)
                actual = attempt(actual.reshape, new)
            elif expected.size:
                dtype = rng.choice(["uint8", "int16", "int32", "int64"])
                expected, actual = attempt(expected.view, dtype), attempt(actual.view, dtype)
            assert (actual is None) == (expected is None), (seed, step)
            if actual is None:
                break
            assert (actual.shape, actual.nbytes) == (expected.shape, expected.nbytes), seed
            if expected.size:
                assert actual.ptr == expected.ctypes.data, seed
            copied = np.empty_like(expected, order="C")
            bufsrv.copy(actual, copied)
            assert_same_bits(copied, expected)


def test_an_ellipsis_stands_for_the_middle_axes():
    array = np.arange(24).reshape(2, 3, 4)
    assert bufsrv.view(array)[1, ..., None, -1].numpy().tolist() == array[1, ..., None, -1].tolist()


def test_views_of_a_buffer_are_buffers(client, device):
    buf = client.put(np.arange(6).reshape(2, 3), device=device)
    for view in (buf[0], buf.permute(1, 0), buf.reshape(-1), buf.view("uint8"), next(iter(buf))):
        assert type(view) is bufsrv.Buffer
    assert [row.numpy().tolist() for row in buf] == [[0, 1, 2], [3, 4, 5]]
    assert len(buf) == 2


@pytest.mark.parametrize(
    "key",
    [2, -3, 10**30, (0, 0, 0), (..., ...), slice(0, 1, 0), "a", 1.0, True, [0], slice("a", 1)],
)
def test_a_bad_subscript_is_an_index_error(key):
    with pytest.raises(bufsrv.InvalidArgument) as caught:
        bufsrv.view(np.zeros((2, 2)))[key]
    assert isinstance(caught.value, IndexError)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda a: a.permute(0, 0), "each axis"),
        (lambda a: a.permute(None), "must be an integer"),
        (lambda a: a.reshape(None), "must be an integer"),
        (lambda a: a.permute(0), "each axis"),
        (lambda a: a.reshape(4), r"\(2, 3\) to \(4,\)"),
        (lambda a: a.reshape(-1, -1), "negative"),
        (lambda a: a.permute(1, 0).reshape(6), "needs a copy"),
        (lambda a: a.view("complex128"), "multiple of 16"),
        (lambda a: a[(None,) * 15], "limit is 16"),
    ],
)
def test_an_impossible_view_is_refused(action, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        action(bufsrv.view(np.zeros((2, 3))))
