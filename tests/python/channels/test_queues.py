"""A queue's jobs: when each is acknowledged, where it goes after a failure, and the queue's end."""

import asyncio
import contextlib
import os
import select
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import EFFORT, ROOT, channels, drain, eventually
from queues import fill_queue, left_in

import bufsrv


def value_of(frame):
    return int(frame.numpy())


def fail_on(frame):
    with contextlib.suppress(RuntimeError), frame:
        raise RuntimeError


@pytest.mark.timeout(170 * max(EFFORT, 1))
def test_failing_workers_lose_no_job_and_no_cut_stream_ends_well(serve, device):
    server, client = serve()
    client.close()
    rounds = 60 if device == "cpu" else 8  # On a GPU, each new worker makes a context.
    storm = [sys.executable, ROOT / "tests/python/support/worker_storm.py", server.address, device]
    subprocess.run([*storm, str(round(rounds * EFFORT)), "1"], check=True)


def frames_of(reader):
    for frame in reader:
        with frame:
            yield frame


def delegating_to(reader):
    yield from reader


def over_an_iterator_that_is_kept(reader, kept):
    kept.append(iter(reader))
    return kept[0]


@pytest.mark.parametrize(
    "loop",
    [
        lambda reader, _: reader,
        lambda reader, _: enumerate(reader),
        lambda reader, _: map(bufsrv.Buffer.torch, reader),
        lambda reader, _: frames_of(reader),
        lambda reader, _: delegating_to(reader),
        over_an_iterator_that_is_kept,
    ],
)
def test_an_exception_that_ends_a_loop_returns_its_frame_at_once(client, device, loop):
    fill_queue(client, 1, 2, device=device)
    reader, kept = client.reader("q"), []
    with contextlib.suppress(RuntimeError):
        for _item in loop(reader, kept):
            raise RuntimeError
    assert drain(reader) == [2, 1, "end"]


def test_a_failed_loop_returns_its_whole_batch_and_no_more(client):
    fill_queue(client, 1, 2, 3, 4, 5)
    reader, batch = client.reader("q"), []
    with contextlib.suppress(RuntimeError):
        for frame in reader:
            batch.append(frame)
            if len(batch) == 2:
                values = [value_of(batch.pop(0)), value_of(batch.pop(0))]
                if 4 in values:
                    raise RuntimeError
    assert drain(reader) == [5, 3, 4, "end"]


def test_a_cancelled_async_loop_returns_its_frame(client):
    fill_queue(client, 1, 2)
    reader = client.reader("q")

    async def work():
        async for _ in reader:
            await asyncio.sleep(60)

    with pytest.raises(asyncio.TimeoutError):
        asyncio.run(asyncio.wait_for(work(), 0.2))
    assert drain(reader) == [2, 1, "end"]


def test_a_lost_writer_is_no_failure_of_the_loop(client):
    with contextlib.suppress(RuntimeError), client.writer("q", 8, mode="queue") as writer:
        writer.send(1)
        raise RuntimeError
    with contextlib.suppress(bufsrv.WriterLost), client.reader("q") as reader:
        for _frame in reader:
            pass
    del _frame
    assert left_in(client, "q") == []


ASKS = {
    "recv": lambda reader: reader.recv(timeout=0),
    "arecv": lambda reader: asyncio.run(reader.arecv(timeout=0)),
    "wait": lambda reader: reader.wait(0),
    "wait for any": lambda reader: bufsrv.wait([reader], 0),
    "close": lambda reader: reader.close(),
}


@pytest.mark.parametrize("ask", ASKS)
def test_a_dropped_frame_is_acknowledged_when_its_reader_next_asks(client, device, ask):
    with client.writer("q", 8, slots=1, mode="queue", device=device) as writer:
        reader = client.reader("q")
        descriptor = reader.fileno()
        writer.send(1)
        assert value_of(reader.recv()) == 1
        assert select.select([descriptor], [], [], 0)[0]
        with pytest.raises(bufsrv.Timeout, match=f"pid {os.getpid()} holds 1"):
            writer.send(2, timeout=0.05)
        with contextlib.suppress(bufsrv.Timeout):
            assert not ASKS[ask](reader)
        eventually(lambda: ask == "close" or not select.select([descriptor], [], [], 0)[0])
        writer.send(2, timeout=10)
    reader.close()
    assert left_in(client, "q") == [2, "end"]


@pytest.mark.parametrize("waits", [bufsrv.Reader.recv, lambda reader: asyncio.run(reader.arecv())])
def test_a_frame_that_is_dropped_while_its_reader_waits_is_acknowledged(client, waits):
    with client.writer("q", 8, slots=1, mode="queue") as writer, ThreadPoolExecutor() as pool:
        reader = client.reader("q")
        writer.send(1)
        frame = reader.recv()
        waiting = pool.submit(waits, reader)
        time.sleep(0.1)
        del frame
        writer.send(2, timeout=0.8)
        assert value_of(waiting.result(10)) == 2


