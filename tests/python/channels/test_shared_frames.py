"""A frame that another reader may get is read-only."""

import signal
import subprocess
import sys

import pytest
import torch

import bufsrv


@pytest.mark.parametrize(
    ("mode", "readers", "readonly"),
    [("broadcast", 1, False), ("broadcast", 2, True), ("latest", 1, True), ("queue", 2, False)],
)
def test_a_frame_is_read_only_if_another_may_get_it(client, device, mode, readers, readonly):
    with client.writer("c", 8, mode=mode, device=device) as writer:
        attached = [client.reader("c") for _ in range(readers)]
        writer.send({"x": 7})
        for reader in attached[: 1 if mode == "queue" else None]:
            with reader.recv() as frame:
                assert frame.readonly == frame["x"].readonly == readonly
                assert frame.torch()["x"].item() == 7
                for copy in (bufsrv.copy, client.copy) if readonly else ():
                    with pytest.raises(bufsrv.InvalidArgument, match="read-only"):
                        copy(client.put(8, device=device), frame["x"])
            reader.close()


def test_a_frame_that_was_sent_to_one_stays_writable(client, device):
    with client.writer("c", 8, slots=1, device=device) as writer:
        writer.send(1)
        reader, late = client.reader("c"), client.reader("c")
        assert reader.recv().torch().add_(1).item() == 2
        writer.send(2)
        assert reader.recv().readonly
        late.close()
        writer.send(3)
        assert reader.recv().torch().add_(1).item() == 4


@pytest.mark.whole_gpu
@pytest.mark.parametrize("mode", ["broadcast", "latest"])
def test_one_readers_write_does_not_reach_another(client, device, mode):
    code = f"import bufsrv; reader = bufsrv.connect({client.address!r}).reader('c')\n"
    code += "reader.recv().torch().div_(255).item()"
    with client.writer("c", 8, mode=mode, device=device) as writer, client.reader("c") as reader:
        with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as other:
            writer.wait_readers(2, timeout=60)
            writer.send(torch.tensor(255.0))
            errors = other.communicate(timeout=60)[1].decode()
        assert reader.recv().torch().item() == 255
    if device == "cpu":
        assert (other.returncode, errors.count("wrote to read-only memory")) == (-signal.SIGSEGV, 1)
    else:
        assert "illegal memory access" in errors
