"""What multiprocessing's pickler makes of each kind of tensor."""

import io
import multiprocessing
import pickle
import random
import time
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from helpers import EFFORT, MIB, assert_buffers_left, report, write_slowly
from random_objects import Comparison, Maker, Tagged
from torch.multiprocessing import reductions
from torch.nn import Parameter
from torch.nn.utils import rnn

import bufsrv

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(beta|prototype|experimental|deprecated|invariant)"
)


def sent(obj):
    return pickle.loads(ForkingPickler.dumps(obj))


SOURCES = {
    "share": lambda client, values: client.share(values),
    "unpack": lambda client, values: client.put(bufsrv.pack(values), device=values.device).unpack(),
    "torch": lambda client, values: client.put(values, device=values.device).torch(),
    "bundle": lambda client, values: client.put(
        {"a": [0], "b": values}, device=values.device
    ).torch()["b"],
    "part": lambda client, values: client.put(values.expand(2, -1, -1), device=values.device)[
        1
    ].torch(),
    "dlpack": lambda client, values: torch.from_dlpack(client.put(values, device=values.device)),
    "received": lambda client, values: sent(client.share(values)),
}


@pytest.mark.parametrize("source", SOURCES)
def test_both_sides_see_the_same_memory(serve, device, source):
    client = serve()[1]
    tensor = SOURCES[source](client, torch.zeros(5, 5, device=device))
    address = tensor.data_ptr()
    whole, row, column = sent(tensor), sent(tensor[2]), sent(tensor[:, 1])
    row += 1
    column += 2
    assert tensor.data_ptr() == whole.data_ptr() == address
    assert tensor[2].tolist() == [1, 3, 1, 1, 1]
    del tensor, whole, row
    assert_buffers_left(client, 1)
    assert column.tolist() == [2, 2, 3, 2, 2]
    del column
    assert_buffers_left(client, 0)


def test_random_views_keep_their_place(client, device):
    for seed in range(int(200 * EFFORT)):
        print("seed", seed)
        maker = Maker(random.Random(seed), device)
        tensors = client.share([maker.tensor() for _ in range(6)])
        maker.bases = list(tensors)
        maker.base = lambda maker=maker: maker.bases[0]  # so that all are views of the twins
        tensors += [maker.tensor() for _ in range(6)]
        received = sent(tensors)
        Comparison(received, tensors, device)
        storages = {}
        for ours, theirs in zip(received, tensors, strict=True):
            assert ours.data_ptr() == theirs.data_ptr()
            assert (ours.storage_offset(), ours.stride()) == (
                theirs.storage_offset(),
                theirs.stride(),
            )
            storage = ours.untyped_storage()
            assert storage.nbytes() == theirs.untyped_storage().nbytes()
            assert storages.setdefault(theirs.untyped_storage()._cdata, storage) is storage


def test_a_message_has_one_reference_for_each_buffer(serve, device):
    client = serve()[1]
    twins = [client.share([torch.ones(3, device=device) for _ in range(50)]) for _ in range(2)]
    message = ForkingPickler.dumps([twins, [each[1:] for each in twins[0]]])
    assert report(client, "top")["references"] == 2
    del twins
    assert pickle.loads(message)[1][49].tolist() == [1, 1]
    assert_buffers_left(client, 0)


def test_a_storage_and_its_tensors_stay_together(client, device):
    tensor = client.share(torch.rand(5, 5, device=device))
    storage, *views = sent([tensor.untyped_storage(), tensor, tensor.detach(), tensor[:, 1]])
    assert storage.data_ptr() == tensor.data_ptr()
    assert all(each.untyped_storage() is storage for each in views)


@pytest.mark.parametrize("kind", [torch.Tensor, Parameter])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_leaf_keeps_its_kind_but_not_its_gradient_or_hooks(client, device, kind, requires_grad):
    values = client.share(torch.ones(3, device=device))
    leaf = (
        Parameter(values, requires_grad)
        if kind is Parameter
        else values.requires_grad_(requires_grad)
    )
    leaf.grad = torch.ones_like(leaf)
    if requires_grad:
        leaf.register_hook(torch.utils.hooks.unserializable_hook(lambda _: None))
    received = sent(leaf)
    assert (type(received), received.requires_grad) == (kind, requires_grad)
    assert received.is_leaf
    assert received.grad is None
    assert not received._backward_hooks
    assert received.data_ptr() == leaf.data_ptr()


