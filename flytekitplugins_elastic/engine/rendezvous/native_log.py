"""Keeps torch's store from printing a C++ stack for each connection that breaks. The agent says what happened.

torch reads its log level from the environment as it loads, so later only its private variable can change that.
"""

from __future__ import annotations

import ctypes
import os

import torch

_ERROR = 2
_level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), "FLAGS_caffe2_log_level")
_usual, _holders = _level.value, set[object]()


def hide_warnings(holder: object) -> None:
    if "TORCH_CPP_LOG_LEVEL" not in os.environ:
        _holders.add(holder)
        _level.value = max(_usual, _ERROR)


def show_warnings(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _level.value = _usual


os.register_at_fork(after_in_child=lambda: setattr(_level, "value", _usual))
