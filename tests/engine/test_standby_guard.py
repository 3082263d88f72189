"""What a standby worker may do beside training, without an agent. The cases are in tests/jobs/guarded.py."""

import contextlib
from pathlib import Path

import torch.distributed as dist
from programs import Program, run

GUARDED = Path(__file__).parents[1] / "jobs/guarded.py"


def test_a_standby_pauses_before_each_side_effect_and_goes_on_from_there(tmp_path):
    run(GUARDED, "effects", tmp_path)


def test_a_read_is_stale_only_if_what_it_saw_has_changed(tmp_path):
    run(GUARDED, "reads", tmp_path)


def test_a_standby_takes_no_gpu_memory_that_training_needs():
    run(GUARDED, "gpus")


def test_the_libraries_have_every_name_that_is_guarded():
    run(GUARDED, "names")


def test_no_time_out_runs_while_a_rank_is_paused(tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    with contextlib.ExitStack() as stack:
        ranks = [stack.enter_context(Program(GUARDED, "collectives", tmp_path, env=env | {"RANK": r})) for r in "01"]
        for rank in reversed(ranks):
            rank.finish()
