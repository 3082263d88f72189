"""What the first round's workers import is there for the next, unless a program could tell."""

import json
import os
import random

import programs
import pytest

from flytekitplugins_elastic import Elastic, ElasticScript

NOTE = """
import os, time
with open(os.environ["IMPORTS"], "a") as log:
    print(__name__, file=log)
WHERE = os.getpid()
began = time.process_time()
while time.process_time() < began + 0.06:
    pass
"""
LIBRARIES = {
    "plain": "COLOUR = os.environ.get('COLOUR')",
    "base": "COPY = dict(os.environ)",
    "ranked": "import base; RANK = os.environ['RANK']",
    "on_ranked": "import ranked",
    "per_round": "PORT = os.environ['MASTER_PORT']",
    "threaded": "import threading; (THREAD := threading.Thread(target=threading.Event().wait, daemon=True)).start()",
    "on_own_code": "import own_code",
    "dice": """
import copy, random
import numpy as np
FREE = [random.Random(), np.random.default_rng(), np.random.RandomState(), *np.random.default_rng().spawn(1)]
SEEDED = [random.Random(), np.random.RandomState(), np.random.default_rng(2**127 + 1), copy.copy(random.Random(7))]
SEEDED[0].seed(7), SEEDED[1].seed(7)
ROOT = np.random.SeedSequence()
""",
    "pretty": "from rich.console import Console",
    "shuffled": "import random; ORDER = random.sample(range(100), 100)",
    "loaded_dice": "import numpy.random as r; (RNG := r.default_rng()).bit_generator.state = r.PCG64(7).state",
}
HEADER = """
import json, os, signal, sys, time
RANK, ROUND = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])

def end_round(last, **facts):
    import torch.distributed as dist

    ours = {name[:-3] for name in os.listdir(os.environ["SITE"])} & {*sys.modules}
    ahead = sorted(name for name in ours if sys.modules[name].WHERE != os.getpid())
    dist.init_process_group("gloo")
    dist.all_gather_object(seen := [None] * dist.get_world_size(), {"ahead": ahead, **facts})
    if RANK == 0:
        with open(os.environ["ROUNDS"], "a") as log:
            print(json.dumps(seen), file=log)
        if ROUND < last:
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def rounds(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    for name, source in LIBRARIES.items():
        (site / f"{name}.py").write_text(f"{NOTE}\n{source}")
    (tmp_path / "own_code.py").write_text(NOTE)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("SITE", str(site))
    monkeypatch.setenv("IMPORTS", str(tmp_path / "imports"))
    monkeypatch.setenv("ROUNDS", str(tmp_path / "rounds"))

    def run(source, **options):
        path = programs.write(tmp_path / "script.py", source, HEADER)
        ElasticScript("program", script=path, task_config=Elastic(nproc_per_node=2, max_restarts=9, **options))()
        return [json.loads(line) for line in (tmp_path / "rounds").read_text().splitlines()]

    return run


def test_libraries_are_imported_ahead_as_far_as_they_allow(rounds, tmp_path, caplog):
    first, *_, last = rounds("""
        os.environ["COLOUR"] = "red"
        import plain, on_ranked, ranked, per_round, threaded, on_own_code
        assert (plain.COLOUR, ranked.RANK, per_round.PORT) == ("red", str(RANK), os.environ["MASTER_PORT"])
        assert threaded.THREAD.is_alive()
        end_round(3, shared=sys.modules["base"].WHERE, own=ranked.WHERE)
    """)
    assert [rank["ahead"] for rank in first] == [[], []]
    assert [rank["ahead"] for rank in last] == 2 * [["base", "on_ranked", "plain", "ranked"]]
    assert last[0]["shared"] == last[1]["shared"] != last[0]["own"] != last[1]["own"]
    assert (tmp_path / "imports").read_text().split().count("own_code") == 2 * 4
    assert caplog.text.count("threaded starts a thread or runs a parallel operation at import, so each restart") == 1
    assert caplog.text.count("per_round reads MASTER_PORT at import, so each restart") == 1
    assert "new interpreter" not in caplog.text


def test_a_librarys_generators_differ_between_workers_unless_they_were_given_a_seed(rounds):
    seen = rounds("""
        import dice, loaded_dice, numpy, sympy.core.random
        free = [*dice.FREE, numpy.random.default_rng(dice.ROOT), *dice.FREE[1].spawn(1), sympy.core.random]
        seeded = [*dice.SEEDED, loaded_dice.RNG]
        end_round(3, free=[each.random() for each in free], seeded=[each.random() for each in seeded])
    """)
    workers = [worker for ranks in seen for worker in ranks]
    assert workers[-1]["ahead"] == ["dice"]
    assert len({number for worker in workers for number in worker["free"]}) == 8 * 7
    assert all(worker["seeded"] == workers[0]["seeded"] for worker in workers)


SEEDS_FIRST = """
    import random
    random.seed(0)
    import {library}
    draw = random.random()
    import shuffled
    end_round(2, draws=[draw, shuffled.ORDER], was_loaded=WAS_LOADED)
