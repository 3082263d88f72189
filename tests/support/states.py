"""A state with one of everything, and an exact comparison."""

from argparse import Namespace
from collections import Counter, deque
from dataclasses import is_dataclass

import numpy as np
import torch


def everything():
    tied = torch.arange(6.0).reshape(2, 3)
    layer = torch.nn.BatchNorm1d(2)
    return {
        "model": layer.state_dict(),
        "tied": [tied, tied],
        "views": (tied.t(), tied[:, 1], torch.ones(1).expand(3), torch.tensor([1j]).conj()),
        "small": [torch.empty(0, 3), torch.tensor(7), torch.tensor([1.5], dtype=torch.bfloat16)],
        "arrays": [
            np.arange(6).reshape(2, 3).T,
            np.array(["a", "bc"]),
            np.array([(1, 2.5)], dtype=[("n", ">i2"), ("x", "f4")]),
            np.array("2026-01-01", dtype="datetime64[D]"),
            np.empty((0, 2)),
            np.float32(0.5),
        ],
        "plain": [None, True, 2**100, -0.0, float("inf"), "é\n", 1 + 2j, b"", b"\x00\xff", {3}],
        "torch": [torch.Size([1, 2]), torch.float16, torch.device("cpu")],
        "keys": {1: "int", (2, "x"): "tuple", None: "none"},
        "milestones": Counter({30: 1, 80: 2}),
    }


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, np.ndarray):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, dict):
        assert_same(list(actual), list(expected))
        assert getattr(actual, "_metadata", None) == getattr(expected, "_metadata", None)
        assert_same(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple | deque):
        assert getattr(actual, "maxlen", None) == getattr(expected, "maxlen", None)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, Namespace) or is_dataclass(expected):
        for name in getattr(expected, "__slots__", None) or vars(expected):
            assert_same(getattr(actual, name), getattr(expected, name))
    elif isinstance(expected, set | frozenset | int):
        assert actual == expected
    else:
        assert repr(actual) == repr(expected)
