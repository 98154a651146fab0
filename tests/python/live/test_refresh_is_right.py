"""When refresh() returns True, all that unpack() gave has the new values. Otherwise it raises."""

import collections
import copy
import enum
import gc
import multiprocessing
import pickle
import random
import tempfile
import threading
import warnings

import numpy as np
import pytest
import torch
from helpers import EFFORT, eventually, need
from random_objects import Comparison, Maker, Pair, Sample, Stateful, Touches, Wrapper
from torch.nn.utils import parametrizations

import bufsrv
from bufsrv import _core

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|beta|prototype|experimental|deprecated)")


@pytest.fixture
def put(client, device):
    return lambda obj: client.put(bufsrv.pack(obj), "x", device=device, readonly=True).version


@pytest.fixture
def follow(client, put):
    def start(obj):
        put(obj)
        live = client.follow("x")
        return live, live.unpack()

    return start


def assert_refused(live, cause):
    version = live.version
    with pytest.raises(bufsrv.InvalidArgument, match=f"refresh: version .*{cause}"):
        live.refresh()
    assert live.version == version


def test_random_objects_take_new_values_or_keep_the_old(client, follow, put, device):
    def make(seed, values):
        maker = Maker(random.Random(seed))
        maker.values = np.random.default_rng(values)
        return maker.object()

    moves = 0
    for seed in range(int(200 * EFFORT)):
        print("seed", seed)
        live, ours = follow(make(seed, 1))
        put(make(seed, 2))
        try:
            assert live.refresh()
            values = 2
        except bufsrv.InvalidArgument:
            values = 1
        moves += values == 2
        put(make(seed, values))
        Comparison(ours, client.get("x").unpack(), device)
    assert moves > 100 * EFFORT


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


KEYS = [
    *(("user", "buys"), ("user", "views"), Side.LEFT, Side.RIGHT, np.int64(7), np.int64(8)),
    *(
        np.str_("a"),
        np.str_("b"),
        0.1,
        0.2,
        b"a",
        b"b",
        True,
        None,
        2,
        "2",
        -2,
        1 << 70,
        -(1 << 70),
    ),
    *("c.d", "c", frozenset("xy"), frozenset("xz"), int, float, Pair(1, 2), "_buffers", "\ud800"),
    *("k" * 2000 + "a", "a" + "k" * 2000, "b" + "k" * 2000, torch.float16, torch.float32),
]


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_each_key_keeps_its_own_array(follow, put, seed, kind):
    rng = random.Random(seed)

    def version(base):
        items = [(key, {"d": np.array([base + at])}) for at, key in enumerate(KEYS)]
        return kind(rng.sample(items, len(items)))

    live, ours = follow(version(0))
    put(version(100))
    assert live.refresh()
    assert [ours[key]["d"][0] for key in KEYS] == list(range(100, 100 + len(KEYS)))


def test_an_optimizers_state_follows_its_parameters(follow, put):
    def version(base, order):
        weights = [torch.nn.Parameter(torch.full([2], base + at)) for at in (0.0, 1.0, 2.0)]
        state = {weights[at]: {"moment": weights[at].detach() * 2} for at in order}
        return {"a_state": state, "weights": weights, "frozen": {weights[0], weights[2]}}

    live, ours = follow(version(0, [0, 1, 2]))
    put(version(10, [2, 0, 1]))
    assert live.refresh()
    assert [ours["a_state"][each]["moment"].tolist()[0] for each in ours["weights"]] == [20, 22, 24]


class Token:
    pass


@pytest.mark.parametrize(
    "obj", [{Token(): np.ones(1), Token(): np.ones(1)}, {torch.ones(1), torch.ones(1)}]
)
def test_arrays_that_cannot_be_told_apart_are_not_followed(client, put, obj):
    put({"odd": obj})
    assert len(client.get("x").unpack()["odd"]) == 2
    with pytest.raises(bufsrv.InvalidArgument, match=r"in 'odd.* cannot be told apart"):
        client.follow("x").unpack()


