"""bufsrv holds up no launch of a program that keeps a kernel running, as one with NCCL does.

The kernel here runs until the test lets it go, so a stall is a deadlock, and needs no clock.
"""

import pytest
from helpers import MIB, eventually, need

import bufsrv

pytestmark = pytest.mark.gpu

PROGRAM = """
    import contextlib, cupy, faulthandler, numpy
    faulthandler.dump_traceback_later(60, exit=True)
    spin = cupy.RawKernel(
        'extern "C" __global__ void spin(volatile int* go) { while (*go == 0) {} }', "spin"
    )
    pinned = cupy.cuda.alloc_pinned_memory(8)
    flags = numpy.frombuffer(pinned, "int32", 2)
    flags[:] = 0, 1
    long, side = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
    source = numpy.ones(100 << 20, "uint8")

    def launch():
        spin((1,), (1,), (numpy.uint64(pinned.ptr + 4),), stream=side)
        side.synchronize()

    def keep_launching(seconds):
        for _ in range(int(seconds * 100)):
            launch()
            time.sleep(0.01)

    @contextlib.contextmanager
    def kernel():
        launch()
        spin((1,), (1,), (numpy.uint64(pinned.ptr),), stream=long)
        yield
        launch()
        assert not long.done
        flags[0] = 1
        long.synchronize()
"""


@pytest.fixture
def program(spawn):
    need("cupy")
    return lambda server, code: spawn(server.address, PROGRAM + code)


@pytest.mark.parametrize("memory", ["ipc", "vmm"])
def test_expiry_from_the_pool_stalls_nothing(serve, program, memory):
    server, _ = serve(gpu_memory=memory, pool_ttl="200ms")
    code = """
    with kernel():
        for _ in range(3):
            client.put(source, device="cuda", stream=side).close(side)
            keep_launching(0.5)
        send(client.stats().reserved_bytes)
    """
    # IPC memory stays in the pool, and is used again.
    assert program(server, code).result() == (100 * MIB if memory == "ipc" else 0)


def test_ipc_memory_that_was_kept_comes_back_under_pressure_and_after_a_close(serve, program):
    server, client = serve(memory_limit="256MiB", pool_ttl="10ms")
    code = """
    for _ in range(2):
        client.put(source, device="cuda", stream=side).close(side)
        time.sleep(0.2)
        send(0), receive()
    client.close()
    receive()
    """
    child = program(server, code)
    child.receive()
    client.empty(200 * MIB, "uint8", "cuda", timeout=20).close()
    child.send(), child.receive(), child.send()
    eventually(lambda: client.stats().reserved_bytes == 0)


def test_vmm_memory_stalls_nothing_at_all(serve, program):
    server, client = serve(gpu_memory="vmm", memory_limit="256MiB", pool_ttl="1h")
    code = """
    with kernel():
        for round in range(30):
            client.put(source[: 3 + round * 7 % 90 << 20], device="cuda", stream=side).close(side)
            launch()
        for device in ("cpu", "cuda"):
            with client.writer(device, 8, device=device) as writer, client.reader(device) as reader:
                with writer.loan((), "int64", stream=side) as loan:
                    loan.ptr
                reader.recv(stream=side).ptr
        send(0), receive()
        launch()
        client.close()
        keep_launching(0.3)
    """
    child = program(server, code)
    child.receive()
    client.empty(250 * MIB, "uint8", "cuda", timeout=20).close()
    child.send()
    child.finish()


def test_host_frames_that_would_be_pinned_stall_nothing(serve, program):
    code = """
    with kernel():
        with client.writer("c", 4 << 20, slots=2, device="cpu") as writer:
            with client.reader("c") as reader:
                for _ in range(8):
                    writer.send(source[: 4 << 20], stream=side)
                    reader.recv(stream=side).ptr
                    keep_launching(0.03)
        keep_launching(0.3)
        client.close()
        keep_launching(0.3)
    """
    program(serve(gpu_memory="vmm", pool_ttl="10ms")[0], code).finish()


def test_dropping_a_private_copy_stalls_nothing(serve, program):
    code = """
    copied = client.put([1], device="cuda").__dlpack__(copy=True)
    with kernel():
        del copied
        keep_launching(0.3)
    """
    program(serve(gpu_memory="vmm")[0], code).finish()


def test_a_writer_that_fails_beside_an_endless_kernel_is_lost_without_it(serve, program):
    server, client = serve()
    code = """
    with kernel():
        with contextlib.suppress(SystemExit), client.writer("c", 8, device="cuda") as writer:
            with writer.loan((), "int64") as loan:
                loan.ptr
            sys.exit(7)
        send(0), receive()
    """
    child = program(server, code)
    child.receive()
    with pytest.raises(bufsrv.WriterLost):
        client.reader("c", timeout=0).recv(timeout=20)
    child.send()
    child.finish()
