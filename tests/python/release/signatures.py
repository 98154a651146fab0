"""Describes the Python interface of whichever bufsrv is imported, and compares two descriptions."""

import dataclasses
import importlib
import importlib.util
import inspect
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters(function):
    """The name, the kind and the default's repr of each. A required one has None."""
    return [
        (each.name, each.kind, None if each.default is each.empty else repr(each.default))
        for each in inspect.signature(function).parameters.values()
    ]


def describe_class(path, kind):
    public = [base for base in kind.__mro__ if not base.__name__.startswith("_")]
    found = {f"{path} is a {base.__name__}": None for base in public}
    for name, member in inspect.getmembers(kind):
        if not name.startswith("_") or (name.endswith("__") and inspect.isfunction(member)):
            found[f"{path}.{name}"] = parameters(member) if inspect.isfunction(member) else None
    if dataclasses.is_dataclass(kind):
        found |= {f"{path}.{field.name}": None for field in dataclasses.fields(kind)}
    return found


def describe():
    """Maps each public name to its parameters, or to None if it is no function."""
    found = {}
    for path in ["bufsrv", *(["bufsrv.ray"] if importlib.util.find_spec("ray") else [])]:
        module = importlib.import_module(path)
        for name in module.__all__:
            member = getattr(module, name)
            if inspect.isclass(member):
                found |= describe_class(f"{path}.{name}", member)
            else:
                found[f"{path}.{name}"] = parameters(member)
    return found


def takes_every_call(old, new):
    """Whether each call that fits the parameters `old` means the same with `new`."""
    positional = [[each for each in side if each[1] in POSITIONAL] for side in (old, new)]
    if [each[0] for each in positional[0]] != [each[0] for each in positional[1]][
        : len(positional[0])
    ]:
        return False
    remaining = {name: (kind, default) for name, kind, default in new}
    for name, kind, default in old:
        new_kind, new_default = remaining.pop(name, (None, None))
        widened = new_kind == Parameter.POSITIONAL_OR_KEYWORD and kind not in VARIADIC
        if (new_kind != kind and not widened) or default not in (None, new_default):
            return False
    return all(default is not None or kind in VARIADIC for kind, default in remaining.values())


def breaks(old, new):
    """The names in `old` that are gone from `new`, or that take other arguments there."""
    return [
        name
        for name, before in old.items()
        if name not in new or (before and not takes_every_call(before, new[name] or []))
    ]
