"""Python's own operators and numbers give the right value with an array, or raise."""

import operator
import random
import weakref

import numpy as np
import pytest
import torch
from helpers import NUMPY_DTYPES, assert_same_bits

import bufsrv

INTEGERS = [name for name in NUMPY_DTYPES if "int" in name]


@pytest.mark.parametrize("values", [False, 1, [0.0], [0, 0], []])
def test_an_array_has_no_truth_value(client, device, values):
    for array in (client.put(values, device=device), bufsrv.view(np.array(values))):
        with pytest.raises(TypeError, match=r"no truth value.*numpy\(\).*is not None"):
            bool(array)


@pytest.mark.parametrize("compare", [operator.eq, operator.ne])
@pytest.mark.parametrize("values", [1, [1], [1, 1]])
def test_an_array_refuses_to_compare_values(client, device, values, compare):
    buf = client.put(values, device=device)
    for other in (1, True, 1.0, 1j, [1], (1, 1), range(1, 2), buf[...], bufsrv.view(np.ones(1))):
        for pair in ((buf, other), (other, buf)):
            with pytest.raises(TypeError, match=r"compare its numpy\(\)"):
                compare(*pair)
    with pytest.raises(TypeError, match=r"compare its numpy\(\)"):
        compare(buf, torch.tensor(values))


def test_numpy_compares_the_values_or_raises(client, device):
    buf = client.put([1, 2], device=device)
    for other in (np.int64(1), np.float64(1), np.array([1, 3])):
        for pair in ((buf, other), (other, buf)):
            if device == "cpu":
                assert operator.eq(*pair).tolist() == [True, False]
            else:
                with pytest.raises(bufsrv.InvalidArgument, match="copies it to the host"):
                    operator.eq(*pair)


def test_a_search_for_a_value_raises(client):
    labels = client.put([0, 1])
    for search in (
        lambda: 1 in labels,
        lambda: labels[1] in [0, 1],
        lambda: labels[1] in {0, 1},
        lambda: {1: "cat"}.get(labels[1:]),
        lambda: any(labels),
    ):
        with pytest.raises(TypeError, match=r"numpy\(\)"):
            search()


def test_an_array_is_still_itself_and_no_marker(client):
    first, second = client.put([1, 2]), client.put([1, 2])
    assert operator.eq(first, first)
    assert first not in (None, "stop", object())
    places, known = {first: 0, second: 1}, weakref.WeakSet([first])
    first.close()
    assert (places[first], places[second], first in known, second in known) == (0, 1, True, False)


def test_a_write_through_numpy_arrives_or_raises(client, device):
    buf = client.put([1, 2], device=device)
    if device == "cpu":
        buf.numpy()[:] = 7
    else:
        with pytest.raises(ValueError, match="read-only"):
            buf.numpy()[:] = 7
        with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
            bufsrv.copy(np.array(7), buf.numpy())
        bufsrv.copy(np.array(7), buf)
    assert buf.numpy().tolist() == [7, 7]


@pytest.mark.parametrize("dtype", INTEGERS)
def test_numbers_go_to_an_integer_dtype_as_in_numpy(client, device, dtype):
    rng, limits = random.Random(dtype), np.iinfo(dtype)
    near = [edge + step for edge in (limits.min, 0, limits.max) for step in (-1, 0, 1)]
    numbers = [*near, *(each + 0.5 for each in near), True, 2**53 + 1, 10**400, np.nan, -np.inf]
    for _ in range(150):
        a, b = rng.choice(numbers), rng.choice([0, 1, 2.5, *numbers])
        given = rng.choice([a, [a, b], ((b, 0), [1, a]), [np.zeros(2, dtype), [1, int(b == 1)]]])
        try:
            expected = np.array(given, dtype)
        except (OverflowError, ValueError):
            with pytest.raises(bufsrv.InvalidArgument, match=f"does not fit {dtype}"):
                client.put(given, dtype=dtype, device=device)
        else:
            assert_same_bits(client.put(given, dtype=dtype, device=device).numpy(), expected)


@pytest.mark.parametrize(
    "given",
    [range(257), [np.int64(300)], [np.float32("nan")], [np.zeros(1), [-1]], [torch.tensor(1), 256]],
)
def test_a_number_that_does_not_fit_is_found_anywhere_in_a_list(client, given):
    for call in (client.put, lambda each, **how: client.get_or_put("x", lambda: each, **how)):
        with pytest.raises(
            bufsrv.InvalidArgument, match="does not fit uint8, which holds 0 to 255"
        ):
            call(given, dtype=torch.uint8)


def test_in_a_dict_the_numbers_that_are_cast_must_fit(client):
    for entry in (300.0, [0.5, -1], [[np.inf]]):
        with pytest.raises(bufsrv.InvalidArgument, match=r"'k': .* does not fit uint8"):
            client.put({"fine": 1.0, "k": entry}, dtype="uint8")
    arrays = client.put({"cast": [255.5], "kept": [300, -1]}, dtype="uint8").numpy()
    assert_same_bits(arrays["cast"], np.uint8([255]))
    assert_same_bits(arrays["kept"], np.int64([300, -1]))


@pytest.mark.parametrize("number", [np.int64(300), np.float32(300), np.float64("nan")])
def test_a_numpy_scalar_must_fit_as_any_number_must(client, number):
    with pytest.raises(bufsrv.InvalidArgument, match="uint8"):
        client.put(number, dtype="uint8")
    assert client.put(type(number)(7), dtype="uint8").numpy().tolist() == 7
