"""Waiting for many readers: wait(), fileno() and asyncio."""

import asyncio
import contextlib
import os
import random
import select
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from helpers import EFFORT, MIB, drain, eventually, paused, write_slowly

import bufsrv


@pytest.fixture
def pairs(client):
    def open_pairs(count, size=8, **options):
        options = {"device": "cpu"} | options
        writers = [client.writer(f"c{index}", size, **options) for index in range(count)]
        return writers, [client.reader(f"c{index}") for index in range(count)]

    return open_pairs


def is_readable(reader, seconds=0):
    return bool(select.select([reader], [], [], seconds)[0])


async def longest_stall(awaitable):
    """The result, and the longest that the loop went without running another task meanwhile."""
    task, longest = asyncio.ensure_future(awaitable), 0
    while not task.done():
        start = time.monotonic()
        await asyncio.sleep(0.005)
        longest = max(longest, time.monotonic() - start)
    return task, longest


def test_wait_gives_the_ready_readers_in_order_and_takes_nothing(pairs, device):
    writers, readers = pairs(4, device=device)
    assert bufsrv.wait(readers, 0) == bufsrv.wait(readers, 0.02) == []
    threading.Timer(0.05, writers[2].send, [5]).start()
    assert bufsrv.wait(iter(readers)) == [readers[2]]
    writers[0].close()
    readers[3].close()
    assert readers[0].wait(20)
    assert bufsrv.wait(readers) == [readers[0], readers[2], readers[3]]
    assert (drain(readers[0]), drain(readers[2])) == (["end"], [5])


def test_wait_on_more_readers_than_one_thread_watches(pairs):
    writers, readers = pairs(150, slots=1)
    for index in (149, 0, 127):
        threading.Timer(0.02, writers[index].send, [index]).start()
        assert [drain(each) for each in bufsrv.wait(readers, 1.5)] == [[index]]


@pytest.mark.parametrize("call", ["bufsrv.wait(readers, 0.001)", "asyncio.run(poll())"])
def test_repeated_waits_pile_up_neither_threads_nor_descriptors(client, spawn, call):
    code = f"""
        import asyncio, psutil
        writers = [client.writer(str(index), 8, slots=1, device="cpu") for index in range(300)]
        readers = [client.reader(str(index)) for index in range(300)]
        async def poll():
            calls = (reader.arecv(timeout=0.02) for reader in readers)
            await asyncio.gather(*calls, return_exceptions=True)
        process = psutil.Process()
        threads, descriptors, end = process.num_threads(), process.num_fds(), time.monotonic() + 2
        while time.monotonic() < end:
            {call}
        send((process.num_threads() - threads, process.num_fds() - descriptors))
    """
    threads, descriptors = spawn(client.address, code).result()
    assert threads <= 3
    assert descriptors <= 3


def test_wait_ends_on_a_close_a_death_and_ctrl_c(serve):
    server, client = serve()
    writer = client.writer("c", 8)
    first, second = client.reader("c"), client.reader("c")
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        bufsrv.wait([first])
    threading.Timer(0.05, first.close).start()
    assert bufsrv.wait([first, second]) == [first]
    threading.Timer(0.05, server.close).start()
    with pytest.raises(bufsrv.Unavailable):
        bufsrv.wait([second])[0].recv()
    writer.close()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([],), "never end"), (([1],), "takes Readers"), (("c",), "a list"), (([], -1), "timeout")],
)
def test_wait_names_bad_arguments(arguments, message):
    with pytest.raises(bufsrv.InvalidArgument, match=message):
        bufsrv.wait(*arguments)


@pytest.mark.parametrize("mode", ["broadcast", "queue", "latest"])
def test_the_descriptor_is_readable_exactly_while_recv_would_not_wait(pairs, mode):
    (writer,), (reader,) = pairs(1, mode=mode)
    rng, unread = random.Random(3), 0
    for _ in range(int(200 * EFFORT)):
        if unread < 7 and rng.random() < 0.5:
            writer.send(1)
            unread = 1 if mode == "latest" else unread + 1
        elif unread:
            reader.recv(timeout=0).close()
            unread -= 1
        assert is_readable(reader, 1.5 if unread else 0) == (unread > 0)
    drain(reader)
    writer.close()
    assert is_readable(reader, 20)
    assert drain(reader) == ["end"]
    assert not is_readable(reader, 0.02)
    number = reader.fileno()
    reader.close()
    assert reader.fileno() == number
    assert is_readable(reader, 20)


