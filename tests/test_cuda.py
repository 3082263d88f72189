"""The branches that only a GPU takes, as far as a CPU can follow them. CONTRIBUTING.md lists them."""

import ast
import contextlib
import gc
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import msgspec
import programs
import pytest
import torch
from torch.overrides import TorchFunctionMode

from flytekitplugins_elastic import checkpoint, log_metrics, progress
from flytekitplugins_elastic.checkpoint.format import cow
from flytekitplugins_elastic.engine.worker.failures import SetupError
from flytekitplugins_elastic.frameworks import ddp, generators, lightning_strategy, ranks
from flytekitplugins_elastic.progress.counter import ProgressCounter
from flytekitplugins_elastic.system import cuda
from flytekitplugins_elastic.system.memory import memory_file

ROOT = Path(__file__).parents[1]


class Node(TorchFunctionMode):
    """Eight GPUs, for a program that has its tensors on the fourth and has never called `set_device`."""

    def __init__(self):
        super().__init__()
        self.calls, self.current, self.tensors = [], 0, []
        self.pin_status = self.last_error = 0
        self.are_copies_done = False
        self.generators = [torch.tensor([index], dtype=torch.uint8) for index in range(8)]

    def put(self, tensor):
        self.tensors.append(tensor)
        return tensor

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__self__", function).__name__ if function.__name__ == "__get__" else function.__name__
        is_here = [any(each is tensor for tensor in self.tensors) for each in args]
        if name in ("is_cuda", "is_cpu", "device") and is_here[:1] == [True]:
            return torch.device("cuda", 3) if name == "device" else name == "is_cuda"
        if name == "detach" and is_here[0]:
            return self.put(function(*args))
        if name == "copy_" and is_here[1]:
            self.calls.append("copy" if args[2:] == (True,) or kwargs else "blocking copy")
        if name == "ones" and (kwargs or {}).get("device"):
            error, self.last_error = self.last_error, 0
            raise RuntimeError(f"CUDA error {error}")
        return function(*args, **kwargs or {})

    @contextlib.contextmanager
    def device(self, gpu):
        before, self.current = self.current, gpu.index
        yield
        self.current = before

    def register(self, *_):
        self.calls.append(f"pin on {self.current}")
        self.last_error = self.pin_status
        return self.pin_status

    def cudart(self):
        unregister = lambda _: self.calls.append(f"unpin on {self.current}")  # noqa: E731
        return SimpleNamespace(cudaHostRegister=self.register, cudaHostUnregister=unregister)

    def current_stream(self, gpu):
        event = SimpleNamespace(synchronize=lambda: self.calls.append("wait"), query=lambda: self.are_copies_done)
        return SimpleNamespace(record_event=lambda: self.calls.append(f"event on {gpu.index}") or event)