"""


@pytest.mark.parametrize("library", ["pretty", pytest.param("lightning", marks=[pytest.mark.long, pytest.mark.cold])])
def test_a_program_that_seeds_before_it_imports_rich_draws_as_in_a_new_interpreter(rounds, tmp_path, library):
    """On the command line, where no front end has imported rich before."""
    header = f"{HEADER}\nWAS_LOADED = {library!r} in sys.modules\n"
    script = programs.write(tmp_path / "script.py", SEEDS_FIRST.format(library=library), header)
    env = {"PYTHONPATH": f"{os.environ['SITE']}{os.pathsep}{os.environ['PYTHONPATH']}"}
    log = programs.run("flyte-elastic", "run", "--max-restarts=2", str(script), env=env)
    (first,), *_, (last,) = map(json.loads, (tmp_path / "rounds").read_text().splitlines())
    assert (first["was_loaded"], last["was_loaded"]) == (False, True), log
    assert first["draws"] == last["draws"]
    assert first["draws"][0] != random.Random(0).random(), "rich no longer draws at import"
    assert "shuffled seeds or draws random numbers at import" in log


@pytest.mark.long
def test_a_worker_that_starts_over_draws_as_a_forked_one(rounds):
    seen = rounds("""
        import random
        if ROUND == 0:
            os.environ["OMP_NUM_THREADS"] = "2"
        random.seed(0)
        import torch, pretty
        end_round(1, draw=random.random())
    """)
    assert len({worker["draw"] for ranks in seen for worker in ranks}) == 1


def test_a_variable_that_differs_between_ranks_reaches_the_library(rounds, caplog):
    *_, last = rounds("""
        os.environ["COLOUR"] = f"colour {RANK}"
        import base, plain
        assert plain.COLOUR == f"colour {RANK}"
        end_round(3)
    """)
    assert [rank["ahead"] for rank in last] == 2 * [["base"]]
    assert caplog.text.count("rank 1 sets COLOUR before it imports plain") == 1


def test_a_script_that_starts_cold_restarts_warm(rounds, caplog):
    *_, last = rounds("""
        was_loaded = "torch" in sys.modules
        os.environ["OMP_NUM_THREADS"] = "2"
        import torch, base
        end_round(2, threads=torch.get_num_threads(), was_loaded=was_loaded)
    """)
    assert last == 2 * [{"ahead": ["base"], "threads": 2, "was_loaded": True}]
    assert caplog.text.count("sets OMP_NUM_THREADS before it imports torch") == 1


@pytest.mark.long
def test_a_variable_that_comes_after_the_process_group_costs_a_round_and_no_restart(rounds, caplog):
    first, last = rounds("""
        import torch.distributed as dist
        dist.init_process_group("gloo")
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import torch._dynamo
        dist.barrier()
        dist.destroy_process_group()
        end_round(1, is_disabled=torch._dynamo.config.disable)
    """)
    assert (first[0]["is_disabled"], last[0]["is_disabled"]) == (True, True)
    assert caplog.text.count("before it imports torch._dynamo, which was imported ahead: starting all workers") == 1


def test_a_killed_branch_is_made_again(rounds):
    *_, last = rounds("""
        import base
        if ROUND == 1 and RANK == 0 and base.WHERE != os.getpid():
            os.kill(base.WHERE, signal.SIGKILL)
        end_round(4)
    """)
    assert [rank["ahead"] for rank in last] == 2 * [["base"]]


def test_a_node_whose_rank_changes_keeps_what_is_shared(rounds, tmp_path, monkeypatch):
    monkeypatch.setenv("FLYTE_ELASTIC_LOCAL_NODES", "3")
    source = """
        import ranked
        assert ranked.RANK == str(RANK)
        if ROUND == 1 and RANK == 2 and os.environ["WORLD_SIZE"] == "6" and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)
            time.sleep(1000)
        end_round(1)
    """
    monkeypatch.chdir(tmp_path)
    *_, last = rounds(source, nnodes="2:3")
    assert [rank["ahead"] for rank in last[:2]] == 2 * [["base", "ranked"]]
    assert all("base" in rank["ahead"] for rank in last[-2:])


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_imports_that_do_not_load_a_library_do_not_hide_its_variables(rounds, caplog, library):
    rounds(f"""
        import flytekit, flytekitplugins_elastic, secrets
        os.environ["OMP_NUM_THREADS"] = "2"
        import {library}
        end_round(0)
    """)
    assert f"sets OMP_NUM_THREADS before it imports {library}," in caplog.text


@pytest.mark.cold
def test_the_warm_process_leaves_flytekits_lazy_modules_unloaded(rounds):
    (first,) = rounds("end_round(0, loaded=[name for name in ('torch.nn', 'pandas.core') if name in sys.modules])")
    assert first[0]["loaded"] == ["torch.nn"]