def test_an_integer_parameter(client, device):
    assert sent(client.share(Parameter(torch.tensor(3, device=device), False))).item() == 3


def test_a_tensor_with_a_history_is_refused_as_by_pytorch(client, device):
    leaf = client.share(torch.ones(3, device=device, requires_grad=True))
    with pytest.raises(RuntimeError, match="non-leaf tensor which requires_grad"):
        sent(leaf[1:])


def test_special_tensors_need_nothing_of_their_sender(client, spawn, device):
    """PyTorch's way would need the sender alive, for a descriptor or for its GPU memory."""
    code = f"""
        import torch
        from multiprocessing.reduction import ForkingPickler
        from torch.nn.utils import rnn
        matrix = torch.eye(3, device={device!r})
        special = [
            matrix.to_sparse(), matrix.to_sparse_csr(),
            torch.nested.nested_tensor([matrix, matrix[1:]]),
            rnn.pack_sequence([matrix, matrix[1:]]), matrix[:0], matrix.to(torch.float8_e4m3fn),
            torch.quantize_per_tensor(matrix.cpu(), 0.5, 1, torch.qint8),
        ]
        send(bytes(ForkingPickler.dumps(client.share(special))))
    """
    coo, csr, nested, packed, empty, fp8, quantized = pickle.loads(
        spawn(client.address, code).result()
    )
    eye = torch.eye(3).tolist()
    assert coo.to_dense().tolist() == csr.to_dense().tolist() == fp8.float().tolist() == eye
    assert [each.tolist() for each in nested.unbind()] == [eye, eye[1:]]
    assert rnn.unpack_sequence(packed)[1].tolist() == eye[1:]
    assert (empty.shape, str(empty.device)) == ((0, 3), device)
    assert quantized.dequantize().tolist() == eye


def test_a_subclass_and_a_sparse_tensor_share_their_memory_and_free_it(serve, device):
    client = serve()[1]
    matrix = torch.eye(3, device=device)
    tagged = matrix.as_subclass(Tagged)
    tagged.extra = 3
    twins = client.share([tagged, matrix.to_sparse(), Parameter(matrix.to_sparse())])
    tagged, sparse, parameter = sent(twins)
    assert (type(tagged), tagged.extra, type(parameter)) == (Tagged, 3, Parameter)
    assert tagged.data_ptr() == twins[0].data_ptr()
    assert sparse._values().data_ptr() == twins[1]._values().data_ptr()
    del twins, tagged, sparse, parameter
    assert_buffers_left(client, 0)


def test_other_tensors_travel_as_pytorch_sends_them(client):
    twin = client.share(torch.ones(3))
    table = ForkingPickler(io.BytesIO()).dispatch_table
    for other in twin + 1, Parameter(twin.clone()), torch.empty(0), torch.empty(2, device="meta"):
        assert table[type(other)](other)[0] is reductions.reduce_tensor(other)[0]
    assert sent(torch.eye(2).to_sparse()).to_dense().tolist() == [[1, 0], [0, 1]]
    own = torch.zeros(3)
    sent(own).add_(1)
    assert own.is_shared()
    assert own.sum() == 3


def test_a_frames_tensor_is_sent_as_a_copy_of_its_own_elements(serve, device):
    client = serve()[1]
    with client.writer("c", MIB, slots=1, device=device) as writer, client.reader("c") as reader:
        writer.send(np.ones((256, 1024), "f4"))
        tensor = reader.recv().torch()
        address, used = tensor.data_ptr(), client.stats().used_bytes
        row = sent(tensor[3])
        assert client.stats().used_bytes == used + 4096
        whole, tagged = sent([tensor, tensor.as_subclass(Tagged)])
        whole += 1
        assert (tensor.data_ptr(), tensor.max()) == (address, 1)
        del tensor
        writer.send(np.zeros((256, 1024), "f4"), timeout=20)  # into the same slot
        assert reader.recv().torch().max() == 0
    assert (row.min(), whole.min(), tagged.min()) == (1, 2, 1)


