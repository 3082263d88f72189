"""`flyte-elastic run` against torchrun's own parser."""

import pytest
from kube import cli
from torch.distributed import run as torchrun

from flytekitplugins_elastic.launcher import flags, job

THEIRS = [action for action in torchrun.get_args_parser()._actions if action.option_strings and action.dest != "help"]
SAMPLES = {
    "nnodes": ("2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:1"),
    "nproc_per_node": ("3",),
    "rdzv_backend": ("c10d", "--nnodes=2"),
    "rdzv_endpoint": ("127.0.0.1:1", "--nnodes=2"),
    "rdzv_id": ("name",),
    "rdzv_conf": ("join_timeout=7", "--nnodes=2"),
    "standalone": (None, "--nnodes=1:2", "--rdzv-backend=c10d"),
    "max_restarts": ("2",),
    "start_method": ("forkserver",),
    "role": ("trainer",),
    "module": (None,),
    "no_python": (None,),
    "run_path": (None, "--no-python"),
    "log_dir": ("logs", "--tee=1"),
    "redirects": ("0:1",),
    "tee": ("2",),
    "local_ranks_filter": ("1",),
    "node_rank": ("1", "--nnodes=2"),
    "master_addr": ("127.0.0.2", "--nnodes=2"),
    "master_port": ("1", "--nnodes=2"),
    "local_addr": ("127.0.0.3", "--nnodes=2"),
    "shutdown_timeout": ("3",),
}
"""For each flag, a value and the other words with which it has an effect."""


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """A script, a module and an executable, all by one name."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setattr(job.uuid, "uuid4", lambda: "same")
    monkeypatch.setattr("tempfile.mkdtemp", lambda prefix, dir: f"{dir}/{prefix}")
    for name in ("train", "train.py"):
        (tmp_path / name).touch(0o755)


def meaning(*words):
    spec, work = job.job_of(flags.parse([*words, "train"]), words)
    environment_aside = vars(spec) | {"env": None}
    return environment_aside, work.prepare().func.__self__


@pytest.mark.parametrize("action", THEIRS, ids=lambda action: action.dest)
def test_each_flag_of_torchrun_is_honoured_or_refused_by_name(action, monkeypatch, capsys):
    name = action.dest.replace("_", "-")
    if name == "monitor-interval":  # An exit is noticed at once, which satisfies any interval.
        assert meaning("--monitor-interval=5") == meaning("--monitor_interval=5") == meaning()
        return
    value, *others = SAMPLES.get(action.dest) or ((None,) if action.nargs == 0 else ("node",))
    for spelling in action.option_strings:
        words = [*others, spelling, *filter(None, [value])]
        if action.dest in SAMPLES:
            assert meaning(*words) != meaning(*others)
        else:
            with pytest.raises(SystemExit, match="2"):
                meaning(*words)
            assert f"--{name} is not supported: " in capsys.readouterr().err
    if action.dest in SAMPLES and type(action).__name__ in ("env", "check_env"):
        expected = meaning(*words)
        monkeypatch.setenv(f"PET_{action.dest.upper()}", value or "1")
        assert meaning(*others) == expected


def test_a_switch_in_a_variable_means_what_it_says(monkeypatch):
    monkeypatch.setenv("PET_MODULE", "false")
    assert flags.parse(["train"]).module is False
    monkeypatch.setenv("PET_MODULE", "never")
    result = cli("run", "train")
    assert (result.exit_code, "PET_MODULE='never' is not valid" in result.stderr) == (2, True)


def test_the_words_after_the_script_are_the_scripts():
    words = ["--nproc_per_node", "2", "train.py", "--nnodes", "9", "-h", "--", "-m"]
    assert flags.parse(words).arguments == torchrun.parse_args(words).training_script_args == words[3:]


def test_trainer_2s_variables_with_a_minimum(monkeypatch):
    for name, value in {"NNODES": 4, "NODE_RANK": 2, "MASTER_ADDR": "job-node-0-0.job", "MASTER_PORT": 29500}.items():
        monkeypatch.setenv(f"PET_{name}", str(value))
    join = meaning("--min-nodes=2")[0]["join"]
    assert (str(join.nodes), join.backend, join.endpoint) == ("2:4", "c10d", "job-node-0-0.job:29500")
    assert (join.number, join.hosts_store, join.fails_over, join.awaits_every_number) == (2, False, True, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--nnodes=3:2 train.py", "the minimum comes first"),
        ("--nnodes=2 --min-nodes=3 train.py", "--min-nodes"),
        ("--nnodes=1:2 train.py", "the static backend has a fixed size"),
        ("--nproc-per-node=xpu train.py", "use a count of 1 or more"),
        ("--tee=4 train.py", "--tee='4' is not valid"),
        ("--nnodes=2 --rdzv-conf=join_timeot=1 train.py", "use 'join_timeout'"),
        ("--nnodes=2 --rdzv-backend=etcd-v3 --rdzv-endpoint=h train.py", "--rdzv-id of its own"),
        ("--nnodes=2 --standalone train.py", "--standalone runs one node"),
        ("-m --no-python train", "leave --no-python out"),
        ("--checkpoint-path= train.py", "use a URI or a folder"),
        ("--nnodes=2 --rdzv-backend=c10d --rdzv-conf=is_host=maybe train.py", "use 1 or 0"),
        ("absent.py", "does not exist"),
        ("-m absent", "cannot be found"),
    ],
)
def test_wrong_usage_exits_with_2(words, message):
    result = cli("run", *words.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