@pytest.mark.gpu
def test_a_frame_is_ready_only_when_its_gpu_work_has_ended(pairs, side):
    (writer,), (reader,) = pairs(1, 4096, device="cuda")
    waits = [
        lambda: bufsrv.wait([reader]) and reader.recv(timeout=0, stream=other),
        lambda: is_readable(reader, 20) and reader.recv(timeout=0, stream=other),
        lambda: asyncio.run(reader.arecv(stream=other)),
    ]
    other = torch.cuda.Stream()
    for wait in waits:
        with writer.loan(1024, "int32", stream=side) as frame:
            write_slowly(frame.torch().zero_(), side)
        assert bufsrv.wait([reader], 0) == []
        frame = wait()
        assert side.query()
        assert frame.torch().min() == 7


def test_async_for_and_asend_pass_a_stream_through_few_slots(pairs, device):
    (writer,), (reader,) = pairs(1, 2 * MIB, slots=2, device=device)
    sizes = [1, 2 * MIB] * 10

    async def produce():
        with writer:
            for index, size in enumerate(sizes):
                await writer.asend(np.full(size, index, "uint8"), metadata={"i": str(index)})

    async def consume():
        return [(f.nbytes, int(f.numpy()[-1]), f.metadata["i"]) async for f in reader]

    async def main():
        return (await asyncio.gather(produce(), consume()))[1]

    assert asyncio.run(main()) == [(size, i, str(i)) for i, size in enumerate(sizes)]


def test_calls_on_one_endpoint_take_turns_in_order(pairs):
    (writer,), (reader,) = pairs(1, 1024, slots=2)

    async def receive():
        return (await reader.arecv()).unpack()

    async def main():
        sends = [writer.asend(bufsrv.pack(index)) for index in range(100)]
        return (await asyncio.gather(*(receive() for _ in range(100)), *sends))[:100]

    assert asyncio.run(main()) == list(range(100))


