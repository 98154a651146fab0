"""Translates between bufsrv's dtype names and everyone else's."""

import contextlib
import functools
import sys
from typing import Any

from bufsrv import _core
from bufsrv._errors import InvalidArgument, NotExportable

# The typestr of each dtype that the array interfaces have, such as "<f4" for "float32".
TYPESTRS = _core.typestrs
_BY_CODE = {typestr[1:]: name for name, typestr in TYPESTRS.items()}
_BUILTINS: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_FORMAT_KINDS = {
    code: kind
    for kind, codes in {"b": "?", "i": "bhilqn", "u": "BHILQNc", "f": "efd"}.items()
    for code in codes
} | {"Zf": "c", "Zd": "c"}


def name_of(dtype: Any) -> str:
    """The name of a NumPy, PyTorch, JAX or ml_dtypes dtype. The extension checks it."""
    if isinstance(dtype, str):
        return dtype
    if type(dtype).__module__ == "torch":
        return str(dtype).removeprefix("torch.")
    if type(dtype) is type and dtype in _BUILTINS:
        return _BUILTINS[dtype]
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(dtype, (type, numpy.dtype)):
        with contextlib.suppress(TypeError):  # from an abstract type, such as numpy.floating
            parsed = numpy.dtype(dtype)
            _check_plain(parsed.str, structured=parsed.names is not None)
            return str(parsed.name)
    raise InvalidArgument(f"{dtype!r} is not a dtype; give a name such as 'float32'")


@functools.lru_cache(256)
def entry_dtype(dtype: Any) -> str | None:
    """The name of a framework's dtype, or None if a bundle has no such one."""
    try:
        name = name_of(dtype)
    except InvalidArgument:
        return None
    return name if name in _core.item_sizes else None


def _check_plain(typestr: str, *, structured: bool) -> None:
    if structured:
        raise InvalidArgument("structured dtypes are not supported; share each field on its own")
    if typestr.startswith((">", "!")) and typestr[2:] != "1":
        raise InvalidArgument(f"big-endian data ({typestr!r}) is not supported; swap its bytes")


def from_typestr(typestr: str, descr: Any) -> str:
    _check_plain(typestr, structured=bool(descr) and (len(descr) > 1 or bool(descr[0][0])))
    if typestr[1:] not in _BY_CODE:
        raise InvalidArgument(f"the array's type {typestr!r} is not supported")
    return _BY_CODE[typestr[1:]]


def from_format(struct_format: str, itemsize: int) -> str:
    """The dtype of a memoryview."""
    code = struct_format.lstrip("@=<>!")
    order = ">" if struct_format[0] in ">!" else "<"
    _check_plain("", structured=code.startswith("T"))
    return from_typestr(f"{order}{_FORMAT_KINDS.get(code, code)}{itemsize}", None)


def to_numpy(name: str) -> Any:
    import numpy

    if name in TYPESTRS:
        return numpy.dtype(name)
    if name == "float4_e2m1fn_x2":  # ml_dtypes' float4_e2m1fn takes a byte for each number.
        raise NotExportable(f"NumPy and JAX have no {name}; use torch(), or view() it as uint8")
    try:
        import ml_dtypes
    except ImportError:
        raise NotExportable(f"NumPy has no {name}; run `pip install ml_dtypes`") from None
    if not hasattr(ml_dtypes, name):
        raise NotExportable(f"this ml_dtypes has no {name}; run `pip install -U ml_dtypes`")
    return numpy.dtype(getattr(ml_dtypes, name))
