"""@ray.method(tensor_transport="bufsrv")."""

import pytest
import ray
import torch
from helpers import MIB, eventually
from probes import count_transfers, stalled

import bufsrv.ray


def make_state(device):
    weight = torch.arange(6 * MIB, dtype=torch.float32, device=device).reshape(-1, 1024)
    return {
        "weight": weight,
        "tied": weight,
        "nested": [torch.nn.Parameter(weight[:3, ::2].bfloat16().T), "text", torch.tensor(True)],
        "empty": torch.zeros(0, 3, dtype=torch.int8, device=device),
    }


@ray.remote(num_cpus=0)
class Actor:
    @ray.method(tensor_transport="bufsrv")
    def give(self, function, *arguments):
        return function(*arguments)

    def put_for(self, other):
        ref = ray.put(make_state("cpu"), _tensor_transport="bufsrv")
        return ray.get(other.check.remote(ref, "cpu"))

    def halve(self, tensor, clone):
        return (tensor.clone() if clone else tensor).div_(2).tolist()

    def check(self, state, device):
        expected = make_state(device)
        assert state["nested"].pop(1) == expected["nested"].pop(1)
        torch.testing.assert_close(state, expected, rtol=0, atol=0)
        return state["weight"].data_ptr() == state["tied"].data_ptr()


@pytest.fixture(scope="module")
def actors(running_nodes):
    return [Actor.options(**node.placed).remote() for node in running_nodes.all[:2]]


def test_tensors_reach_both_nodes_and_are_freed_with_their_ref(nodes, actors, device):
    sent = count_transfers(nodes.there)
    ref = actors[1].give.remote(make_state, device)
    assert ray.get([actors[0].check.remote(ref, device) for _ in range(2)]) == [True] * 2
    assert ray.get(ref)["weight"][1, 2] == 1026
    assert sent() == len({device, "cpu"})
    assert 24 * MIB < nodes.here.used_bytes() == nodes.there.used_bytes() < 25 * MIB
    assert ray.get(actors[0].check.remote(actors[1].give.remote(make_state, device), device))


@pytest.mark.parametrize("sender", [0, 1])
def test_a_receivers_write_ends_that_receiver_and_changes_nothing(nodes, actors, sender):
    ref = actors[sender].give.remote(torch.ones, 2)
    mine, careless = ray.get(ref), Actor.options(**nodes.here.placed).remote()
    assert ray.get(careless.halve.remote(ref, clone=True)) == [0.5, 0.5]
    with pytest.raises(ray.exceptions.RayActorError):
        ray.get(careless.halve.remote(ref, clone=False), timeout=60)
    assert mine.tolist() == [1, 1]
    assert ray.get(actors[1 - sender].halve.remote(ref, clone=True)) == [0.5, 0.5]


def test_a_result_with_no_tensor_and_one_that_cannot_be_copied(nodes, actors):
    assert ray.get(actors[1].give.remote(lambda: "text")) == "text"
    with pytest.raises(bufsrv.InvalidArgument, match="not a plain strided array"):
        ray.get(actors[1].give.remote(lambda: torch.eye(2).to_sparse()), timeout=60)


def test_put_and_a_target_and_a_timeout(nodes, actors):
    assert ray.get(actors[0].put_for.remote(actors[1]))
    ref, target = actors[1].give.remote(torch.ones, 8 * MIB), torch.zeros(8 * MIB)
    ray.wait([ref])
    ray.experimental.set_target_for_ref(ref, [target])
    with stalled(nodes.here) as waiting:
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.2)
        eventually(waiting)
    assert not target.any()
    assert ray.get(ref) is target
    assert target.all()
