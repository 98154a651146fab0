"""Callers, replicas and daemons that end, well or not."""

import asyncio
import copy
import os
import signal
import time

import numpy as np
import pytest
from helpers import EFFORT, MIB, ROOT, eventually, paused, run_python
from replicas import Gated, Replica, service, wait_for

import bufsrv

# It reports each batch, and then does as it is told.
OBEYS = """
    def obey(batch):
        send(batch)
        exec(receive())
        return batch

    try:
        client.serve("f", obey, max_batch=8, stack=False, framework="numpy")
    except KeyboardInterrupt:
        send("interrupted")
    else:
        send("returned")
"""


@pytest.mark.parametrize("death", ["os.kill(os.getpid(), 9)", "os._exit(0)", "sys.exit(0)"])
def test_the_calls_of_a_replica_that_dies_wait_for_the_next(serve, spawn, threads, death):
    _, client = serve()
    stub = client.stub("f")
    replies = [threads.submit(stub, "sync"), threads.submit(asyncio.run, stub.acall("async"))]
    wait_for(client, waiting=2)
    for order in death, "pass":
        replica = spawn(client.address, OBEYS)
        assert sorted(replica.receive()) == ["async", "sync"]
        replica.send(order)
        wait_for(client, waiting=2 if order == death else 0)
    assert [each.result() for each in replies] == ["sync", "async"]


def test_a_call_that_kills_three_replicas_fails_alone(serve, spawn, threads):
    _, client = serve()
    stub, words = client.stub("f"), ["a", "poison", "b"]
    replies = {word: threads.submit(stub, word) for word in words}
    batches = []
    while not all(each.done() for each in replies.values()):
        wait_for(client, replicas=0, waiting=sum(not each.done() for each in replies.values()))
        replica = spawn(client.address, OBEYS)
        while True:
            batches.append(replica.receive())
            if "poison" in batches[-1]:
                replica.kill()
                break
            replica.send("pass")
            replies[batches[-1][0]].result()
            if len(batches) == 5:
                break
        if batches[-1] == ["poison"]:
            replies["poison"].exception()
    assert list(map(len, batches)) == [3, 3, 1, 1, 1]
    assert [replies[word].result() for word in "ab"] == ["a", "b"]
    with pytest.raises(bufsrv.RemoteError, match="3 replicas have died with this call in hand"):
        replies["poison"].result()
    assert service(client)["failures"] == 1


def test_ctrl_c_ends_serve_and_counts_as_no_death(serve, spawn, threads):
    _, client = serve()
    reply = threads.submit(client.stub("f"), "x")
    for _ in range(3):
        replica = spawn(client.address, OBEYS)
        assert replica.receive() == ["x"]
        os.kill(replica.pid, signal.SIGINT)
        assert replica.result() == "interrupted"
    replica = spawn(client.address, OBEYS)
    replica.receive()
    replica.send("pass")
    assert reply.result() == "x"
    os.kill(replica.pid, signal.SIGINT)  # while it is idle
    assert replica.result() == "interrupted"


def test_a_replica_that_closes_its_client_answers_its_batch(serve, spawn, threads):
    _, client = serve()
    replica = spawn(client.address, OBEYS)
    reply = threads.submit(client.stub("f"), "x", 30)
    replica.receive()
    replica.send("client.close(); batch[0] *= 1 << 20")  # The reply needs a larger buffer.
    assert replica.result() == "returned"
    assert reply.result() == "x" * MIB


def test_a_failure_that_follows_a_close_goes_to_another_replica(serve, spawn, threads, replica):
    _, client = serve()
    stopping = spawn(client.address, OBEYS)
    reply = threads.submit(client.stub("f"), "x", 30)
    stopping.receive()
    stopping.send("client.close(); client.stub('next')")
    assert stopping.result() == "returned"
    replica(str.upper, client=client)
    assert reply.result() == "X"


def test_a_replica_that_always_fails_at_once_fails_few_calls(client, replica, threads):
    stub = replica(lambda _: time.sleep(0.002))
    replica(lambda _: 1 / 0)
    wait_for(client, replicas=2)
    failures = [each.exception() for each in [threads.submit(stub, 1) for _ in range(500)]]
    assert failures.count(None) > 300


def test_a_child_that_the_function_forks_answers_nothing(serve, spawn):
    _, client = serve()
    code = """
        def fork(_):
            child = os.fork()
            return child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

        try:
            client.serve("f", fork, framework="numpy")
        except bufsrv.Error as error:
            sys.exit(7 if "only the parent serves" in str(error) else 1)
    """
    spawn(client.address, code)
    assert [client.stub("f")(None, 30) for _ in range(2)] == [7, 7]


def test_ctrl_c_withdraws_a_call(serve, spawn):
    _, client = serve()
    code = """
        try:
            client.stub("f")(1)
        except KeyboardInterrupt:
            send("interrupted")
            receive()
    """
    caller = spawn(client.address, code)
    wait_for(client, waiting=1)
    os.kill(caller.pid, signal.SIGINT)
    assert caller.receive() == "interrupted"
    eventually(lambda: not (service(client) or {}).get("waiting"))


