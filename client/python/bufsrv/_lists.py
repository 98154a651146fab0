"""Turns nested lists of numbers into an array, without NumPy."""

import array
from typing import Any

from bufsrv import _core
from bufsrv._errors import InvalidArgument

_MAX_RANK = 16


def is_literal(obj: object) -> bool:
    return isinstance(obj, (list, tuple, range)) or type(obj) in (bool, int, float, complex)


def import_literal(obj: Any) -> _core.Array:
    """The dtype is the first of bool, int64, uint64, float64 and complex128 that fits."""
    shape, values = _flatten(obj)
    kinds = {_kind_of(value) for value in values} or {float}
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


def _flatten(obj: Any) -> tuple[list[int], list[Any]]:
    shape: list[int] = []
    level = [obj]
    while len(shape) <= _MAX_RANK:
        level = [item.tolist() if hasattr(item, "tolist") else item for item in level]
        lengths = {len(item) if isinstance(item, (list, tuple, range)) else None for item in level}
        if len(lengths) > 1:
            raise InvalidArgument(f"the list is ragged: its items at depth {len(shape)} differ")
        length = lengths.pop() if lengths else None
        if length is None:
            return shape, level
        shape.append(length)
        level = [item for row in level for item in row]
    raise InvalidArgument(f"the list is nested more than {_MAX_RANK} deep")


def _kind_of(value: object) -> type:
    for kind in (bool, int, float, complex):
        if isinstance(value, kind):
            return kind
    raise InvalidArgument(f"the list holds a {type(value).__name__}, which is not a number")