def test_a_frames_tensor_arrives_though_the_daemon_is_full(serve, device):
    client, queue = serve(memory_limit="4MiB")[1], multiprocessing.Queue()
    with (
        client.writer("c", 3 * MIB, slots=1, device=device) as writer,
        client.reader("c") as reader,
    ):
        for step in range(3):
            writer.send(np.full((3, MIB // 2), step, "u2"), timeout=20)
            with reader.recv() as frame:
                queue.put([frame.torch(), frame.torch().view(torch.int16).as_subclass(Tagged)])
            del frame
            for tensor in queue.get(timeout=20):
                assert (str(tensor.device), tensor.shape) == (device, (3, MIB // 2))
                assert (tensor.cpu().numpy() == step).all()


def test_a_loans_tensor_stays_in_its_slot(client):
    with client.writer("c", 64, device="cpu") as writer, writer.loan(3, "int64") as loan:
        tensor = loan.torch().fill_(1)
        earlier = sent(tensor)
        tensor += 1
        del tensor
    assert (earlier.tolist(), client.reader("c").recv().numpy().tolist()) == ([1] * 3, [2] * 3)


def test_a_followers_model_is_sent_as_the_version_that_it_has(client, device):
    def put(step):
        model = torch.nn.Linear(2, 2)
        for parameter in model.parameters():
            parameter.data.fill_(step)
        client.put(bufsrv.pack(model), "w", device=device, readonly=True)

    put(0)
    live = client.follow("w")
    model, queue, kept = live.unpack(), multiprocessing.Queue(), []
    address = model.weight.data_ptr()
    for step in range(1, 100):
        put(step)
        queue.put(model)  # Its thread races with the refresh.
        time.sleep(step % 3 * 0.0002)
        assert live.refresh()
        received = queue.get(timeout=20)
        assert received.weight[0, 0] == received.bias[0]
        assert received.bias[0] in (step - 1, step)
        kept = [*kept[-3:], (received, received.bias[0].item())]
        assert all(each.weight[1, 1] == then for each, then in kept)
    assert model.weight.data_ptr() == address
    live.sleep()
    with pytest.raises(bufsrv.InvalidArgument, match="sending a tensor: the follower is asleep"):
        sent(model).weight.sum()


@pytest.mark.gpu
def test_sending_waits_for_queued_writes(client, side):
    twin = client.share(torch.zeros(1024, dtype=torch.int32, device="cuda"))
    write_slowly(twin, side)
    ForkingPickler.dumps(twin)
    assert side.query()


def test_a_tensor_that_did_not_arrive_raises_at_each_use(serve):
    server, client = serve()
    twin = client.share(torch.ones(3))
    message = ForkingPickler.dumps([twin, twin[1:], Parameter(twin), "rest"])
    server.close()
    *tensors, rest = pickle.loads(message)
    assert rest == "rest"
    uses = [
        lambda t: t + 1,
        lambda t: t.shape,
        lambda t: torch.cat(tensors=[twin, t]),
        len,
        np.asarray,
    ]
    for tensor in [*tensors, *sent(tensors)]:
        assert "did not arrive" in repr(tensor)
        for use in [*uses, pickle.dumps, lambda t: twin.copy_(t), lambda t: 1 + t]:
            with pytest.raises(bufsrv.Unavailable, match="did not arrive"):
                use(tensor)
    queue = multiprocessing.Queue()
    queue.put(twin)  # A failure in the queue's thread would lose the message.
    for tensor in (late := queue.get(timeout=20)), sent(late):
        with pytest.raises(bufsrv.Unavailable, match="did not arrive"):
            tensor.sum()
    assert twin.tolist() == [1, 1, 1]
