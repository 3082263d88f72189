"""One case on real pods for each row of the fault table. Starting a pod is dear, so a job meets several faults.

The simulator has the permutations of timing, on both stores.
"""

import os
import signal
import socket
import time

import pytest

ON_ETCD = pytest.mark.parametrize("backend", ["etcd-v3"], indirect=True)


@ON_ETCD
def test_ranks_that_finish_apart_and_an_output_that_is_slow_to_store(new_job):
    # Every time-out is far shorter than the waits, as 10 minutes are longer than the defaults.
    script, job = new_job(2, rdzv={"close_timeout": 1, "keep_alive_interval": 0.5, "keep_alive_max_attempt": 8})
    (script.folder / "hold-output").touch()
    job.start(2, 10)
    first, second = script.next_round().pods
    assert (first < second, second) == (True, 10)
    script.order(0, "idle")
    script.wait_for_events("idle", 2)
    script.order(1, "return")
    job.pods[second].wait_for_line("waiting: other nodes are still working")
    script.order(0, "return")
    job.pods[second].wait_for_line("waiting: another node is storing the job's result")
    assert not job.has_ended
    (script.folder / "hold-output").unlink()
    assert job.finish().text == "hello from 2"
    assert [pod.wait() for pod in job.all_pods] == [0, 0]
    assert len(script.events("storing")) == 1

    job.start(1)  # One that starts after the end.
    assert job.pods[1].wait() == 0
    assert job.stored_files == ["outputs.pb"]


@pytest.mark.parametrize(
    ("backend", "order", "env"),
    [
        ("c10d", "raise", {}),
        pytest.param("etcd-v3", "raise recoverable", {"_F_DES": "Earliest"}, marks=pytest.mark.long),
    ],
    indirect=["backend"],
)
def test_a_failure_spends_one_restart_until_they_run_out(new_job, order, env, flyte):
    script, job = new_job(2, nproc_per_node=2, max_restarts=1, env=env)
    job.start()
    assert script.next_round().pods == [0, 0, 1, 1]
    script.order(0, "idle")  # With no collective pending, only the agents can spread the news.
    script.wait_for_events("idle", 4)
    script.order(3, "raise")
    assert script.next_round().restarts == 1

    script.order(2, order)
    ordered = time.time()
    verdict = job.finish()
    assert max(pod.ended_at for pod in job.all_pods) - ordered < 30, "it must not wait for a time-out"
    assert len(verdict.files) == 1
    assert verdict.files[0].startswith("error-" if env and flyte == 1 else "error.pb")
    assert "rank 2 on job-worker-1 raised" in verdict.error.message
    assert ("worth another try" if env else "Error: the real cause") in verdict.error.message
    assert "closed" not in verdict.error.message
    assert verdict.recoverable == bool(env)
    assert flyte == 2 or ordered < verdict.error.timestamp.ToNanoseconds() / 1e9 < time.time()


def test_pods_are_killed_evicted_and_replaced(new_job):
    script, job = new_job("1:3")
    job.start()
    assert script.next_round().pods == [0, 1, 2]
    job.start(3)
    job.pods[3].wait_for_line("standing by")

    job.pods[1].kill()
    assert script.next_round().pods == [0, 2, 3]
    script.order(1, "stall in a save")
    script.wait_for_events("stalled")
    job.pods[2].kill()
    assert script.next_round().pods == [0, 3]

    script.order(0, "idle")  # So that no worker is in a collective, where Python runs no handler.
    script.wait_for_events("idle", 2)
    job.pods[3].terminate()
    time.sleep(0.05)  # As a queue that pre-empts a job signals its pods.
    job.pods[0].terminate()
    assert [job.pods[number].wait() for number in (0, 3)] == [143, 143]
    assert sorted(event["pod"] for event in script.events("graceful")) == ["job-worker-0", "job-worker-3"]
    assert job.stored_files == []

    job.start(0, 1, 2)
    assert script.next_round().pods == [0, 1, 2]
    assert (script.round.restarts, script.round.resumed_at > 4) == (0, True)
    assert script.finish().text == "hello from 3"


@ON_ETCD
def test_a_silent_pod_is_left_behind_and_rejoins(new_job):
    script, job = new_job("1:2")
    job.start()
    script.next_round()
    silent = job.pods[1]
    for fall_silent, come_back in [
        (lambda: silent.signal_all(signal.SIGSTOP), lambda: silent.signal_all(signal.SIGCONT)),
        (lambda: job.network.set_link(silent.name, up=False), lambda: job.network.set_link(silent.name, up=True)),
    ]:
        fall_silent()
        assert script.next_round().pods == [0]
        come_back()
        assert script.next_round().pods == [0, 1]
    assert script.round.restarts == 0
    assert script.finish().text == "hello from 2"