@pytest.mark.parametrize("mode", ["broadcast", "queue"])
@pytest.mark.parametrize("size", [1, MIB // 4])
def test_a_cancelled_call_takes_nothing_and_sends_nothing(pairs, device, mode, size):
    (writer,), (reader,) = pairs(1, 8 * size, slots=2, mode=mode, device=device)
    rng, sent, received = random.Random(7), [], []

    async def perhaps(call):
        task = asyncio.ensure_future(call)
        for _ in range(rng.randrange(4)):
            await asyncio.sleep(rng.choice([0, 0, 1e-3]))
        task.cancel()
        await asyncio.wait([task])
        return [] if task.cancelled() else [task.result()]

    async def produce():
        with writer:
            for index in range(int(300 * EFFORT)):
                sent.extend(index for _ in await perhaps(writer.asend(np.full(size, index))))

    async def consume():
        with contextlib.suppress(bufsrv.EndOfStream):
            while True:
                received.extend(
                    (int(f.numpy()[-1]), f.redelivered) for f in await perhaps(reader.arecv())
                )

    async def main():
        await asyncio.gather(produce(), consume())

    asyncio.run(main())
    assert 0 < len(sent) < int(300 * EFFORT)
    assert received == [(index, False) for index in sent]


def test_async_calls_fail_as_the_others_do(pairs, client):
    (writer,), (reader,) = pairs(1, slots=1)

    async def main():
        with pytest.raises(bufsrv.Timeout, match=r"no frame came within 0\.02s"):
            await reader.arecv(timeout=0.02)
        with pytest.raises(bufsrv.InvalidArgument, match="slot_bytes"):
            await writer.asend(np.zeros(9))
        await writer.asend(1, timeout=0)
        with pytest.raises(bufsrv.Timeout, match=r"within 0\.02s"):
            await writer.asend(2, timeout=0.02)
        with pytest.raises(bufsrv.InvalidArgument, match="timeout"):
            await reader.arecv(timeout=-1)
        assert (await reader.arecv(timeout=0)).numpy() == 1
        with pytest.raises(bufsrv.NotFound):
            await client.aget("none")
        with pytest.raises(bufsrv.Timeout):
            await client.aget("none", timeout=0.02)
        asyncio.get_running_loop().call_later(0.02, reader.close)
        with pytest.raises(bufsrv.InvalidArgument, match="closed"):
            await asyncio.wait_for(reader.arecv(), 1.5)

    asyncio.run(main())


def test_a_killed_writer_is_reported(client, spawn):
    child = spawn(client.address, 'w = client.writer("c", 8, device="cpu"); w.send(1); receive()')
    reader = client.reader("c")

    async def main():
        assert (await reader.arecv()).numpy() == 1
        asyncio.get_running_loop().call_later(0.02, child.process.kill)
        with pytest.raises(bufsrv.WriterLost):
            await reader.arecv()

    asyncio.run(main())


def test_a_queues_frame_goes_back_when_its_async_loop_fails(pairs, client):
    (writer,), (reader,) = pairs(1, mode="queue")
    writer.send(1)

    async def fail():
        async for _ in reader:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        asyncio.run(fail())
    assert client.reader("c0").recv(timeout=5).redelivered


def test_aget_waits_for_a_name_and_a_cancelled_one_holds_nothing(serve, device):
    _, client = serve()

    async def main():
        loop = asyncio.get_running_loop()
        loop.call_later(0.02, lambda: client.put({"a": [1]}, "x", device=device))
        first = await client.aget("x", timeout=None)
        loop.call_later(0.02, lambda: client.put([2], "x", device=device))
        second = await client.aget("x", timeout=20, newer_than=first.version)
        assert (first["a"].numpy(), second.numpy()) == (1, 2)
        for turns in range(60):
            task = asyncio.ensure_future(client.aget("x" if turns % 2 else "y", timeout=None))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])

    asyncio.run(main())
    client.put([3], "y")
    eventually(lambda: [item.holders for item in client.list()] == [(), ()])


def test_no_call_needs_the_loops_executor(pairs, client):
    (writer,), (reader,) = pairs(1, 2 * MIB)
    client.put(1, "x", device="cpu")
    release = threading.Event()

    async def calls():
        assert (await client.aget("x", timeout=5)).numpy() == 1
        with pytest.raises(bufsrv.Timeout):
            await client.aget("none", timeout=0.05)
        await writer.asend(np.zeros(2 * MIB, "uint8"), timeout=5)
        assert (await reader.arecv(timeout=5)).nbytes == 2 * MIB

    async def main():
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, release.wait)
        try:
            await asyncio.wait_for(calls(), 20)
        finally:
            release.set()

    asyncio.run(main())


def test_calls_that_are_stuck_on_one_daemon_keep_no_other_past_its_timeout(serve, spawn, client):
    server, _ = serve()
    client.put(1, "x", device="cpu")
    code = f"""
        import asyncio
        stuck = bufsrv.connect({server.address!r})
        async def main():
            calls = [asyncio.ensure_future(stuck.aget("x", timeout=None)) for _ in range(40)]
            await asyncio.sleep(0.2)
            start = time.monotonic()
            await asyncio.gather(client.aget("x", timeout=0.1), return_exceptions=True)
            send(time.monotonic() - start)
            os._exit(0)
        send(0)
        receive()
        if os.fork() == 0:  # so that each call must connect first
            asyncio.run(main())
        os.wait()
    """
    child = spawn(client.address, code)
    child.receive()
    with paused(server.pid):
        child.send()
        assert child.receive() < 3


def test_a_thousand_waits_take_few_threads(pairs, client):
    writers, readers = pairs(200, slots=4)

    async def main():
        before = psutil.Process().num_threads()
        calls = [reader.arecv() for reader in readers * 4]
        calls += [client.aget("x", timeout=None) for _ in range(200)]
        results = asyncio.gather(*calls)
        await asyncio.sleep(0.2)
        assert psutil.Process().num_threads() <= before + 3
        client.put(1, "x", device="cpu")
        for writer in writers * 4:
            writer.send(1)
        assert sum(int(each.numpy()) for each in await results) == 1000

    asyncio.run(main())