X, Y, FLAT = torch.ones(2), torch.zeros(2), torch.arange(6.0)
A, B = Sample(X), Sample(Y)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ([X, Y, X], [X, Y, Y], "'2' .* tied to other arrays"),
        ([A, B, A], [A, B, B], "'2' .* tied to other arrays"),
        ([FLAT, FLAT[:2]], [FLAT, FLAT[2:4]], "'1' has other strides"),
        ([FLAT[::2]], [FLAT[:5]], "'0' has other strides"),
        ([X.cfloat()], [X.cfloat().conj()], "'0' has other strides"),
        (Pair(X, None), Pair(None, X), "tied to other arrays"),
        ({1: X}, {"1": X}, "another key or field"),
        ([np.zeros(1, "M8[s]")], [np.zeros(1, "M8[ms]")], "another type"),
        ([np.ma.array([1])], [np.ma.array([2])], "'0' has changed"),
        ([np.array([1], object)], [np.array([2], object)], "'0' has changed"),
        ([np.zeros(1).view(Stateful)], [np.ones(1).view(Stateful)], "'0' has changed"),
    ],
)
def test_what_only_the_pickle_shows_is_compared_too(follow, put, old, new, cause):
    live, _ = follow(old)
    put(new)
    assert_refused(live, cause)
    live.sleep()
    with pytest.raises(bufsrv.InvalidArgument, match=cause):
        live.wake()
    put(copy.deepcopy(old))
    live.wake()


def test_a_quantized_model_is_refused_only_when_it_has_changed(follow, put):
    frozen = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    live, ours = follow({"frozen": frozen, "head": X})
    put({"frozen": copy.deepcopy(frozen), "head": Y})
    assert (live.refresh(), ours["head"].tolist()) == (True, [0, 0])
    other = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    put({"frozen": other, "head": X})
    assert_refused(live, "frozen.* has changed")


class Copies:
    def __init__(self, array):
        self.array = array

    def __setstate__(self, state):
        self.array = state["array"] + 0


@pytest.mark.parametrize("ones", [np.ones, torch.ones])
def test_an_array_that_its_owner_copies_must_not_change(follow, put, ones):
    live, ours = follow([Copies(ones(2)), ones(2)])
    put([Copies(ones(2)), ones(2) * 5])
    assert (live.refresh(), ours[1][0]) == (True, 5)
    put([Copies(ones(2) * 2), ones(2)])
    assert_refused(live, "'0.array' has changed, and its owner made a copy")


def test_random_generators_are_no_arrays(follow, put):
    def version(seed):
        return [torch.Generator().manual_seed(seed), np.random.RandomState(seed), X * seed]

    live, ours = follow(version(1))
    put(version(2))
    assert (live.refresh(), ours[0].initial_seed(), ours[2][0]) == (True, 1, 2)


def build(seed):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 2), torch.nn.BatchNorm2d(2))
    model(torch.rand(3, 2, 4, 4))
    model.register_buffer("repeated", torch.rand(1, 2).expand(3, 2))
    return model.eval()


def assert_same_state(ours, theirs):
    for pair in zip(ours.state_dict().values(), theirs.state_dict().values(), strict=True):
        assert torch.equal(pair[0].cpu(), pair[1].cpu().to(pair[0].dtype))


def in_inference_mode(model):
    with torch.inference_mode():
        model.double()


