"""A join and an eviction cost no step, however seldom the job saves."""

from itertools import groupby

import pytest
from seldom_saves import train
from servers import wait_for
from testbed import Job
from trainers import batches_taken


@pytest.mark.parametrize("library", ["own loop", "lightning", pytest.param("transformers", marks=pytest.mark.long)])
def test_a_join_and_an_eviction_repeat_no_step(tmp_path, network, request, library):
    def rounds():
        """Rank 0's steps in each."""
        own = (batch for batch in batches_taken(tmp_path) if batch[2] == 0)
        return [sorted({step for step, *_ in batches}) for _, batches in groupby(own, key=lambda batch: batch[1])]

    def train_in_round(number):
        wait_for(lambda: len(steps := rounds()) == number and len(steps[-1]) > 3, job.logs)

    (tmp_path / "batches").touch()
    base = request.getfixturevalue("base") if library == "transformers" else ""
    inputs = {"folder": str(tmp_path), "library": library, "base": base}
    env = {"OMP_NUM_THREADS": "1", "FLYTE_ELASTIC_GRACE_SECONDS": "300"}  # A wait for a deadline outlasts the test.
    with Job.of_task(train, inputs, tmp_path / "job", network, env) as job:
        job.start(0)
        train_in_round(1)
        job.start(1)
        train_in_round(2)
        job.pods[1].terminate()
        train_in_round(3)
        assert job.pods[1].wait() == 143
    steps = [step for each in rounds() for step in each]
    assert steps == list(range(len(steps)))
