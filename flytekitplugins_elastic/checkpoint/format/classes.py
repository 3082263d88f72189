"""Instances of users' classes: taken apart and put together without running any of the class's own code."""

from __future__ import annotations

import argparse
import sys
from collections import Counter, OrderedDict, defaultdict
from enum import Enum, EnumMeta
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

_PLAIN_HASHES = (str.__hash__, tuple.__hash__, int.__hash__, Enum.__hash__)


class UnsupportedError(Exception):
    """Says what a value is. Each container that it passes through adds its key."""

    def __init__(self, what: str) -> None:
        self.what, self.path = what, ""


def is_stateful(value: object) -> bool:
    return hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict")


def name_of(cls: type) -> str:
    name = f"{'__main__' if cls.__module__ == '__mp_main__' else cls.__module__}:{cls.__qualname__}"
    if _look_up(name) is not cls:
        raise UnsupportedError(f"a {cls.__qualname__}, whose class is not defined at the top level of a module")
    return name


def class_named(name: str) -> type:
    found = _look_up(name)
    if found is None:
        raise UnsupportedError(f"a {name.replace(':', '.')}, and that class has not been imported")
    return found


def base_of(cls: type) -> type | None:
    """The built-in type that holds an instance's contents, if this is a class that a checkpoint can hold."""
    if _inherits(cls, "__del__") or issubclass(cls, defaultdict | Enum):
        return None
    for base in (str, OrderedDict, Counter, dict, SimpleNamespace):
        if issubclass(cls, base):
            return base
    if issubclass(cls, tuple):
        return tuple if _inherits(cls, "_fields") else None
    is_record = issubclass(cls, argparse.Namespace) or _inherits(cls, "__dataclass_fields__")
    is_pure = all(base is object or base.__module__ != "builtins" for base in cls.__mro__)
    return object if is_record and is_pure else None


def can_be_key(cls: type) -> bool:
    """A set or a dict would call any other class's `__hash__`."""
    own = next(vars(base)["__hash__"] for base in cls.__mro__ if "__hash__" in vars(base))
    return own in _PLAIN_HASHES


def members_of(cls: type) -> Any:
    return vars(EnumMeta)["__members__"].__get__(cls) if issubclass(cls, Enum) else {}


def attributes_of(instance: object) -> dict[str, Any]:
    attributes = dict(_dict_of(instance) or {})
    for name, slot in _slots(type(instance)).items():
        try:
            attributes[name] = slot.__get__(instance)
        except AttributeError:
            continue
    return attributes


def set_attributes(instance: object, attributes: dict[str, Any]) -> None:
    slots, own = _slots(type(instance)), _dict_of(instance)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        elif own is not None:
            dict.__setitem__(own, name, value)
        else:
            raise UnsupportedError(f"a {type(instance).__qualname__}, and that class no longer has {name!r}")


def new_instance(cls: Any, contents: Any, attributes: dict[str, Any]) -> Any:
    base: Any = base_of(cls)
    if base is None or (base is tuple and len(contents) != len(cls._fields)):
        raise UnsupportedError(f"a {cls.__qualname__}, and that class is no longer what it was")
    instance = base.__new__(cls, contents) if base in (str, tuple) else base.__new__(cls)
    for key, value in contents.items() if issubclass(base, dict) else ():
        base.__setitem__(instance, key, value)
    set_attributes(instance, attributes)
    return instance


def _look_up(name: str) -> type | None:
    """Through `vars`, since a module's `__getattr__` may import."""
    module, _, qualname = name.partition(":")
    for found in map(sys.modules.get, ("__mp_main__", module) if module == "__main__" else (module,)):
        for part in qualname.split("."):
            found = vars(found).get(part) if issubclass(type(found), type | type(sys)) else None
        if issubclass(type(found), type):
            return found  # type: ignore[return-value]
    return None


def _inherits(cls: type, name: str) -> bool:
    return any(name in vars(base) for base in cls.__mro__)


def _slots(cls: type) -> dict[str, Any]:
    declared = (vars(base) for base in reversed(cls.__mro__) if "__slots__" in vars(base))
    return {name: slot for own in declared for name, slot in own.items() if type(slot) is MemberDescriptorType}


def _dict_of(instance: object) -> dict[str, Any] | None:
    try:
        own: dict[str, Any] = object.__getattribute__(instance, "__dict__")
    except AttributeError:
        return None
    return own