def by_swapping(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        model.half()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


CHANGES = {
    "dtype": lambda model: model.to(torch.bfloat16),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "cpu": lambda model: model.cpu(),
    "cuda": pytest.param(lambda model: model.cuda(), marks=pytest.mark.gpu),
    "share_memory": lambda model: model.share_memory(),
    "inference_mode": in_inference_mode,
    "swap": by_swapping,
    "two_casts": lambda model: model.half()[1].float(),
    "numpy": lambda model: model.to("cpu", torch.float64)[0].bias.detach().numpy(),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_model_that_has_left_the_shared_memory_is_updated_by_a_copy(follow, put, change):
    live, model = follow(build(0))
    change(model)
    put(build(1))
    assert live.refresh()
    assert_same_state(model, build(1))
    live.sleep()
    put(build(2))
    live.wake()
    assert_same_state(model, build(2))
    put(build(3))
    assert live["0.bias"].refresh()
    assert_same_state(model, build(3))


def read_only(tensor):
    with tempfile.TemporaryFile() as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensor.cpu().numpy().tofile(file)
        return torch.from_numpy(np.memmap(file, "float32", "r"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: setattr(m[0].bias, "data", m[0].bias.new_ones(3)), r"bias .* shape is now \(3"),
        (lambda m: setattr(m[1], "running_var", m[1].running_var.char()), "dtype is now"),
        (lambda m: m.to("meta"), "not a dense tensor with memory"),
        (lambda m: setattr(m[1], "running_var", read_only(m[1].running_var)), "may be read-only"),
        (lambda m: m.half()[0].weight.data.mul_(2), "Conv2d.weight has been given other values"),
        (lambda m: setattr(m[1], "running_var", m[1].running_var.flip(0)), "other values"),
        (lambda m: m.load_state_dict(build(5).state_dict(), assign=True), "other values"),
        (lambda m: parametrizations.weight_norm(m[0]), "Conv2d.weight has been removed"),
        (lambda m: m.add_module("0", copy.deepcopy(m[0])), "Sequential.0 has been replaced"),
    ],
)
def test_a_model_that_cannot_take_a_copy_is_refused_unchanged(follow, put, change, cause):
    live, (model, other) = follow((build(0), build(0).double()))
    other.float()
    change(model)
    put((build(1), build(1).double()))
    assert_refused(live, cause)
    assert_same_state(other, build(0))
    model.cycle = [model]
    del model
    assert live.refresh()
    assert_same_state(other, build(1))


@pytest.mark.parametrize("sleeps", [False, True])
def test_a_merged_adapter_is_not_overwritten(follow, put, device, sleeps):
    peft = need("peft")
    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False)
    trained = peft.get_peft_model(torch.nn.Sequential(torch.nn.Linear(4, 4)), config)
    live, model = follow(trained)
    merged = model.double().merge_and_unload()
    put(trained)
    if sleeps:
        live.sleep()
    with pytest.raises(bufsrv.InvalidArgument, match="weight has been given other values"):
        live.wake()
    ones = torch.ones(4, device=device)
    torch.testing.assert_close(merged(ones.double()).float(), trained.to(device)(ones))


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_value_is_taken_for_an_edit(follow, put, dtype, place):
    def version(seed):
        module, generator = torch.nn.Module(), torch.Generator().manual_seed(seed)
        bits = torch.randint(-(2**31), 2**31, [100_001], dtype=torch.int32, generator=generator)
        module.register_buffer("any", bits.view(torch.float32))
        module.register_buffer("flags", bits > 0)
        return module

    live, module = follow(version(0))
    module.to(place, getattr(torch, dtype))
    for seed in 1, 2:
        put(version(seed))
        assert live.refresh()
    ours, theirs = module.any.cpu().double(), version(2).any.to(module.any.dtype).double()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_module_follows_the_last_follower_that_it_was_assigned(client, device, dtype):
    def put(name, seed):
        client.put(build(seed).state_dict(), name, device=device, readonly=True)

    put("a", 0), put("b", 1)
    first, second, model = client.follow("a"), client.follow("b"), build(9)
    for live in first, second:
        model.load_state_dict(live.torch(), assign=True)
        model.to(dtype)
    put("a", 2), put("b", 3)
    assert first.refresh()
    assert_same_state(model, build(1))
    assert second.refresh()
    assert_same_state(model, build(3))


class Centers(torch.nn.Module):
    def __init__(self, mean):
        super().__init__()
        self.mean = X * mean

    def forward(self, batch):
        return batch - self.mean


def test_an_exported_module_follows(follow, put, device):
    live, model = follow(Centers(1))
    exported = torch.export.export(model, (X.to(device),)).module()
    put(Centers(3))
    assert (live.refresh(), exported(X.to(device)).tolist()) == (True, [-2, -2])