def test_a_frame_is_acknowledged_though_its_views_live(client, device, spawn):
    fill_queue(client, 1, device=device)
    code = """
        with client.reader("q").recv() as frame:
            view = frame.torch()
        send(0)
        receive()
    """
    other, worker = client.reader("q"), spawn(client.address, code)
    worker.receive()
    with pytest.raises(bufsrv.EndOfStream):
        other.recv(timeout=10)
    worker.kill()
    assert not other.wait(0.2)


def test_closing_a_view_settles_nothing(client):
    with client.writer("q", 8, mode="queue") as writer:
        writer.send({"x": 1})
    reader = client.reader("q")
    with contextlib.suppress(RuntimeError), reader.recv() as frame:
        frame["x"].close()
        raise RuntimeError
    assert reader.recv(timeout=0).deliveries == 2


def test_a_frame_that_went_back_keeps_its_views_and_its_slot_goes_on(client, device):
    writer = client.writer("q", 8, slots=1, mode="queue", device=device)
    reader = client.reader("q")
    writer.send({"x": 1})
    with contextlib.suppress(ZeroDivisionError), reader.recv() as frame:
        view = frame["x"].torch()
        raise ZeroDivisionError
    with reader.recv(timeout=0) as frame:
        assert (frame.redelivered, frame["x"].numpy()) == (True, 1)
    writer.send(2, timeout=20)
    assert (view.item(), drain(reader)) == (1, [2])


def test_a_returned_frame_goes_behind_those_that_wait(client):
    with client.writer("q", 8, mode="queue") as writer:
        reader = client.reader("q")
        writer.send(1), writer.send(2)
        fail_on(reader.recv())
        writer.send(3)
    assert drain(reader) == [2, 1, 3, "end"]


@pytest.mark.parametrize("waits", [bufsrv.Reader.recv, lambda reader: asyncio.run(reader.arecv())])
def test_a_returned_frame_goes_to_another_reader_that_waits(client, waits):
    with client.writer("q", 8, mode="queue") as writer, ThreadPoolExecutor() as pool:
        broken, healthy = client.reader("q"), client.reader("q")
        for job in range(10):
            writer.send(job)
            frame = broken.recv()
            waiting = pool.submit(waits, healthy)
            time.sleep(0.1)
            fail_on(frame)
            with pytest.raises(bufsrv.Timeout):
                broken.recv(timeout=0)
            with waiting.result(10) as frame:
                assert (value_of(frame), frame.deliveries) == (job, 2)


def test_twenty_failures_raise_once_and_discard_nothing(client):
    fill_queue(client, 1, 0, 2)
    reader, deliveries = client.reader("q"), []

    def work():
        for frame in reader:
            with contextlib.suppress(ZeroDivisionError), frame:
                if value_of(frame) == 0:
                    deliveries.append(frame.deliveries)
                    raise ZeroDivisionError

    for count in (20, 40):
        with pytest.raises(bufsrv.Error, match=f"20 times on frame 1 of .* pid {os.getpid()}") as e:
            work()
        assert (type(e.value), deliveries) == (bufsrv.Error, list(range(1, count + 1)))
    assert (drain(reader), reader.dropped) == ([0, "end"], 0)


def test_deliveries_count_the_readers_that_died(client, spawn):
    fill_queue(client, 1)
    for count in (1, 2, 3):
        worker = spawn(
            client.address, "f = client.reader('q').recv(); send(f.deliveries); receive()"
        )
        assert worker.receive() == count
        worker.kill()
    with client.reader("q").recv() as frame:
        assert (frame.deliveries, frame.redelivered) == (4, True)
    assert left_in(client, "q") == []


@pytest.mark.parametrize("fails", [False, True])
def test_a_queue_ends_only_when_no_other_reader_is_at_work(client, device, fails):
    fill_queue(client, 1, 2, device=device)
    slow, quick = client.reader("q"), client.reader("q")
    frame = slow.recv()
    frame.torch()
    assert drain(quick) == [2]
    with pytest.raises(bufsrv.Timeout, match=f"pid {os.getpid()} is still at work"):
        quick.recv(timeout=0)
    with ThreadPoolExecutor() as pool:
        rest = pool.submit(lambda: [value_of(each) for each in quick])
        time.sleep(0.1)
        assert not rest.done()
        frame.close(failed=fails)
        assert rest.result(10) == [1] * fails