def test_closing_a_client_ends_its_calls_and_frees_its_stubs(serve, threads):
    server, client = serve()
    watcher, stub = bufsrv.connect(server.address), client.stub("f")
    calls = [threads.submit(stub, 1), threads.submit(asyncio.run, stub.acall(1))]
    wait_for(watcher, waiting=2)
    client.close()
    for call in *(each.result for each in calls), lambda: stub(1), lambda: client.stub("f"):
        with pytest.raises(bufsrv.InvalidArgument, match="client is closed"):
            call()
    with pytest.raises(bufsrv.InvalidArgument, match="client is closed"):
        client.serve("f", print)
    eventually(lambda: service(watcher) is None and watcher.stats().buffers == 0)


def test_a_timeout_says_that_nobody_serves_the_name(client):
    with pytest.raises(bufsrv.Timeout, match=r"'nobody': no reply within 50ms: no process serves"):
        client.stub("nobody")(1, 0.05)


def test_a_timeout_holds_while_the_daemon_is_busy_with_the_calls_buffer(serve, spawn):
    """Here it waits for a paused client to unmap. Starting a GPU may take as long."""
    server, client = serve(memory_limit="4MiB", pool_ttl="1h")
    mapper = spawn(server.address, "client.empty(4 << 20, 'uint8', 'cpu'); send(0); receive()")
    mapper.receive()
    stub, request = client.stub("f"), np.ones(MIB, np.uint8)
    with paused(mapper.pid):
        for call in stub, lambda *arguments: asyncio.run(stub.acall(*arguments)):
            start = time.monotonic()
            with pytest.raises(bufsrv.Timeout, match="the daemon has not answered"):
                call(request, 0.05)
            assert time.monotonic() - start < 0.7
    spawn(server.address, "client.serve('f', lambda x: x[:2], framework='numpy')")
    assert stub(request, 60).tolist() == [1, 1]


def test_a_killed_caller_costs_nothing_and_leaves_nothing(serve, spawn, replica, device):
    _, client = serve()
    gated = Gated()
    stub = replica(gated, client=client)
    code = f"""
        import asyncio
        stub, request = client.stub("f"), client.zeros(1 << 17, "uint8", {device!r})
        async def main():
            await asyncio.gather(*(stub.acall(request) for _ in range(20)))
        asyncio.run(main())
    """
    caller = spawn(client.address, code)
    wait_for(client, waiting=19)
    caller.kill()
    wait_for(client, waiting=0, stubs=0)
    with pytest.raises(bufsrv.Timeout):
        stub("It must not get the slot that the replica still has.", 0.1)
    gated.open()
    assert (stub("mine"), len(gated.seen)) == ("mine", 2)
    del stub
    eventually(lambda: (client.stats().buffers, client.stats().retired_bytes) == (0, 0))


@pytest.mark.parametrize("how", ["crash", "stop"])
def test_stubs_and_replicas_go_on_after_a_restart(serve, folder, threads, device, how):
    server, client = serve(folder)
    gated = Gated()
    replica, stub = Replica(folder, "f", gated, framework="numpy"), client.stub("f")
    request = copy.deepcopy(bufsrv.view(client.put(np.arange(9.0), device=device)))
    running = gated.occupy(threads, stub)
    waiting = [threads.submit(stub, request), threads.submit(asyncio.run, stub.acall(request))]
    wait_for(client, waiting=2)
    if how == "crash":
        os.kill(server.pid, signal.SIGKILL)
    else:
        server.close()
        time.sleep(0.3)
        serve(folder)
    gated.open()
    assert running.result(30) == -1
    assert [each.result(30).numpy().tolist() for each in waiting] == [list(range(9))] * 2
    replica.close()


@pytest.mark.gpu
@pytest.mark.whole_gpu
def test_a_faulted_context_counts_as_a_death(serve, spawn, threads):
    _, client = serve()
    code = """
        import torch
        table = torch.arange(4, device="cuda")
        try:
            client.serve("f", lambda x: table[x + {shift}], device="cuda", max_batch=4)
        except bufsrv.Unavailable as error:
            send(str(error))
            receive()
    """
    reply = threads.submit(client.stub("f"), np.array([1, 2]))
    assert "GPU work has failed" in spawn(client.address, code.format(shift=99)).receive()
    wait_for(client, replicas=0, waiting=1, failures=0)
    spawn(client.address, code.format(shift=1))
    assert reply.result(60).tolist() == [2, 3]


@pytest.mark.parametrize("seed", [1, 2])
def test_a_storm_of_kills(serve, device, seed):
    kills = int((150 if device == "cpu" else 25) * EFFORT)
    program = ROOT / "tests/python/support/call_storm.py"
    print(run_python(program, serve()[0].address, device, str(kills), str(seed)))
