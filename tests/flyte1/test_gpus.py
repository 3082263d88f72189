"""What a CPU can show of the CUDA paths. `make gpu-test` has the rest."""

from types import SimpleNamespace

import torch
from flytekit import task
from flytekit.extras.pytorch import native

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.checkpoint.format.layout import Scratch


def test_tensor_and_module_inputs_arrive_on_the_cpu(monkeypatch):
    @task(task_config=Elastic(nproc_per_node=2))
    def devices(tensors: list[torch.Tensor], module: torch.nn.Module) -> list[str]:
        return [str(each.device) for each in (*tensors, module.weight)]

    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # flytekit then asks for GPU 0, which is not there.
    assert devices(tensors=[torch.ones(1)], module=torch.nn.Linear(1, 1)) == ["cpu", "cpu"]
    assert native.torch is torch


def test_a_failure_to_pin_leaves_no_error_for_the_next_kernel(monkeypatch, capsys):
    last_error = []

    def launch(*_, **__):
        if last_error:
            raise RuntimeError(f"CUDA error {last_error.pop()}")

    runtime = SimpleNamespace(cudaHostRegister=lambda *_: last_error.append(2) or 2)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(torch, "ones", launch)
    Scratch(4096)._pin(torch.device("cuda", 0))
    assert (last_error, "cannot be pinned (CUDA error 2)" in capsys.readouterr().err) == ([], True)
