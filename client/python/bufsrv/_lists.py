"""Turns a nested list of numbers or of arrays into one array. It needs no NumPy."""

import array
import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

from bufsrv import _core, _dtypes
from bufsrv._errors import InvalidArgument, NotExportable
from bufsrv._tensors import is_tensor

_LISTS = (list, tuple, range)
_NUMBERS = (bool, int, float, complex)
_INTEGER_RANGES = {
    **{f"int{bits}": range(-(1 << bits - 1), 1 << bits - 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": range(1 << bits) for bits in (8, 16, 32, 64)},
}

Import = Callable[[Any], _core.Array]


def is_literal(obj: object) -> bool:
    return isinstance(obj, _LISTS) or type(obj) in _NUMBERS


def is_numbers(obj: object) -> bool:
    """Whether it is a literal or a NumPy scalar, whose values must fit the dtype of a put."""
    return is_literal(obj) or isinstance(obj, getattr(sys.modules.get("numpy"), "generic", ()))


def is_integer(dtype: str) -> bool:
    return dtype in _INTEGER_RANGES


def to_integers(obj: Any, dtype: str, depth: int = 0) -> Any:
    """Returns a number or a nested list with each real number truncated to an int.

    Raises InvalidArgument for one that does not fit the integer `dtype`. Arrays stay as they are.
    """
    numpy = sys.modules.get("numpy")
    reals = (int, float) if numpy is None else (int, float, numpy.integer, numpy.floating)
    if isinstance(obj, reals):
        return _truncate([obj], dtype)[0]
    if not isinstance(obj, _LISTS) or depth > _core.max_rank:
        return obj
    if obj and all(issubclass(kind, reals) for kind in set(map(type, obj))):
        return _truncate(obj, dtype)
    return [to_integers(item, dtype, depth + 1) for item in obj]


def _truncate(values: Sequence[Any], dtype: str) -> list[int]:
    fitting = _INTEGER_RANGES[dtype]
    with contextlib.suppress(OverflowError, ValueError):  # from infinity and NaN
        whole = list(map(int, values))
        if min(whole) in fitting and max(whole) in fitting:
            return whole
    misfit = next(
        each for each in values if each != each or abs(each) == math.inf or int(each) not in fitting
    )
    raise InvalidArgument(
        f"{misfit} does not fit {dtype}, which holds {fitting[0]} to {fitting[-1]}; name a wider"
        " dtype, or put an array to have it cast"
    )


def import_literal(
    obj: Any, import_array: Import, stream: int | None, depth: int = 0
) -> _core.Array:
    """With any array in it, the result has the dtype that NumPy would give it.

    Otherwise that is the first of bool, int64, uint64, float64 and complex128 that fits.
    """
    shape, items, types = _flatten(obj, depth)
    if types.issubset(_NUMBERS):
        return _from_numbers(shape, items, types)
    numpy = sys.modules.get("numpy")
    scalars = _NUMBERS if numpy is None else (*_NUMBERS, numpy.generic)
    if depth == 0 and all(issubclass(kind, scalars) for kind in types):
        items = [item.item() if hasattr(item, "item") else item for item in items]
        types = set(map(type, items))
    if all(issubclass(kind, _NUMBERS) for kind in types):
        return _from_numbers(shape, items, types)
    for kind in types:
        if issubclass(kind, (str, bytes, dict, type(None))):
            raise InvalidArgument(f"the list holds a {kind.__name__}, which is not a number")
    if numpy is not None and all(issubclass(kind, scalars) for kind in types - {numpy.ndarray}):
        # Far quicker for many small items. If it refuses, the other way says why.
        with contextlib.suppress(ValueError, TypeError):
            return import_array(numpy.array(items)).reshape([*shape, *numpy.shape(items[0])])
    parts = [_import_item(item, import_array, stream, depth + len(shape)) for item in items]
    return _stack(shape, parts, stream)


def _import_item(item: Any, import_array: Import, stream: int | None, depth: int) -> _core.Array:
    if is_literal(item):
        return import_literal(item, import_array, stream, depth)
    try:
        return import_array(item)
    except InvalidArgument:
        # What cannot be viewed may still have numbers, as a big-endian array has. A tensor that was
        # refused must not be read.
        if hasattr(item, "tolist") and not is_tensor(item):
            with contextlib.suppress(InvalidArgument):
                return import_literal([item.tolist()], import_array, stream, depth).index((0,))
        raise


def _flatten(obj: Any, depth: int) -> tuple[list[int], list[Any], set[type]]:
    """Descends while there are only lists. Returns the shape so far, the items and their types."""
    shape: list[int] = []
    level = [obj]
    while depth + len(shape) <= _core.max_rank:
        types = set(map(type, level))
        are_lists = [issubclass(kind, _LISTS) for kind in types]
        if any(are_lists) and any(issubclass(kind, _NUMBERS) for kind in types):
            raise _ragged(len(shape))
        if not level or not all(are_lists):
            return shape, level, types
        lengths = set(map(len, level))
        if len(lengths) > 1:
            raise _ragged(len(shape))
        shape.append(lengths.pop())
        level = [item for row in level for item in row]
    raise InvalidArgument(f"the list is nested more than {_core.max_rank} deep")


def _ragged(depth: int, detail: str = "") -> InvalidArgument:
    return InvalidArgument(f"the list is ragged: its items at depth {depth} differ{detail}")


def _from_numbers(shape: list[int], values: list[Any], types: set[type]) -> _core.Array:
    kinds = types or {float}
    if not kinds.issubset(_NUMBERS):
        kinds = {next(kind for kind in _NUMBERS if issubclass(each, kind)) for each in types}
    if complex in kinds:
        dtype, code = "complex128", "d"
        values = [part for value in values for part in (value.real, value.imag)]
    elif float in kinds:
        dtype, code = "float64", "d"
    elif int in kinds:
        dtype, code = ("int64", "q") if max(values) < 1 << 63 else ("uint64", "Q")
    else:
        dtype, code = "bool", "B"
    try:
        memory = array.array(code, values)
    except OverflowError:
        raise InvalidArgument(f"the list has an integer that does not fit {dtype}") from None
    return _core.wrap(memory.buffer_info()[0], dtype, shape, None, False, True, memory)


def _stack(shape: list[int], parts: list[_core.Array], stream: int | None) -> _core.Array:
    for part in parts:
        if part.shape != parts[0].shape:
            raise _ragged(len(shape), f", with the shapes {parts[0].shape} and {part.shape}")
    dtype = _common_dtype({part.dtype for part in parts})
    stacked = _core.empty_on_host([len(parts), *parts[0].shape], dtype)
    for index, part in enumerate(parts):
        _core.copy(part, stacked.index((index,)), None, stream)
    return stacked.reshape([*shape, *parts[0].shape])


def _common_dtype(dtypes: set[str]) -> str:
    if len(dtypes) == 1:
        return dtypes.pop()
    with contextlib.suppress(ImportError, TypeError, InvalidArgument, NotExportable):
        import numpy

        return str(numpy.result_type(*map(_dtypes.to_numpy, dtypes)).name)
    # NumPy has no rule for these, or is not there.
    if any("complex" in dtype for dtype in dtypes):
        return "complex128"
    return "float64" if any("float" in dtype or dtype == "uint64" for dtype in dtypes) else "int64"
