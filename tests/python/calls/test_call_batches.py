"""Which calls go together, and how their results and failures are told apart."""

import asyncio
import random
import time

import numpy as np
import pytest
import torch
from helpers import eventually
from replicas import Gated, wait_for

import bufsrv


def together(stub, requests):
    """Each call's reply or error. The calls arrive in order."""

    async def main():
        return await asyncio.gather(*(stub.acall(x, 60) for x in requests), return_exceptions=True)

    return asyncio.run(main())


def test_only_equal_structures_are_stacked(client, replica, threads):
    gated = Gated()
    stub = replica(gated, max_batch=3)
    gated.occupy(threads, stub)
    kinds = [
        lambda n: np.full(2, n),
        lambda n: np.full(3, n),
        lambda n: np.full(2, n, "f4"),
        lambda n: {"a": np.full(2, n)},
        lambda n: {"b": np.full(2, n)},
        lambda n: (np.full(2, n), "x"),
        lambda n: (np.full(2, n), "y"),
    ]
    requests = [make(n) for n in range(4) for make in kinds] + ["text"] * 2
    replies = [threads.submit(stub, each) for each in requests]
    wait_for(client, waiting=len(requests))
    gated.open()
    np.testing.assert_equal([each.result() for each in replies], requests)

    def size(batch):
        if isinstance(batch, (dict, tuple)):
            return size(next(iter(batch.values() if isinstance(batch, dict) else batch)))
        return 0 if isinstance(batch, str) else len(batch)

    assert sorted(map(size, gated.seen[1:])) == [0] * 2 + [1] * 7 + [3] * 7


def test_tensors_and_numpy_arrays_share_a_batch(replica):
    stub = replica(lambda x: {"size": np.full(len(x[0]), len(x[0]))}, max_batch=2, max_wait=30)
    ours, theirs = together(stub, [[np.ones(2, "f4")], [torch.ones(2)]])
    assert (type(ours["size"]), type(theirs["size"])) == (np.ndarray, torch.Tensor)
    assert ours["size"] == theirs["size"] == 2


def test_max_wait_is_for_calls_that_come_later(replica, threads):
    stub = replica(lambda x: np.full(len(x), len(x)), max_batch=3, max_wait=1)
    start = time.monotonic()
    first = threads.submit(stub, np.ones(1))
    time.sleep(0.1)
    assert stub(np.ones(1)) == first.result() == 2
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize("stack", [True, False])
def test_random_calls_get_their_own_replies(replica, device, stack):
    def model(request):
        x = request["x"]
        return {"sum": x.sum(-1), "flipped": x.flip(-1).mT, "wide": x.repeat_interleave(70, -1)}

    function = model if stack else lambda requests: list(map(model, requests))
    options = {"max_batch": 16, "stack": stack, "device": device, "framework": "torch"}
    stub, _ = replica(function, **options), replica(function, **options)
    rng = random.Random(0)
    shapes = [(1, 1), (3, 5), (2, 0), (3, 2001), (1, 40_000)]
    requests = [
        {
            "x": torch.randint(9, rng.choice(shapes), dtype=torch.int32).to(
                rng.choice(["cpu", device])
            )
        }
        for _ in range(120)
    ]
    for request, reply in zip(requests, together(stub, requests), strict=True):
        torch.testing.assert_close(reply, model(request))


@pytest.mark.parametrize("stack", [True, False])
def test_one_bad_request_fails_no_other(client, replica, stack):
    sizes = []

    def invert(batch):
        sizes.append(len(batch))
        values = np.array(batch)
        for each in batch:
            each *= 0  # The next try must not see this.
        if not values.all():
            raise ZeroDivisionError
        return 1 / values if stack else list(1 / values)

    stub = replica(invert, max_batch=4, max_wait=30, stack=stack)
    replies = together(stub, [np.array([value]) for value in (1.0, 2.0, 0.0, 4.0)])
    assert "ZeroDivisionError" in str(replies.pop(2))
    assert (np.concatenate(replies).tolist(), sizes) == ([1, 0.5, 0.25], [4, 1, 1, 1, 1])
    wait_for(client, calls=4, failures=1)


def test_an_exception_in_a_list_fails_its_call_alone(replica):
    runs = []

    def answer(words):
        runs.append(len(words))
        return [{"a": ValueError("no a"), "b": lambda: 0}.get(word, word * 2) for word in words]

    a, b, c = together(replica(answer, max_batch=3, max_wait=30, stack=False), "abc")
    assert [type(a), type(b), c, runs] == [bufsrv.RemoteError, bufsrv.RemoteError, "cc", [3]]
    assert "ValueError: no a" in str(a)


