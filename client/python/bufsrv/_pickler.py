"""Pickles an object without its arrays, for pack(), share() and the loader. _pickling.py loads it.

It takes only the memory out. What else makes a tensor or an array is left to its own pickling.
"""

from __future__ import annotations

import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from bufsrv import _core, _pickling, _views
from bufsrv._array import Array
from bufsrv._dtypes import entry_dtype
from bufsrv._errors import InvalidArgument
from bufsrv._imports import import_array
from bufsrv._pickling import array_at

Reduction = Any  # what __reduce_ex__() returns, or NotImplemented

_USER_DEFINED = 2  # a dtype's `isbuiltin`, as for those of ml_dtypes


class Pickler(pickle.Pickler):
    """Takes the arrays out of one object, and copies none. Nothing else can resize those."""

    numpy_protocol = 5  # for the arrays that NumPy pickles itself
    is_read_later = True  # By then the program may have given a tensor other memory.

    def __init__(self) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, 5)
        self.arrays: list[Any] = []  # the first entries: those that are not tensors
        self.axes: dict[int, list[int]] = {}  # by index, of those that are permuted
        self.tensors: list[Any] = []  # for _views.divide(), which gives the other entries
        # The tensors and storages that stay on the host, by id(), and the bytes of their storages.
        self._on_host: dict[int, Any] = {}
        self._host_bytes: dict[int, Any] = {}

    def dumps(self, obj: object) -> bytes:
        self.dump(obj)
        return self._file.getvalue()

    def take_apart(self, obj: object, operation: str) -> tuple[bytes, _views.Division]:
        """Returns the pickle, and the entries that follow `arrays`."""
        try:
            return self.dumps(obj), _views.divide(self.tensors, len(self.arrays))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise InvalidArgument(f"{operation}: the object does not pickle: {error}") from error

    def reducer_override(self, obj: Any) -> Reduction:
        name = reducer_for(type(obj))
        return NotImplemented if name is None else getattr(self, name)(obj)

    def take(self, kind: _pickling.Kind, array: Any, *details: Any) -> Reduction:
        self.arrays.append(array)
        return array_at, (len(self.arrays) - 1, kind, *details)

    def takes_tensor(self, tensor: Any) -> bool:
        """Whether to take the memory of a tensor or a storage out."""
        return bool(tensor.is_cuda or tensor.device.type == "cpu")

    def wrapper_device(self, own: Any) -> Any:
        """What pickles as the device of a tensor that wraps others, and is on `own`."""
        return Call(_pickling.target_device)

    def host_tensor(self, storage: Any) -> Any:
        """What pickles as a host tensor with the bytes of an UntypedStorage."""
        data = import_array(_views.over_storage(storage), None).read()
        return Call(_pickling.tensor_of_bytes, data)

    def reduce_numpy(self, array: Any) -> Reduction:
        dtype = array.dtype
        if array.ndim <= _core.max_rank and dtype.metadata is None and entry_dtype(dtype):
            if array.flags.c_contiguous:
                self.arrays.append(array.view())
                return array_at, (len(self.arrays) - 1, "numpy")
            return self._take_in_order("numpy", array)
        return self.reduce_numpy_subclass(array)

    def reduce_numpy_subclass(self, array: Any) -> Reduction:
        ndarray, kind, dtype = sys.modules["numpy"].ndarray, type(array), array.dtype
        is_own = any(
            getattr(kind, name) is not getattr(ndarray, name)
            for name in ("__reduce_ex__", "__reduce__", "__setstate__")
        )
        is_bytes = dtype.itemsize and dtype.isnative and not dtype.hasobject
        if is_own or not is_bytes or array.ndim >= _core.max_rank:
            return _fixed(array.__reduce_ex__(self.numpy_protocol))
        as_bytes = None if dtype.metadata is None and entry_dtype(dtype) else dtype
        subclass = None if kind is ndarray else kind
        return self._take_in_order("numpy", ndarray.view(array, ndarray), as_bytes, subclass)

    def reduce_cupy(self, array: Any) -> Reduction:
        if array.ndim > _core.max_rank or not entry_dtype(array.dtype):
            return _fixed(array.__reduce_ex__(5))
        return self._take_in_order("cupy", array)

    def _take_in_order(
        self, kind: _pickling.Kind, array: Any, as_bytes: Any = None, subclass: Any = None
    ) -> Reduction:
        # NumPy keeps Fortran order; and any other only if the array pickles as a buffer.
        dtype = array.dtype
        is_buffer = kind == "numpy" and self.numpy_protocol >= 5 and subclass is None
        is_buffer = is_buffer and dtype.isbuiltin != _USER_DEFINED and dtype.kind not in "mM"
        axes = _order_of(array) if is_buffer or array.flags.f_contiguous else None
        array = array.view() if axes is None else array.transpose(axes)
        if as_bytes is not None:
            array = array[..., None].view(f"V{array.itemsize}").view("uint8")
        if axes is not None:
            self.axes[len(self.arrays)] = axes
            axes = sorted(range(len(axes)), key=axes.__getitem__)
        elif as_bytes is None and subclass is None:
            return self.take(kind, array)
        return self.take(kind, array, axes, as_bytes, subclass)

    def reduce_jax(self, array: Any) -> Reduction:
        if sys.modules["jax"].dtypes.issubdtype(array.dtype, sys.modules["jax"].dtypes.extended):
            return NotImplemented  # A random key pickles as the array in it.
        is_plain = array.ndim <= _core.max_rank and entry_dtype(array.dtype) and not array.weak_type
        if is_plain and len(array.devices()) == 1:
            return self.take("jax", array)
        return _fixed(array.__reduce_ex__(5))

    def reduce_bufsrv(self, array: Array) -> Reduction:
        """Its own pickle would be a reference, and not its data."""
        return self.take("bufsrv", Array._of(array._handle.alias()))

    def reduce_bundle(self, bundle: Any) -> Reduction:
        return NotImplemented

    def reduce_tensor(self, tensor: Any) -> Reduction:
        torch = sys.modules["torch"]
        if id(tensor) in self._on_host or (tensor.is_quantized and tensor.is_cpu):
            return _fixed(self._keep_on_host(tensor.__reduce_ex__(5)))
        if not self.takes_tensor(tensor):
            return tensor.__reduce_ex__(5) if tensor.is_meta else NotImplemented
        is_dense = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
        is_plain = type(tensor) is torch.Tensor and not (tensor.requires_grad or tensor.__dict__)
        if is_dense and is_plain:
            self.tensors.append(tensor.detach() if self.is_read_later else tensor)
            return array_at, (len(self.tensors) - 1, "view")
        reduction = tensor.__reduce_ex__(5)
        if isinstance(reduction, str):
            return reduction
        if is_dense or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return _over_plain_tensor(reduction, self.wrapper_device)
        if tensor.is_nested:  # Its sizes, strides and offsets are tensors for the host.
            for arguments in tuples_in(reduction):
                if len(arguments) == 4 and all(map(torch.is_tensor, arguments)):
                    self._keep_on_host(arguments[1:])
        return _fixed(reduction)

    def reduce_storage(self, storage: Any) -> Reduction:
        untyped = getattr(storage, "_untyped_storage", storage)
        dtype = sys.modules["torch"].uint8 if untyped is storage else storage.dtype
        if id(storage) in self._on_host:
            if untyped._cdata not in self._host_bytes:
                self._host_bytes[untyped._cdata] = self.host_tensor(untyped)
            return _pickling.storage_of, (self._host_bytes[untyped._cdata], dtype)
        if not self.takes_tensor(untyped):
            return NotImplemented
        return _pickling.storage_of, (_views.over_storage(untyped), dtype)

    def reduce_packed_sequence(self, sequence: Any) -> Reduction:
        # A tensor of its own, since the original may be elsewhere in the object too.
        batch_sizes = sequence.batch_sizes.clone()
        self._keep_on_host((batch_sizes,))
        return type(sequence), (sequence.data, batch_sizes, *sequence[2:])

    def reduce_generator(self, generator: Any) -> Reduction:
        """A random generator's state stays in the pickle, where it counts as no array."""
        return pickle.loads, (pickle.dumps(generator, 5),)

    def _keep_on_host(self, reduction: Reduction) -> Reduction:
        """Has the reduction's tensors and storages pickled with their bytes."""
        torch = sys.modules["torch"]
        for values in tuples_in(reduction):
            kept = (each for each in values if torch.is_tensor(each) or _is_storage(each))
            self._on_host.update((id(each), each) for each in kept)
        return reduction


