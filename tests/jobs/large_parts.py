"""Parts of a checkpoint that are too large to travel inside a commit, and faults in the middle of their copy."""

import torch

from flytekitplugins_elastic.checkpoint.format.messages import SMALL_PART


def filled(value):
    return [torch.full((SMALL_PART // 4,), value) for _ in range(2)]


def assert_filled(tensors, value):
    assert all(map(torch.equal, tensors, filled(value))), f"the checkpoint of {value} is torn or mixed up"


class MidSave(torch.overrides.TorchFunctionMode):
    """Calls `strike` once `save` has copied its first tensor."""

    def __init__(self, strike):
        super().__init__()
        self._strike = strike

    def __torch_function__(self, function, _, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.copy_:
            self._strike()
        return result