@pytest.mark.parametrize(
    ("function", "stack", "complaint"),
    [
        (lambda x: np.array(x.sum()), True, r"returned an array of shape \(\) for 1 call"),
        (lambda x: (x, np.ones(7)), True, r"shape \(7,\) .* each array's first axis"),
        (lambda x: list(x[:, :2]), True, r"shape \(2,\) for 1 call"),
        (lambda x: [{"boxes": row[:2]} for row in x], True, r"shape \(2,\) for 1 call"),
        (lambda x: x.max(), True, "float64 with no array"),
        (lambda x: tuple(x[:, 0].tolist()), True, "tuple with no array"),
        (lambda x: {"labels": x[:, 0].tolist()}, True, "dict with no array"),
        (lambda x: np.array(["a"] * len(x)), True, "reply has a ndarray that is not a plain"),
        (lambda x: [1, 2, 3], True, "a list of 3 for 1 call"),
        (lambda x: [], False, "a list of 0 for 1 call"),
        (np.stack, False, "must return a list .* not a ndarray"),
    ],
)
@pytest.mark.filterwarnings("ignore:a list in a stacked result")
def test_a_result_that_cannot_be_split_is_an_error(replica, function, stack, complaint):
    stub = replica(function, max_batch=2, max_wait=30, stack=stack)
    for error in together(stub, [np.ones(5)] * 2):
        with pytest.raises(bufsrv.RemoteError, match=complaint):
            raise error


def test_a_request_that_cannot_be_stacked_is_an_error(replica):
    with pytest.raises(bufsrv.RemoteError, match=r"request has a MaskedArray .* stack=False"):
        replica(len, max_batch=2)(np.ma.ones(2))


def test_a_list_of_values_is_split_and_other_values_go_to_every_call(replica):
    requests = [np.array(3), np.array(4)]
    stub = replica(lambda x: [str(each) for each in x], max_batch=2, max_wait=30)
    assert together(stub, requests) == ["3", "4"]
    stub = replica(lambda x: [x, x + 1, ("a", "b")], "g", max_batch=2, max_wait=30)
    assert together(stub, requests) == [[3, 4, ("a", "b")], [4, 5, ("a", "b")]]


def test_no_caller_sees_anothers_item_of_a_nested_list(replica):
    stub = replica(lambda x: {"x": x, "odd": x[x % 2 == 1].tolist()}, max_batch=2, max_wait=30)
    with pytest.warns(RuntimeWarning, match="run again singly"):
        replies = together(stub, [np.array(3), np.array(4)])
    assert replies == [{"x": 3, "odd": [3]}, {"x": 4, "odd": []}]


def test_calls_that_are_late_or_cancelled_are_not_started(client, replica, threads):
    gated = Gated()
    stub = replica(gated)
    gated.occupy(threads, stub)

    async def main():
        cancelled = asyncio.ensure_future(stub.acall(1))
        with pytest.raises(bufsrv.Timeout, match=r"no reply within 100ms: the replicas are busy"):
            await stub.acall(2, timeout=0.1)
        cancelled.cancel()
        unattended = asyncio.ensure_future(stub.acall(3, timeout=0.2))
        await asyncio.sleep(0.05)
        with pytest.raises(bufsrv.Timeout):
            stub(4, timeout=0.3)  # Meanwhile the loop cannot withdraw its call.
        gated.open()
        assert stub(5) == 5
        with pytest.raises(bufsrv.Timeout):
            await unattended

    asyncio.run(main())
    assert gated.seen == [-1, 5]


def test_a_call_that_runs_out_while_its_batch_fills_is_not_started(replica, threads):
    gated = Gated()
    gated.open()
    stub = replica(gated, max_batch=2, max_wait=30, stack=False)
    with pytest.raises(bufsrv.Timeout):
        stub("late", timeout=0.3)
    assert together(stub, ["next"]) == ["next"]
    assert gated.seen == [["next"]]


def test_the_reply_to_a_call_that_was_given_up_reaches_no_other(replica):
    gated = Gated()
    stub = replica(gated)
    for size in 10, 100_000:
        with pytest.raises(bufsrv.Timeout, match="has it in hand" if size == 10 else "busy"):
            stub(np.zeros(size), timeout=0.5)
        eventually(lambda: gated.seen)
    gated.open()
    assert [stub(np.full(10, n))[0] for n in range(1, 6)] == [1, 2, 3, 4, 5]


@pytest.mark.gpu
def test_a_function_may_return_the_same_memory_while_the_gpu_is_behind(replica):
    output = torch.zeros(4, 1000, device="cuda")  # as a CUDA graph does

    def slow(x):
        torch.cuda._sleep(10_000_000)
        return torch.mul(x, 2, out=output[: len(x)])

    stub = replica(slow, framework="torch", device="cuda", max_batch=4)
    replies = together(stub, [np.full(1000, n, "f4") for n in range(100)])
    assert [set(each) for each in replies] == [{2 * n} for n in range(100)]