_REDUCERS = (
    ("torch", "Tensor", "reduce_tensor"),
    ("torch", "UntypedStorage", "reduce_storage"),
    ("torch", "TypedStorage", "reduce_storage"),
    ("torch", "Generator", "reduce_generator"),
    ("torch.nn.utils.rnn", "PackedSequence", "reduce_packed_sequence"),
    ("numpy", "ndarray", "reduce_numpy_subclass"),
    ("numpy.random", "RandomState", "reduce_generator"),
    ("numpy.random", "BitGenerator", "reduce_generator"),
    ("cupy", "ndarray", "reduce_cupy"),
    ("jax", "Array", "reduce_jax"),
    ("bufsrv", "Array", "reduce_bufsrv"),
    ("bufsrv", "Bundle", "reduce_bundle"),
)


def _find_reducer(kind: type) -> str | None:
    """The name of the Pickler's method for a type. A framework that is not imported has no type."""
    if kind is getattr(sys.modules.get("numpy"), "ndarray", None):
        return "reduce_numpy"
    for module, name, method in _REDUCERS:
        if issubclass(kind, getattr(sys.modules.get(module), name, ())):
            return method
    return None


reducer_for: Callable[[Any], str | None] = functools.lru_cache(1024)(_find_reducer)


class Call:
    """Pickles as a call."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduction = function, arguments

    def __reduce__(self) -> Reduction:
        return self._reduction


def _order_of(array: Any) -> list[int] | None:
    """The axes, outermost first, of a dense array that is not in C order."""
    axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
    is_permuted = not array.flags.c_contiguous and array.transpose(axes).flags.c_contiguous
    return axes if is_permuted else None


def _fixed(reduction: Reduction) -> Reduction:
    if isinstance(reduction, str):
        return reduction
    return _pickling.fixed_array, (reduction[0], *reduction[1]), *reduction[2:]


def _is_storage(value: object) -> bool:
    torch = sys.modules["torch"]
    return isinstance(value, (torch.UntypedStorage, torch.TypedStorage))


def tuples_in(value: Any) -> list[tuple[Any, ...]]:
    """The value, if it is a tuple, and the tuples that are nested in it."""
    if type(value) is not tuple:
        return []
    return [value, *(inner for each in value for inner in tuples_in(each))]


def _over_plain_tensor(reduction: Reduction, wrapper_device: Callable[[Any], Any]) -> Reduction:
    """Rewrites a tensor's reduction so that its memory travels as a plain tensor's does.

    A reduction that names its storage in no known way takes all of that storage along.
    """
    torch = sys.modules["torch"]
    plain: list[Any] = []

    def rewrite(value: Any) -> Any:
        if type(value) is not tuple:
            return value
        if not plain and _is_over_memory(value):
            storage, offset, shape, strides, *rest = value
            is_typed = isinstance(storage, torch.TypedStorage)
            dtype = storage.dtype if is_typed else _first_dtype(rest)
            whole = _views.over_storage(storage._untyped_storage if is_typed else storage, dtype)
            plain.append(whole.as_strided(shape, strides, offset))
            return _pickling.OverMemory(tuple(rest))
        if [type(each) for each in value[5:7]] == [torch.layout, torch.device]:
            # A subclass that wraps other tensors must be on their device.
            return *value[:6], wrapper_device(value[6]), *value[7:]
        return tuple(map(rewrite, value))

    rebuild, arguments, *more = reduction
    arguments = rewrite(arguments)
    if not plain:
        return rebuild, arguments, *more
    return _pickling.rebuild_tensor, (plain[0], rebuild, arguments), *more


def _is_over_memory(arguments: tuple[Any, ...]) -> bool:
    kinds = [type(each) for each in arguments[1:4]]
    return kinds == [int, tuple, tuple] and _is_storage(arguments[0])


def _first_dtype(values: list[Any]) -> Any:
    return next((each for each in values if isinstance(each, sys.modules["torch"].dtype)), None)
