"""Twins through everything that multiprocessing has, between real processes."""

import multiprocessing
import pickle
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
import torch
from helpers import eventually, run_python
from mounts import with_mounts

import bufsrv

PROGRAM = Path(__file__).parents[1] / "support/tensor_program.py"


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_queues_pipes_pools_and_arguments(serve, device, method):
    server, client = serve()
    assert run_python(PROGRAM, server.address, device, method) == "done\n"
    eventually(lambda: client.stats().buffers == 0)


@pytest.mark.gpu
@pytest.mark.parametrize("allocator", ["expandable_segments:True", "backend:cudaMallocAsync"])
def test_sources_that_pytorch_cannot_always_share(client, spawn, allocator):
    code = """
        import torch
        from multiprocessing.reduction import ForkingPickler
        batch = [torch.full((size,), 3.0, device="cuda") for size in (5, 30 << 20)]
        back = pickle.loads(receive())
        back += 1
        send(bytes(ForkingPickler.dumps(client.share([*batch, back]))))
    """
    ours = client.share(torch.full((4,), 2.0, device="cuda"))
    child = spawn(client.address, code, env={"PYTORCH_CUDA_ALLOC_CONF": allocator})
    child.send(bytes(ForkingPickler.dumps(ours)))
    assert all((each == 3).all() for each in [*pickle.loads(child.result()), ours])


@pytest.mark.gpu
def test_a_process_that_does_not_see_the_gpu_passes_a_tensor_on(client, spawn):
    code = """
        import torch
        from multiprocessing.reduction import ForkingPickler
        batch = pickle.loads(receive())
        try:
            send(batch["gpu"].device.index)
        except bufsrv.Unavailable as error:
            send(str(error))
        batch["host"] += 1
        send(bytes(ForkingPickler.dumps(batch)))
    """
    batch = {"gpu": torch.ones(3, device="cuda"), "host": torch.ones(3)}
    message = bytes(ForkingPickler.dumps(client.share(batch)))
    uuid = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    for visible in "", uuid:
        child = spawn("", code, env={"CUDA_VISIBLE_DEVICES": visible})
        child.send(message)
        seen = child.receive()
        assert seen == 0 if visible else "CUDA_VISIBLE_DEVICES" in seen
        message = child.result()
    assert [each.tolist() for each in pickle.loads(message).values()] == [[1] * 3, [3] * 3]


def test_with_no_shared_dev_shm_and_no_ptrace(client, device):
    """A process in a user namespace of its own may not trace one outside."""
    apart = with_mounts("mount -t tmpfs none /dev/shm && ! readlink /proc/$PPID/fd/0")
    code = """if True:
        import pickle, sys
        from multiprocessing.reduction import ForkingPickler
        tensor = pickle.loads(sys.stdin.buffer.read())
        sys.stdout.buffer.write(ForkingPickler.dumps(tensor.add_(1)[1:]))
    """
    twin = client.share(torch.arange(3, device=device))
    result = subprocess.run(
        [*apart, sys.executable, "-c", code],
        input=ForkingPickler.dumps(twin),
        stdout=subprocess.PIPE,
        timeout=120,
        check=True,
    )
    assert (pickle.loads(result.stdout).tolist(), twin.tolist()) == ([2, 3], [1, 2, 3])


def test_a_pool_reports_a_tensor_that_did_not_arrive(serve):
    server, client = serve()
    message = bytes(ForkingPickler.dumps(client.share(torch.ones(3))))
    server.close()
    context = multiprocessing.get_context("spawn")
    with context.Pool(1) as pool, pytest.raises(bufsrv.Unavailable, match="did not arrive"):
        pool.apply_async(torch.sum, [pickle.loads(message)]).get(120)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("loader", [torch.utils.data.DataLoader, bufsrv.torch.DataLoader])
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_loaders_dataset(client, monkeypatch, device, loader, method):
    if device != "cpu" and method == "fork":
        pytest.skip("CUDA does not survive a fork")
    monkeypatch.setenv("BUFSRV_ADDRESS", client.address)
    rows = torch.arange(8.0, device=device)[:, None].expand(8, 10_000).clone()
    dataset = client.share(torch.utils.data.TensorDataset(rows))
    how = {"num_workers": 1, "multiprocessing_context": method, "persistent_workers": True}
    rows_of = loader(dataset, None, **how)
    for epoch in range(2):
        for index, (row,) in enumerate(rows_of):
            assert (row == index + epoch).all()
            assert row.data_ptr() == dataset[index][0].data_ptr()
        dataset.tensors[0].add_(1)
        bufsrv.view(dataset.tensors[0])  # waits for that
    if device == "cpu":
        (batch,) = next(iter(loader(dataset, 4, **how)))
        assert batch[:, 0].tolist() == [2, 3, 4, 5]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_batch_is_sent_as_pytorch_sends_it(client, monkeypatch):
    monkeypatch.setenv("BUFSRV_ADDRESS", client.address)
    batches = iter(
        bufsrv.torch.DataLoader(torch.arange(40.0)[:, None].expand(40, 20_000), num_workers=1)
    )
    first = next(batches)
    received = pickle.loads(ForkingPickler.dumps(first))
    first += 0.5
    del first
    assert len([None for _ in batches]) == 39
    assert (received == 0.5).all()