def by_select(reader):
    frames = []
    while select.select([reader], [], [], 10)[0]:
        try:
            frames.append(reader.recv(timeout=0))
        except bufsrv.Timeout:
            pass
        except bufsrv.EndOfStream:
            return frames
    raise TimeoutError


def by_asyncio(reader):
    async def collect():
        return [frame async for frame in reader]

    return asyncio.run(collect())


@pytest.mark.parametrize("take", [list, by_select, by_asyncio])
def test_readers_that_keep_their_last_frames_meet_at_a_barrier(client, take):
    fill_queue(client, *range(6))
    readers, barrier = [client.reader("q") for _ in range(3)], threading.Barrier(3, timeout=20)
    firsts = [reader.recv() for reader in readers]

    def rank(reader):
        frames = take(reader)
        barrier.wait()
        return frames

    with ThreadPoolExecutor() as pool:
        frames = firsts + [frame for each in pool.map(rank, readers) for frame in each]
    assert sorted(map(value_of, frames)) == list(range(6))
    del frames, firsts
    eventually(lambda: not channels(client)[0]["writers"])


def test_a_reader_that_has_left_its_loop_holds_no_other_up(client):
    fill_queue(client, 1, 2)
    first, second = client.reader("q"), client.reader("q")
    for frame in first:  # noqa: B007
        break
    assert drain(second) == [2, "end"]
    frame.close(failed=True)
    assert drain(second) == [1]


@pytest.mark.parametrize("slots", [1, 2, 8])
def test_a_thread_that_waits_for_its_own_dropped_frame_is_told_and_loses_nothing(client, slots):
    with client.writer("q", 8, mode="queue", slots=slots) as out:
        reader = client.reader("q")
        out.send(0)
        reader.recv()
        for value in range(1, slots):
            out.send(value)
        with pytest.raises(bufsrv.InvalidArgument, match="also the queue's only reader"):
            out.send(slots)
        with pytest.raises(bufsrv.Timeout, match="also the queue's only reader"):
            out.send(slots, timeout=0)
        reader.close(failed=True)
    assert left_in(client, "q") == [*range(1, slots), 0, "end"]


@pytest.mark.parametrize("case", ["another thread reads", "another reader", "another queue"])
def test_a_writer_waits_for_a_slot_that_can_still_come_free(client, case):
    def receive_late():
        time.sleep(1.3)  # longer than a writer waits before it looks for a deadlock
        if case == "another thread reads":
            reader.wait(0)
        else:
            other.recv().close()

    slots = 2 if case == "another reader" else 1
    with (
        client.writer("q", 8, mode="queue", slots=slots) as out,
        client.writer("r", 8, mode="queue", slots=1) as second,
        ThreadPoolExecutor(1) as thread,
    ):
        reader = client.reader("q")
        for value in range(slots):
            out.send(value)
        if case == "another thread reads":
            thread.submit(lambda: value_of(reader.recv())).result()
        else:
            reader.recv()
            other = client.reader("q" if case == "another reader" else "r")
        second.send(0)
        late = thread.submit(receive_late)
        (second if case == "another queue" else out).send(9)
        late.result()


@pytest.mark.parametrize("is_caught", [False, True])
def test_a_pool_that_reads_ahead_loses_no_job_that_it_cancels(client, is_caught):
    def work(frame):
        with frame:
            at_end.wait(10)
            if value_of(frame) == 1:
                raise OSError("the disk is full")
            time.sleep(0.05)
            done.append(value_of(frame))

    fill_queue(client, *range(20))
    done, at_end = [], threading.Event()
    with (
        contextlib.suppress(OSError),
        client.reader("q") as reader,
        ThreadPoolExecutor(2) as pool,
        contextlib.suppress(OSError if is_caught else ()),
    ):
        results = pool.map(work, reader)
        at_end.set()
        list(results)
    assert len(done) < 19
    assert sorted(done + left_in(client, "q")[:-1]) == list(range(20))


def test_jobs_that_are_cancelled_before_the_first_has_ended_return(client):
    def work(frame):
        with frame:
            began.set()
            cancelled.wait(10)

    fill_queue(client, *range(4))
    began, cancelled = threading.Event(), threading.Event()
    with client.reader("q") as reader, ThreadPoolExecutor(1) as pool:
        pool.map(work, reader)
        began.wait(10)
        pool.shutdown(wait=False, cancel_futures=True)
        cancelled.set()
    assert left_in(client, "q") == [1, 2, 3, "end"]


def test_a_loop_that_closes_some_frames_and_skips_the_last_leaves_none(client):
    fill_queue(client, *range(4))
    with client.reader("q") as reader:
        for frame in reader:
            if value_of(frame) < 2:
                frame.close()
    del frame
    assert left_in(client, "q") == []