@pytest.fixture
def node(monkeypatch, standalone):
    node = Node()
    for name, stand_in in {
        "is_initialized": lambda: True,
        "device_count": lambda: 8,
        "max_memory_reserved": lambda index: 1 << 30 if index == 3 else 0,
        "synchronize": lambda gpu: node.calls.append(f"synchronize {gpu.index}"),
        "get_rng_state": node.generators.__getitem__,
        "set_rng_state": lambda state, index: node.generators.__setitem__(index, state),
        **{name: getattr(node, name) for name in ("device", "cudart", "current_stream")},
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    with node:
        yield node
    forget_checkpoints()


def forget_checkpoints():
    checkpoint.reset()
    checkpoint.steps()  # A new session takes the place of the old one.
    gc.collect()


def test_a_save_pins_on_the_tensors_gpu_then_copies_and_waits(node):
    checkpoint.save({"a": node.put(torch.rand(100_000)), "b": node.put(torch.rand(3)), "c": torch.rand(3)}, step=0)
    assert node.calls == ["pin on 3", "copy", "copy", "event on 3", "wait"]
    assert checkpoint.load()["a"].equal(node.tensors[0])
    forget_checkpoints()
    assert node.calls[5:] == ["unpin on 3"]


def test_a_save_in_the_background_copies_on_a_side_stream_and_the_optimizer_waits(node, monkeypatch):
    event = SimpleNamespace(synchronize=lambda: node.calls.append("wait for the side"))
    side = SimpleNamespace(wait_event=lambda _: node.calls.append("the side waits"), record_event=lambda: event)
    monkeypatch.setattr(cuda, "_side_stream", lambda gpu: side)
    monkeypatch.setattr(torch.cuda, "stream", lambda _: node.calls.append("on the side") or contextlib.nullcontext())
    weight, count = node.put(torch.rand(1 << 20)), node.put(torch.zeros(()))
    optimizer, weight.grad = torch.optim.SGD([weight]), torch.ones_like(weight)
    for step in range(3):
        node.calls, saved = [], weight.clone()
        checkpoint.save({"weight": weight, "count": count}, step=step, background=True)
        optimizer.step()
    at_once, later = ["copy", "event on 3", "wait"], ["event on 3", "the side waits", "on the side", "copy"]
    assert [call for call in node.calls if "pin" not in call] == [*at_once, *later, "wait for the side"]
    assert checkpoint.load()["weight"].equal(saved)


def test_no_mark_is_trusted_on_a_gpu_while_a_cuda_graph_exists(node, monkeypatch):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", type("CUDAGraph", (), {}))
    weight = node.put(torch.rand(8))
    assert cow.mark(weight)
    graphs = [torch.cuda.CUDAGraph()]
    assert cow.mark(weight) is None
    graphs.clear()
    assert cow.mark(weight)


def test_memory_is_pinned_once_however_a_log_grows(node):
    weights, loss, pins = node.put(torch.rand(300_000)), node.put(torch.rand(())), []
    for step in range(12):
        weights += 1
        own = ranks.pack({"loss": loss})
        checkpoint.save({"weights": weights, "log": "x" * 100_000 * step, "own": own}, step=step, per_rank=loss)
        assert len(checkpoint.load()["log"]) == 100_000 * step
        pins.append(node.calls.count("pin on 3"))
    assert 1 <= pins[3] == pins[-1] <= 3, "once for each of the buffers that saves take turns in"


def test_a_failure_to_pin_leaves_no_error_for_the_next_kernel(node, capsys):
    node.pin_status = 2
    checkpoint.save({"weights": node.put(torch.rand(100_000))}, step=0)
    assert (node.last_error, "cannot be pinned (CUDA error 2)" in capsys.readouterr().err) == (0, True)
    forget_checkpoints()
    assert node.calls == ["pin on 3", "copy", "event on 3", "wait"]


def test_waits_and_collectives_leave_other_gpus_alone(node, monkeypatch):
    cuda.wait_for_kernels()
    assert node.calls == ["synchronize 3"]
    for backend, device in ("nccl", "cuda:3"), ("cpu:gloo,cuda:nccl", "cpu"):
        monkeypatch.setattr(torch.distributed, "get_backend", lambda backend=backend: backend)
        assert str(ranks.device()) == device


def test_a_metric_is_read_only_once_its_copy_is_done(node, monkeypatch):
    with open(memory_file("progress"), "rb") as file:
        counter = ProgressCounter(file.fileno())
    monkeypatch.setattr(progress, "_reporting", (counter, lambda: None))
    log_metrics({"loss": node.put(torch.tensor(0.5))}, step=1)
    assert (node.calls, counter.read(9)) == (["event on 3"], [])
    node.are_copies_done = True
    log_metrics({}, step=2)
    assert counter.read(9) == [("loss", 1, 0.5)]


def test_a_gpus_generator_follows_its_rank_to_another_gpu(node, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    saved = generators.capture()
    monkeypatch.setenv("LOCAL_RANK", "5")
    generators.restore(saved)
    assert node.generators[5].item() == 3
    generators.restore(msgspec.msgpack.encode([*msgspec.msgpack.decode(saved)[:3], b"\x2a"]))  # As once stored.
    assert node.generators[5].item() == 42


def test_only_one_module_calls_cuda():
    def calls_cuda(path):
        calls = (each for each in ast.walk(ast.parse(path.read_text())) if isinstance(each, ast.Call))
        return any(re.search(r"torch\W*\.cuda\.\w+$", ast.unparse(call.func)) for call in calls)

    assert [path.name for path in ROOT.glob("flytekitplugins_elastic/**/*.py") if calls_cuda(path)] == ["cuda.py"]


def test_float32_moments_of_bfloat16_weights_are_not_rounded(standalone):
    from transformers import Adafactor

    def make():
        model = torch.nn.Linear(8, 8).bfloat16()
        return {"model": model, "optimizer": Adafactor(model.parameters(), beta1=0.9)}

    saved, loaded = make(), make()
    saved["model"](torch.rand(8).bfloat16()).sum().backward()
    saved["optimizer"].step()
    checkpoint.save(saved, step=0)
    checkpoint.load(into=loaded)
    torch.testing.assert_close(*(each["optimizer"].state_dict()["state"] for each in (saved, loaded)), rtol=0, atol=0)


def test_a_ddp_hook_with_a_state_of_its_own_is_refused():
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        plain, low_rank = (torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)) for _ in range(2))
        plain.register_comm_hook(None, default_hooks.fp16_compress_hook)
        low_rank.register_comm_hook(powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)
        ddp.prepare(plain)
        with pytest.raises(SetupError, match="PowerSGD"):
            ddp.prepare(low_rank)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("gpus", "workers"), [(8, 8), (8, 2), (1, 1)])
def test_lightning_gives_each_worker_its_own_gpu(monkeypatch, gpus, workers):
    import lightning

    for package in (lightning.pytorch, lightning.fabric):
        monkeypatch.setattr(package.accelerators.cuda, "num_cuda_devices", lambda: gpus)
    variables = {"LOCAL_WORLD_SIZE": workers, "GROUP_WORLD_SIZE": 2, "WORLD_SIZE": 2 * workers, "GROUP_RANK": 1}
    variables |= {"RANK": 2 * workers - 1, "LOCAL_RANK": workers - 1, "FLYTE_ELASTIC_MAX_NODES": 2}
    for name, value in (variables | {"TORCHELASTIC_RUN_ID": "job"}).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(lightning.fabric.utilities.rank_zero_only, "rank", 0)  # The strategy sets it for good.
    trainer = lightning.Trainer(barebones=True)
    lightning_strategy.fit_to_the_job(trainer)
    assert (trainer.world_size, trainer.num_devices, trainer.num_nodes) == (2 * workers, workers, 2)
    assert trainer.strategy.determine_ddp_device_ids() == [workers - 1]


@pytest.mark.trainers
@pytest.mark.timeout(900)
def test_make_gpu_test_on_three_cpu_ranks():
    command = sys.executable, "-m", "acceptance.gpu", "--gib", "0.25"
    output = programs.run(*command, cwd=ROOT, env={"GPU_TEST_DEVICE": "cpu"})
    assert len(re.findall(r"(?m)^ok .*resumed at step \d, with the same weights", output)) == 8
    assert len(re.findall(r"(?m)^ok .*standby .* paused at its first use of checkpoint$", output)) == 3