def test_a_model_that_is_quantized_in_place_is_refused(follow, put):
    live, model = follow(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    torch.ao.quantization.quantize_dynamic(model, inplace=True)
    put(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    assert_refused(live, "Sequential.0 has been replaced")


def test_modules_may_be_wrapped_converted_or_cut_off(follow, put):
    live, (model, cut) = follow((build(0), build(0)))
    model[0], cut[1] = torch.nn.Sequential(model[0], torch.nn.Linear(1, 1)), torch.nn.Identity()
    torch.nn.SyncBatchNorm.convert_sync_batchnorm(model).half()
    put((trained := build(1), build(1)))
    assert live.refresh()
    assert_same_state(model[0][0], trained[0])
    assert_same_state(model[1], trained[1])
    assert_same_state(cut[0], trained[0])


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_module_that_was_assigned_the_tensors_follows(client, device, is_packed):
    def put(lstm):
        state = bufsrv.pack(lstm.state_dict()) if is_packed else lstm.state_dict()
        client.put(state, "x", device=device, readonly=True)

    put(torch.nn.LSTM(3, 4))
    live, model = client.follow("x"), torch.nn.LSTM(3, 4, device="meta")
    model.load_state_dict(live.unpack() if is_packed else live.torch(), assign=True)
    steps = torch.rand(5, 1, 3, device=device)
    for dtype in torch.float32, torch.float64:
        if dtype is torch.float64:
            model.double()
        model(steps.to(dtype))
        put(trained := torch.nn.LSTM(3, 4))
        assert live.refresh()
        expected = trained.to(device, dtype)(steps.to(dtype))[0]
        torch.testing.assert_close(model(steps.to(dtype))[0], expected)


def test_other_modules_are_left_alone(follow):
    class Counts(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("count", torch.zeros(1))

        def forward(self, step):
            self.count = self.count + step
            return self.count

    live, _ = follow(build(0))
    lazy, meta = torch.nn.LazyLinear(2), torch.nn.Linear(2, 2, bias=False, device="meta")
    assert (lazy(torch.ones(3)).shape, meta.weight.is_meta) == ((2,), True)
    assert torch.compile(Counts(), backend="eager", fullgraph=True)(torch.ones(1)) == 1
    assert not live.refresh()


def test_a_wrapper_follows_until_it_is_replaced(follow, put):
    def version(value):
        module = torch.nn.Module()
        module.register_buffer("packed", Wrapper(X * value))
        return module

    live, module = follow(version(1))
    put(version(2))
    assert (live.refresh(), module.packed.inner[0]) == (True, 2)
    module.packed = Wrapper(module.packed.inner.half())
    put(version(3))
    assert_refused(live, "Module.packed has left")


def test_loose_tensors_and_numpy_arrays_follow(follow, put):
    def version(value):
        return torch.nn.Parameter(X * value), np.full((2, 3), value).T, np.array([str(value)])

    live, (parameter, array, text) = follow(version(1))
    parameter.data, row = parameter.data.half(), array[1]
    del array
    put(version(2))
    assert live.refresh()
    assert (parameter.tolist(), row.tolist(), text.tolist()) == ([2, 2], [2, 2], ["2"])


def test_tensors_that_multiprocessing_has_moved_follow(client):
    client.put({"a": X}, "x", device="cpu", readonly=True)
    live = client.follow("x")
    tensors = live.torch()["a"].share_memory_(), live["a"][1:].torch().share_memory_()
    client.put({"a": X * 2}, "x", device="cpu", readonly=True)
    assert (live.refresh(), [each.tolist() for each in tensors]) == (True, [[2, 2], [2]])


def test_an_interrupted_refresh_is_finished_by_the_next(follow, put, monkeypatch):
    live, model = follow(build(0))
    model.half()
    put(build(1))
    with monkeypatch.context() as patch:
        patch.setattr("bufsrv._strays.Strays.update", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            live.refresh()
    assert (live.refresh(), live.refresh()) == (True, False)
    assert_same_state(model, build(1))


def test_within_one_autocast_block(follow, put, device):
    live, model = follow(build(0))
    image = torch.rand(1, 2, 4, 4, device=device)
    with torch.autocast(device.partition(":")[0], torch.bfloat16):
        model(image)
        put(build(1))
        assert live.refresh()
        assert torch.equal(model(image), build(1).to(device)(image))


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_an_rnn_whose_weights_cudnn_has_moved(follow, put, device, kind):
    """On a GPU the trainer's weights lie in one storage, and the first version's do not."""
    live, model = follow(kind(3, 4, 2))
    model.to(device)
    put(trained := kind(3, 4, 2).to(device))
    assert live.refresh()
    steps = torch.rand(5, 1, 3, device=device)
    torch.testing.assert_close(model(steps)[0], trained(steps)[0])


def test_weights_that_were_made_flat_still_fit(follow, put):
    live, model = follow(build(0))
    trained = build(1)
    vector = torch.nn.utils.parameters_to_vector(trained.parameters())
    torch.nn.utils.vector_to_parameters(vector, trained.parameters())
    put(trained)
    assert live.refresh()
    assert_same_state(model, trained)


def test_the_record_keeps_no_memory(serve, device):
    _, client = serve()
    client.put(bufsrv.pack([build(0), np.ones(2)]), "x", device=device, readonly=True)
    live = client.follow("x")
    unpacked = live.unpack()
    client.delete("x")
    gc.disable()
    try:
        del live, unpacked
        eventually(lambda: client.stats().buffers == 0)
    finally:
        gc.enable()


def test_a_follower_refuses_jax(client, put):
    jax = need("jax")
    put([jax.numpy.ones(4)])
    live = client.follow("x")
    for use in live.unpack, live.jax, live["0"].jax, bufsrv.view(live["0"]).jax:
        with pytest.raises(bufsrv.InvalidArgument, match="JAX assumes"):
            use()
    assert client.get("x").unpack()[0].tolist() == [1] * 4


def test_refresh_runs_no_code_of_the_new_version(client, follow, put, device, tmp_path):
    live, _ = follow({"w": X})
    put({"w": X, "code": Touches(tmp_path / "ran")})
    assert live.refresh()
    header = np.frombuffer(pickle.dumps(Touches(tmp_path / "ran")), "uint8")
    client.put({"w": X, "bufsrv.pickle": header}, "x", device=device, readonly=True)
    assert_refused(live, r"not from bufsrv\.pack")
    assert not (tmp_path / "ran").exists()


def test_a_damaged_pickle_is_refused_or_outlined():
    rng = random.Random(5)
    bodies = [bufsrv.pack(Maker(random.Random(seed)).object())._body for seed in range(20)]
    outcomes = collections.Counter()
    for _ in range(int(3000 * EFFORT)):
        body = bytearray(rng.choice(bodies)[: rng.choice([None, None, rng.randrange(1, 300)])])
        for _ in range(rng.randrange(1, 4)):
            body[rng.randrange(len(body))] = rng.choice([rng.randrange(256), *b"(0tRbu\x93h"])
        try:
            outcomes[len(_core.outline(bytes(body)))] += 1
        except bufsrv.InvalidArgument:
            outcomes["refused"] += 1
    assert min(outcomes[3], outcomes["refused"]) > 100


@pytest.mark.parametrize("wrap", [np.asarray, lambda array: {"w": array}])
def test_a_queue_may_pickle_a_follower_while_it_moves(client, device, wrap):
    def put(step):
        how = {"device": device, "readonly": True, "metadata": {"step": str(step)}}
        client.put(wrap(np.full(10, step)), "x", **how)

    put(0)
    live, jobs = client.follow("x"), multiprocessing.Queue()
    for step in range(1, 200):
        put(step)
        jobs.put(live)
        live.refresh()
        got = jobs.get(timeout=30)
        values = got["w"] if isinstance(got, bufsrv.Bundle) else got
        assert int(got.metadata["step"]) == values.numpy()[0]


def test_a_thread_may_pickle_a_follower_while_it_sleeps_and_wakes(client, device):
    client.put([7], "x", device=device, readonly=True)
    live, outcomes, done = client.follow("x"), collections.Counter(), threading.Event()

    def send():
        while not done.is_set():
            try:
                outcomes[int(pickle.loads(pickle.dumps(live)).numpy()[0])] += 1
            except bufsrv.InvalidArgument as error:
                outcomes["asleep" if "asleep" in str(error) else error] += 1

    (thread := threading.Thread(target=send)).start()
    for _ in range(300):
        live.sleep(), live.wake()
    done.set(), thread.join()
    assert outcomes
    assert outcomes.keys() <= {7, "asleep"}