def test_too_few_pods_wait_and_then_fail_recoverably(new_job):
    script, job = new_job(2, rdzv={"join_timeout": 20})
    job.start()
    script.next_round()
    job.pods[1].kill()
    job.pods[0].wait_for_line("1 of at least 2 nodes are ready; missing: worker-1")
    verdict = job.finish()
    assert verdict.recoverable
    assert "join_timeout=20 s" in verdict.error.message
    assert "worker-1" in verdict.error.message


@ON_ETCD
def test_a_writer_that_was_replaced_stores_nothing(new_job):
    script, job = new_job("1:2")
    (script.folder / "hold-output").touch()
    job.start()
    script.next_round()
    script.order(0, "finish")
    script.wait_for_events("storing")
    job.pods[0].signal_all(signal.SIGSTOP)
    assert script.next_round().pods == [1]
    (script.folder / "hold-output").unlink()
    job.pods[0].signal_all(signal.SIGCONT)
    assert job.pods[0].wait() == 1
    assert job.stored_files == []
    assert script.finish().text == "hello from 1"


@pytest.mark.also_on_flyte2
def test_one_pod_cannot_convert_its_inputs(new_job):
    script, job = new_job("1:2")
    (script.folder / "bad-input-job-worker-0").touch()
    job.start()
    assert script.next_round().pods == [1]
    job.pods[0].wait_for_line("the input is unreadable")
    assert script.finish().text == "hello from 1"
    assert [pod.wait() for pod in job.all_pods] == [0, 0]


@ON_ETCD
def test_a_job_in_which_no_pod_can_start_says_why(new_job, flyte):
    script, job = new_job(2)
    for number in range(2):
        (script.folder / f"bad-input-job-worker-{number}").touch()
    job.start()
    verdict = job.finish()
    assert "the input is unreadable" in verdict.error.message
    assert verdict.recoverable == (flyte == 2)


def test_a_job_that_never_finds_a_host_says_so(new_job):
    _, job = new_job(3, rdzv={"join_timeout": 3, "keep_alive_interval": 60})
    job.start(1, 2)
    verdict = job.finish()
    assert verdict.recoverable
    assert "cannot reach the store at" in verdict.error.message


def test_a_pod_that_is_cut_off_writes_nothing(new_job):
    secret = {"FLYTE_ELASTIC_SECRET": "which needs no shared folder"}
    script, job = new_job("1:2", rdzv={"join_timeout": 15, "last_call_timeout": 0.5}, env=secret)
    job.start(0)
    assert script.next_round().pods == [0]  # After the last call.
    # A folder is reached with no link, so this pod gets one of its own. It must not take the job over there.
    job.start(1, env={"FLYTE_ELASTIC_SHARED_FOLDER": str(script.folder / "not-shared")})
    script.next_round()
    job.network.set_link("job-worker-1", up=False)
    script.next_round()
    assert job.pods[1].wait() == 1
    assert script.finish().text == "hello from 1"


def test_strays_and_other_attempts_disturb_nothing(new_job):
    script, job = new_job("1:2", rdzv={"last_call_timeout": 0})
    job.start(0)
    script.next_round()
    host = script.round.store.rpartition(":")[0]
    for port in (job.env["PET_RDZV_ENDPOINT"].rpartition(":")[2], script.round.store.rpartition(":")[2]):
        for noise in (b"GET / HTTP/1.1\r\n\r\n", os.urandom(4096), b""):
            with socket.create_connection((host, int(port))) as stray:
                stray.sendall(noise)
    endpoint = {"PET_RDZV_ENDPOINT": job.env["PET_RDZV_ENDPOINT"]}
    _, other = new_job(2, name="other", env=endpoint, rdzv={"keep_alive_interval": 60})
    other.start(1)
    other.pods[1].wait_for_line("belongs to another job or attempt")
    assert script.finish().text == "hello from 1"


def test_without_the_operator_it_fails_at_once(new_job):
    _, job = new_job(2)
    job.start(0, env={name: None for name in job.env if name.startswith("PET_")})
    assert "`pytorch` task plugin is not enabled" in job.finish().error.message


@pytest.mark.parametrize("backend", ["static"], indirect=True)
class TestStatic:
    def test_it_waits_for_the_whole_gang_and_takes_ranks_as_given(self, new_job):
        script, job = new_job(2)
        host, _, port = job.network.endpoint("job-worker-1").rpartition(":")
        launcher = {"PET_MASTER_ADDR": host, "PET_MASTER_PORT": port, "PET_RDZV_ENDPOINT": None}
        job.start(1, env=launcher | {"PET_NODE_RANK": "0"})
        job.pods[1].wait_for_line("missing: node rank 1")
        assert "round" not in job.pods[1].output
        job.start(0, env=launcher | {"PET_NODE_RANK": "1"})
        assert script.next_round().pods == [1, 0]
        assert script.finish().text == "hello from 2"

    @pytest.mark.long
    def test_a_duplicate_rank_is_an_error(self, new_job):
        _, job = new_job(2)
        job.start(env={"PET_NODE_RANK": "0"})
        assert "both have node rank 0" in job.finish().error.message
