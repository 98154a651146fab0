"""A real GPU, with the calls that driver 525 lacks hidden by tests/cpp/driver_525.cc."""

import pytest
from helpers import SLOW, built, report

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def old_driver(monkeypatch):
    monkeypatch.setenv("LD_AUDIT", built("driver_525"))


def test_the_calls_are_hidden_and_everything_passes(client):
    findings = {each["check"]: each for each in report(client, "doctor")}
    assert "driver 555" in findings["driver"]["remedy"]
    assert findings["round trip on cuda:0"]["result"] == "ok"


def test_a_drop_does_not_wait_and_a_publish_does(client, spawn):
    code = f"""
        import torch
        side = torch.cuda.Stream()
        kept, dropped = (client.zeros(1024, "int32", "cuda:0") for _ in range(2))
        with torch.cuda.stream(side):
            for cycles, value in ((1, 1), ({5 * SLOW}, 7)):  # A kernel's first launch waits.
                torch.cuda._sleep(cycles)
                kept.torch().fill_(value), dropped.torch().fill_(value)
        del dropped
        states = [client.stats().buffers, side.query()]
        kept.publish("x")
        send([*states, side.query()])
    """
    before = client.stats().buffers
    assert spawn(client.address, code).result() == [before + 2, False, True]
    assert set(client.get("x").numpy().tolist()) == {7}


def test_a_capture_that_starts_after_drops_is_not_broken(client, spawn):
    client.put([1], "x", device="cuda:0")
    code = """
        import torch
        total = torch.zeros(1, device="cuda").add_(0)
        for round in range(60):
            torch.cuda._sleep(round % 3 * 2_000_000)
            client.get("x").torch(), client.get("x").torch()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                total.add_(1)
                time.sleep(0.002)
            graph.replay()
        send(total.item())
    """
    assert spawn(client.address, code).result() == 60
