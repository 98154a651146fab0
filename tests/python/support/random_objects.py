"""Seeded objects with every kind of array in them, and their comparison with an oracle's."""

import collections
import dataclasses
import io
import tempfile
import warnings

import ml_dtypes
import numpy as np
import torch
from torch.nn.utils import rnn

Pair = collections.namedtuple("Pair", "left right")

TORCH_DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64, torch.float16),
    *(torch.bfloat16, torch.float32, torch.float64, torch.complex64),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]
if torch.__version__ >= "2.5":  # torch.save() cannot before.
    TORCH_DTYPES.append(torch.uint16)
NUMPY_DTYPES = [
    *["?", "u1", "i2", "f2", "f4", "c16", ">i4", "U3", "S2", "M8[ms]", "i2,f4"],
    *(np.ulonglong, np.longlong, np.longdouble, np.dtype("f4", metadata={"unit": "m"})),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e3m4, ml_dtypes.int4),
]


@dataclasses.dataclass
class Sample:
    value: object
    note: str = "é\0"


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


class Tagged(torch.Tensor):
    pass


class Slotted(torch.Tensor):
    __slots__ = ("extra",)


class OwnReduce(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return _own_tensor, (self.as_subclass(torch.Tensor), self.extra + 1)


class WrapsReduce(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return _wrapped_tensor, (super().__reduce_ex__(protocol),)


class Wrapper(torch.Tensor):
    """It has no memory of its own, as the tensors of torchao."""

    def __new__(cls, inner):
        return cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return Wrapper(function(arguments[0].inner, *arguments[1:], **keywords or {}))


def _own_tensor(tensor, extra):
    tensor = tensor.as_subclass(OwnReduce)
    tensor.extra = extra
    return tensor


def _wrapped_tensor(reduction):
    tensor = reduction[0](*reduction[1])
    tensor.extra = "rebuilt"
    return tensor


class Finalized(np.ndarray):
    def __array_finalize__(self, source):
        self.extra = getattr(source, "extra", "default")


class Stateful(Finalized):
    def __reduce__(self):
        rebuild, arguments, state = super().__reduce__()
        return rebuild, arguments, (state, self.extra)

    def __setstate__(self, state):
        super().__setstate__(state[0])
        self.extra = state[1]


class Maker:
    """Makes one object. Its tensors are often views of earlier ones."""

    def __init__(self, rng, device="cpu"):
        self.rng, self.device = rng, device
        self.values = np.random.default_rng(rng.randrange(1 << 30))
        self.bases, self.made = [], []

    def shape(self):
        shape = [self.rng.choice([0, 1, 1, 2, 3, 4, 5, 5]) for _ in range(self.rng.randrange(5))]
        is_large = 0 < np.prod(shape) < 20 and self.rng.random() < 0.2  # It takes a loader's slot.
        return [*shape, 40_000 // int(np.prod(shape))] if is_large else shape

    def cut(self, array, steps):
        rng = self.rng
        index = [slice(rng.randrange(2), rng.choice([None, -1]), rng.choice(steps)) for _ in "ab"]
        return array[(*index[: min(array.ndim, rng.randrange(3))], ...)]

    def base(self, dtype=None):
        values = torch.from_numpy(np.array(self.values.integers(0, 9, self.shape())))
        return values.to(dtype or self.rng.choice(TORCH_DTYPES)).to(self.device)

    def tensor(self):
        rng = self.rng
        if not self.bases or rng.random() < 0.5:
            self.bases.append(self.base())
        tensor = rng.choice(self.bases)
        for _ in range(rng.randrange(3)):
            tensor = rng.choice(
                [
                    lambda t: self.cut(t, [1, 1, 2]),
                    lambda t: t.permute(rng.sample(range(t.ndim), t.ndim)),
                    lambda t: t.expand(2, *t.shape),
                    lambda t: t.unfold(0, 2, 1) if t.ndim and len(t) > 1 else t,
                    lambda t: t[-1] if t.ndim and len(t) else t,
                    lambda t: t.conj(),
                    lambda t: t.detach(),
                ]
            )(tensor)
        return tensor

    def special_tensor(self):
        rng, device = self.rng, self.device
        matrix = torch.from_numpy(self.values.integers(0, 3, (3, 4))).float().to(device)

        def subclass(kind):
            tensor = self.tensor().detach().as_subclass(kind)
            tensor.extra = 3 if kind is OwnReduce else rng.choice([3, matrix])
            return tensor

        def with_attribute(tensor):
            tensor.extra = matrix
            return tensor

        def channels_last():
            shape = [rng.choice([1, 3]) for _ in range(4)]
            tensor = torch.empty(shape, memory_format=torch.channels_last, device=device)
            return tensor.fill_(rng.randrange(9))

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch calls several of these beta or deprecated.
            return rng.choice(
                [
                    lambda: subclass(rng.choice([Tagged, Slotted, OwnReduce, WrapsReduce])),
                    lambda: subclass(Tagged),
                    lambda: torch.nn.Parameter(self.tensor(), requires_grad=False),
                    lambda: with_attribute(torch.nn.Parameter(matrix.T)),
                    lambda: with_attribute(self.tensor().detach()),
                    lambda: matrix.requires_grad_(),
                    lambda: Wrapper(matrix),
                    channels_last,
                    rng.choice([matrix.to_sparse, matrix.to_sparse_csr]),
                    lambda: torch.nested.nested_tensor([matrix, matrix[1:]]),
                    lambda: torch.quantize_per_tensor(matrix.cpu(), 0.5, 1, torch.qint8),
                    lambda: torch.empty(2, 3, device="meta"),
                    lambda: matrix.reshape([1] * 16 + [3, 4]),
                    lambda: matrix.half().view(torch.complex32),
                    lambda: rnn.pack_sequence([matrix[:1], matrix], enforce_sorted=False),
                    lambda: torch.Generator().manual_seed(rng.randrange(99)),
                ]
            )()

    def array(self):
        rng = self.rng
        array = np.array(self.values.integers(0, 7, self.shape())).astype(rng.choice(NUMPY_DTYPES))
        return self.cut(array.transpose(rng.sample(range(array.ndim), array.ndim)), [1, 1, 2, -1])

    def special_array(self):
        def subclass(kind):
            array = self.array().view(kind)
            array.extra = "mine"
            return array

        def mapped():
            with tempfile.TemporaryFile() as file:
                array = np.memmap(file, "f4", "w+", shape=(self.rng.choice([2, 5000]), 3))
            array[:] = self.values.random(array.shape)
            return array.T

        return self.rng.choice(
            [
                lambda: subclass(self.rng.choice([Finalized, Stateful])),
                mapped,
                lambda: np.ma.masked_equal(self.values.integers(0, 3, 5), 1),
                lambda: np.array([None, "a"], object),
                lambda: np.broadcast_to(np.arange(3), (2, 3)),
                lambda: np.ones([1] * 20),
                lambda: np.rec.fromarrays([np.arange(3), np.ones(3)]),
            ]
        )()

    def object(self, depth=0):
        rng = self.rng

        def children():
            return [self.object(depth + 1) for _ in range(rng.randrange(1, 5))]

        leaves = [self.tensor] * 3 + [self.array, self.special_tensor] * 2 + [self.special_array]
        leaves.append(lambda: rng.choice([None, "x", b"y", 1.5, np.int8(3), *self.made]))
        branches = [
            children,
            lambda: tuple(children()),
            lambda: dict(enumerate(children())),
            lambda: Pair(children(), self.tensor()),
            lambda: Sample(children()),
        ]
        self.made.append(rng.choice(leaves * (depth > 0) + branches * (depth < 3))())
        return self.made[-1]


def saved_and_loaded(obj, protocol=5):
    torch.save(obj, file := io.BytesIO(), pickle_protocol=protocol)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def bits_of(tensor):
    tensor = tensor.as_subclass(torch.Tensor).detach().cpu().resolve_conj()
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor).flatten().view(torch.uint8)


class Comparison:
    """Asserts that two objects are alike, but for `device`, where the first has its tensors."""

    def __init__(self, ours, theirs, device):
        self.device = device
        self.seen = {}
        self.dense = []
        self.compare(ours, theirs)
        assert len({id(pair[0]) for pair in self.seen.values()}) == len(self.seen)

    def compare(self, ours, theirs, device=None):
        assert type(ours) is type(theirs)
        if isinstance(theirs, (torch.Tensor, np.ndarray, list, dict, Sample)):
            if id(theirs) in self.seen:
                assert ours is self.seen[id(theirs)][0]
                return
            self.seen[id(theirs)] = ours, theirs
        if isinstance(theirs, torch.Tensor):
            self.compare_tensors(ours, theirs, device or self.device)
        elif isinstance(theirs, np.ndarray):
            self.compare_arrays(ours, theirs)
        elif isinstance(theirs, torch.Generator):
            assert torch.equal(ours.get_state(), theirs.get_state())
        elif isinstance(theirs, Sample):
            self.compare(vars(ours), vars(theirs))
        elif isinstance(theirs, dict):
            self.compare(tuple(ours.items()), tuple(theirs.items()))
        elif isinstance(theirs, rnn.PackedSequence):
            for pair in zip(ours, theirs, [None, "cpu", None, None], strict=True):
                self.compare(*pair)
        elif isinstance(theirs, (list, tuple)):
            for pair in zip(ours, theirs, strict=True):
                self.compare(*pair)
        else:
            assert ours == theirs

    def compare_tensors(self, ours, theirs, device):
        facts = "dtype", "layout", "requires_grad", "is_leaf", "is_nested", "is_meta"
        assert [getattr(ours, fact) for fact in facts] == [getattr(theirs, fact) for fact in facts]
        stays = theirs.is_meta or theirs.is_quantized
        assert str(ours.device) == (str(theirs.device) if stays else device)
        assert not ours.is_inference()
        self.compare(getattr(ours, "extra", None), getattr(theirs, "extra", None))
        if isinstance(theirs, Wrapper):
            self.compare(ours.inner, theirs.inner)
        elif theirs.is_nested:
            self.compare(ours.unbind(), theirs.unbind())
        elif theirs.is_quantized:
            assert torch.equal(ours, theirs)
        elif theirs.layout is not torch.strided:
            assert torch.equal(ours.to_dense().cpu(), theirs.to_dense().cpu())
        else:
            assert (ours.shape, ours.is_conj()) == (theirs.shape, theirs.is_conj())
            steps = zip(theirs.shape, theirs.stride(), strict=True)
            span = sum((size - 1) * stride for size, stride in steps) * theirs.element_size()
            assert ours.stride() == theirs.stride() or span > 256 << 10
            if not theirs.is_meta:
                assert torch.equal(bits_of(ours), bits_of(theirs))
                self.dense.append((ours, theirs))

    def compare_arrays(self, ours, theirs):
        assert (ours.dtype, ours.dtype.metadata) == (theirs.dtype, theirs.dtype.metadata)
        assert (ours.shape, getattr(ours, "extra", 0)) == (
            theirs.shape,
            getattr(theirs, "extra", 0),
        )
        assert repr(ours.tolist()) == repr(theirs.tolist())
        assert ours.flags.c_contiguous == theirs.flags.c_contiguous
        assert ours.flags.f_contiguous == theirs.flags.f_contiguous

    def assert_writes_show_alike(self):
        """Writes through each tensor in turn, and then compares all of them."""
        for number, pair in enumerate(self.dense):
            for tensor in pair:
                plain = tensor.as_subclass(torch.Tensor).detach()
                plain = plain.conj() if plain.is_conj() else plain
                if plain.numel():
                    for end in 0, -1:
                        plain[(end,) * plain.ndim].reshape(1).view(torch.uint8).fill_(number % 2)
        for ours, theirs in self.dense:
            assert torch.equal(bits_of(ours), bits_of(theirs))
