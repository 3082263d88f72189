"""Values that hold no others and that JSON has no form for. Each becomes a tag and some plain arguments."""

from __future__ import annotations

import ast
import datetime as dt
from collections.abc import Callable
from pathlib import PosixPath, PurePosixPath, PureWindowsPath
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
import torch

from .classes import UnsupportedError

_FLOATS = {np.dtype(name): getattr(torch, name) for name in ("float16", "float32", "float64")}
_MICROSECOND = dt.timedelta(microseconds=1)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _hex_of(text: str) -> str:
    """JSON would join two lone surrogates into one character."""
    return text.encode(errors="surrogatepass").hex()


def _text_of(digits: str) -> str:
    return bytes.fromhex(digits).decode(errors="surrogatepass")


def _zone_parts(zone: dt.tzinfo | None) -> Any:
    if type(zone) is dt.timezone:
        return [zone.utcoffset(None) // _MICROSECOND, zone.tzname(None)]
    if type(zone) is ZoneInfo and zone.key:
        return zone.key
    if zone is not None:
        raise UnsupportedError(f"a time in a {type(zone).__qualname__}, not a datetime.timezone or a named ZoneInfo")
    return None


def _zone(parts: Any) -> dt.tzinfo | None:
    if not isinstance(parts, list):
        return ZoneInfo(parts) if parts else None
    unnamed = dt.timezone(parts[0] * _MICROSECOND)
    return unnamed if unnamed.tzname(None) == parts[1] else dt.timezone(parts[0] * _MICROSECOND, parts[1])


def _clock(kind: Any) -> tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]:
    return (
        kind,
        lambda value: [value.replace(tzinfo=None).isoformat(), _zone_parts(value.tzinfo), value.fold],
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=_zone(zone), fold=fold),
    )


def _path(kind: type) -> tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]:
    return kind, lambda value: [_hex_of(str(value))], lambda digits: kind(_text_of(digits))


_LEAVES: dict[str, tuple[type, Callable[[Any], list[Any]], Callable[..., Any]]] = {
    "int": (int, lambda value: [hex(value)], lambda digits: int(digits, 16)),
    "str": (str, lambda value: [_hex_of(value)], _text_of),
    "complex": (complex, lambda value: [value.real, value.imag], complex),
    "range": (range, lambda r: [hex(n) for n in (r.start, r.stop, r.step)], lambda *a: range(*(int(n, 16) for n in a))),
    "date": (dt.date, lambda value: [value.isoformat()], dt.date.fromisoformat),
    "time": _clock(dt.time),
    "datetime": _clock(dt.datetime),
    "timedelta": (dt.timedelta, lambda value: [value.days, value.seconds, value.microseconds], dt.timedelta),
    "path": _path(PosixPath),
    "posix_path": _path(PurePosixPath),
    "windows_path": _path(PureWindowsPath),
    "dtype": (torch.dtype, lambda value: [str(value)], dtype_named),
    "device": (torch.device, lambda value: [str(value)], torch.device),
    # An array would drop the NULs at their end.
    "numpy_str": (np.str_, lambda value: [_hex_of(str.__str__(value))], lambda digits: np.str_(_text_of(digits))),
    "numpy_bytes": (np.bytes_, lambda value: [value.hex()], lambda digits: np.bytes_(bytes.fromhex(digits))),
}
ENCODERS = {kind: (tag, encode) for tag, (kind, encode, _) in _LEAVES.items()}
DECODERS = {tag: decode for tag, (_, _, decode) in _LEAVES.items()}


def bytes_of(array: np.ndarray[Any, Any]) -> torch.Tensor:
    """Floats stay floats, so that their NaNs can be found."""
    if not array.nbytes:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    data = torch.from_numpy(np.require(array, requirements=["C", "W"]).reshape(-1).view(np.uint8))
    return data.view(_FLOATS.get(array.dtype, torch.uint8))


def array_from(description: str, shape: list[int], data: torch.Tensor) -> np.ndarray[Any, Any]:
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject:
        raise UnsupportedError("an array of Python objects")
    return np.ndarray(shape, dtype, data.view(torch.uint8).numpy()) if data.numel() else np.zeros(shape, dtype)


def sparse_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.layout is torch.sparse_coo:
        tensor = tensor.coalesce()
        return [tensor.indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


SPARSE_LAYOUTS = {str(layout): layout for layout in vars(torch).values() if type(layout) is torch.layout}
SPARSE_LAYOUTS = {name: layout for name, layout in SPARSE_LAYOUTS.items() if "sparse" in name}


def sparse_from(layout: str, shape: list[int], parts: list[Any]) -> torch.Tensor:
    """Checked, since indices that are out of range would reach outside the tensor's memory."""
    if SPARSE_LAYOUTS[layout] is torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=True, check_invariants=True)
    compressed, plain, values = parts
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=SPARSE_LAYOUTS[layout], check_invariants=True
    )
