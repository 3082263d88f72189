"""What flytekit does differently where there is a GPU."""

import torch
from flytekit import task
from flytekit.extras.pytorch import native

from flytekitplugins_elastic import Elastic


def test_tensor_and_module_inputs_arrive_on_the_cpu(monkeypatch):
    @task(task_config=Elastic(nproc_per_node=2))
    def devices(tensors: list[torch.Tensor], module: torch.nn.Module) -> list[str]:
        return [str(each.device) for each in (*tensors, module.weight)]

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # flytekit then asks for GPU 0, which is not there.
    assert devices(tensors=[torch.ones(1)], module=torch.nn.Linear(1, 1)) == ["cpu", "cpu"]
    assert native.torch is torch