def test_every_wait_hears_a_burst_on_many_channels(pairs):
    writers, readers = pairs(300, slots=1)

    async def main():
        for value in range(3):
            calls = asyncio.gather(*(reader.arecv() for reader in readers))
            await asyncio.sleep(0.05)
            for writer in writers:
                writer.send(value)
            assert {int(frame.numpy()) for frame in await calls} == {value}
            del calls

    asyncio.run(asyncio.wait_for(main(), 20))


def test_a_fork_leaves_the_parents_waits_alone(client, spawn):
    code = """
        import asyncio, gc, os
        writer, reader = client.writer("c", 8, device="cpu"), client.reader("c")
        loop = asyncio.new_event_loop()
        task = loop.create_task(reader.arecv(timeout=20))
        loop.run_until_complete(asyncio.sleep(0.05))
        if os.fork() == 0:
            task.get_coro().close()
            os._exit(0)
        os.wait()
        writer.send(3)
        loop.run_until_complete(asyncio.sleep(0.3))
        send(int(loop.run_until_complete(task).numpy()))
    """
    assert spawn(client.address, code).result() == 3


def test_a_paused_daemon_does_not_block_the_loop_and_a_dead_one_ends_each_wait(serve):
    server, client = serve()
    full, idle = client.writer("full", 8, slots=1), client.writer("idle", 8)
    full.send(1)
    reader = client.reader("idle")
    client.writer("idle", 8).send(1)  # of which the reader has to ask the daemon

    async def main():
        with paused(server.pid):
            for call in (client.aget("x", timeout=0.6), full.asend(2, timeout=0.6)):
                task, longest = await longest_stall(call)
                assert isinstance(task.exception(), bufsrv.Timeout)
                assert longest < 0.4
            task, longest = await longest_stall(reader.arecv(timeout=0.6))
            assert task.exception() is None or isinstance(task.exception(), bufsrv.Timeout)
            assert longest < 0.4
        await asyncio.sleep(0.1)
        drain(reader)
        calls = client.aget("x", timeout=None), full.asend(2), reader.arecv()
        results = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0.05)
        server.close()
        assert [type(each) for each in await results] == [bufsrv.Unavailable] * 3

    asyncio.run(main())
    idle.close()


def test_ctrl_c_ends_a_program_that_waits(client, spawn):
    code = """
        import asyncio
        async def main():
            with client.writer("c", 8, device="cpu") as writer:
                writer.wait_readers(1)
                asyncio.get_running_loop().call_later(0.05, send, "waiting")
                await asyncio.gather(client.reader("c").arecv(), client.aget("x", timeout=None))
        asyncio.run(main())
    """
    child = spawn(client.address, code)
    reader = client.reader("c")
    assert child.receive() == "waiting"
    child.process.send_signal(signal.SIGINT)
    assert child.process.wait(20) == -signal.SIGINT
    with pytest.raises(bufsrv.WriterLost):
        reader.recv(timeout=20)


def test_waits_work_without_futex_waitv(client, spawn):
    code = """
        import asyncio, ctypes, errno, struct, threading
        # A seccomp filter, under which it fails as it does before Linux 5.16.
        rules = [(0x20, 0, 0, 0)]
        rules += (0x15, 0, 1, 449), (6, 0, 0, 0x50000 | errno.ENOSYS)
        rules.append((6, 0, 0, 0x7FFF0000))
        table = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *r) for r in rules))
        libc = ctypes.CDLL(None)
        assert libc.prctl(38, 1, 0, 0, 0) == 0
        assert libc.prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(table)), 0, 0) == 0
        writers = [client.writer(name, 8, device="cpu") for name in "ab"]
        readers = [client.reader(name) for name in "ab"]
        threading.Timer(0.05, writers[1].send, [1]).start()
        assert bufsrv.wait(readers, 1.5) == [readers[1]]
        threading.Timer(0.05, writers[0].send, [2]).start()
        send(int(asyncio.run(asyncio.wait_for(readers[0].arecv(), 1.5)).numpy()))
    """
    assert spawn(client.address, code).result() == 2
