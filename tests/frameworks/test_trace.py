"""Each resume is checked as it happens, and the log and the report say how that came out."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
import trainers
from flytekit import task

from flytekitplugins_elastic import Elastic, resumable
from flytekitplugins_elastic.engine.protocol.events import Event
from flytekitplugins_elastic.frameworks.trace import digest_of
from flytekitplugins_elastic.report import page
from flytekitplugins_elastic.report.curves import Curves
from flytekitplugins_elastic.report.timeline import Timeline


@task(task_config=Elastic(nproc_per_node=2, max_restarts=4, start_method="fork"))
def forgets_in_turn() -> None:
    """Every round ends two steps after a save. Each of the last three does one thing otherwise, in step 2 of those."""
    import lightning

    restarts, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])

    class Forgets(lightning.Callback):
        def on_train_batch_end(self, trainer, module, outputs, batch, index):
            if trainer.global_step == 3 * restarts + 1 and restarts > 1:
                if restarts == 2 and rank == 1:
                    torch.rand(1)
                elif restarts == 3:
                    trainer.optimizers[0].param_groups[0]["lr"] /= 2
                elif restarts == 4:
                    module.spare.requires_grad_(True)
            if trainer.global_step == 3 * restarts + 5 and restarts < 4:
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL) if rank else signal.pause()

        def setup(self, trainer, module, stage):
            module.spare = torch.nn.Parameter(torch.zeros(1), requires_grad=False)

    options = {"size": 72, "variant": "small", "max_epochs": 1, "accumulate_grad_batches": 1, "callbacks": [Forgets()]}
    trainers.with_lightning(lambda trainer: resumable(trainer, every=3), lambda *_: None, **options)


@pytest.mark.filterwarnings("ignore")
def test_a_resume_is_verified_or_the_step_that_differs_is_named(capfd):
    import lightning  # noqa: F401  The workers are forks.

    forgets_in_turn()
    log = capfd.readouterr().err
    lines = Path(log.rpartition("Details: ")[2].split()[0]).read_bytes().splitlines()
    timeline = Timeline([Event.from_line(line) for line in lines], now=0)
    verdicts = [
        "the resume is verified: steps 4 to 5 had the same batches, learning rates and trained parameters",
        "the resume is not exact: on rank 1, step 8 differs from the first time in its batch",
        "the resume is not exact: on rank 0, step 11 differs from the first time in its learning rates",
        "the resume is not exact: on rank 0, step 14 differs from the first time in the parameters that train",
    ]
    assert [event.text for event in timeline.checks] == verdicts
    assert all(verdict in log and verdict in page.render(timeline, Curves()) for verdict in verdicts)


def test_batches_of_every_shape_have_a_digest_that_tells_them_apart():
    def batches(seed):
        images = torch.rand(8, 3, 64, 64, generator=torch.Generator().manual_seed(seed))
        tensors = images, images.bfloat16(), images.permute(0, 2, 3, 1), images[0, 0, 0].requires_grad_()
        return [*tensors, {"x": [images[:1]], "y": None}, (np.arange(3) + seed, object()), [f"text {seed}"]]

    first, again, other = ([digest_of(batch) for batch in batches(seed)] for seed in (0, 0, 1))
    assert first == again
    assert not set(first) & set(other)


def test_a_batch_on_a_gpu_is_not_read():
    from torch._subclasses.fake_tensor import FakeTensorMode

    with FakeTensorMode():  # Its tensors have no values to read.
        batch = torch.empty(2, 3, device="cuda")
    assert digest_of([batch, 1]) != digest_of([batch, 2])
