"""The manual: its code runs, its links lead somewhere, and the names and messages in it are the source's."""

import ast
import dataclasses
import filecmp
import os
import re
import shlex
import shutil
from pathlib import Path

import programs
import pytest

import flytekitplugins_elastic
from flytekitplugins_elastic import checkpoint, config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.stem}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
}


ON_THIS_MACHINE = {
    'nproc_per_node="gpu"': "nproc_per_node=1",
    'torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))': 'assert os.environ["LOCAL_RANK"] == "0"',
    '"nccl"': '"gloo"',
    "max_steps=10_000": "max_steps=2, use_cpu=True",
    "s3://runs/": "runs/",
}
CALL_EACH_TASK = """
if __name__ == "__main__":
    from flytekit.core.base_task import Task

    inputs = {"name": "small", "lines": ["Some words", "and some more"], "epochs": 1}
    inputs |= {"run_id": "a", "experiment_id": "0"}
    for each in [value for value in globals().values() if isinstance(value, Task)]:
        each(**{name: inputs[name] for name in each.python_interface.inputs})
"""


def block(name):
    return pytest.param(name, marks=[pytest.mark.trainers] * bool(re.search("transformers|lightning", BLOCKS[name])))


@pytest.mark.parametrize("name", [block(name) for name in BLOCKS if name != "README-0"])
def test_code_in_the_docs(name, tmp_path):
    """A block that is written for a cluster calls nothing, so it gets CPUs, a folder and a caller."""
    shutil.copytree(ROOT / "examples/scripts", tmp_path / "scripts")
    if "__main__" not in (code := BLOCKS[name]):
        for there, here in ON_THIS_MACHINE.items():
            code = code.replace(there, here)
        code += CALL_EACH_TASK
    if "from_pretrained" in code:
        small_model(tmp_path / "small")
    output = programs.run(programs.write(tmp_path / "wf.py", code, ""), cwd=tmp_path, env={"DO_NOT_TRACK": "true"})
    assert "round 1 starts" in output or "Elastic(" not in code, output


KILL_ONCE = """
import os, signal, transformers
from acceptance.gpu_jobs import take_the_branches_of_gpus

def step(trainer, *args, take=transformers.Trainer.training_step):
    assert args[0].device_ids and not args[0].find_unused_parameters
    if trainer.state.global_step == 6 and os.environ["RANK"] == "1" and os.path.exists("kill"):
        os.remove("kill")
        os.kill(os.getpid(), signal.SIGKILL)
    return take(trainer, *args)

take_the_branches_of_gpus()
transformers.Trainer.training_step = step
"""


def small_model(folder, **options):
    import tokenizers
    import transformers

    words = tokenizers.ByteLevelBPETokenizer()
    words.train([str(ROOT / "LICENSE")], vocab_size=300, special_tokens=["<|endoftext|>"])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<|endoftext|>").save_pretrained(folder)
    shape = transformers.GPT2Config(vocab_size=300, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    shape.update(options)
    transformers.GPT2LMHeadModel(shape).save_pretrained(folder)


def model_file(output):
    return Path(re.findall(r"(?m)^(?:file://)?(/\S+)$", output)[-1], "model.safetensors")


def fine_tune(folder, code=BLOCKS["README-0"], **env):
    """Gives the output, and the model's file."""
    shutil.copy(ROOT / "LICENSE", folder)
    output = programs.run(programs.write(folder / "workflow.py", code, ""), cwd=folder, env=env)
    return output, model_file(output)


WAIT_FOR_A_CHANGE = """
import os, time, transformers

def step(trainer, *args, take=transformers.Trainer.training_step):
    done, size = trainer.state.global_step, os.environ["GROUP_WORLD_SIZE"]
    if (done, size) == (7, "2"):
        open("has grown", "w").close()
    if (done, size) == (7, "2") or (done == 3 and size == "1" and not os.path.exists("has grown")):
        print(f"{size} wait after {done} steps")
        time.sleep(1000)
    return take(trainer, *args)

transformers.Trainer.training_step = step
"""


def test_the_readmes_fine_tune_goes_on_while_a_node_comes_and_goes(tmp_path):
    """Without the mark `trainers`, so that the plugin has all of Transformers to import ahead."""
    from safetensors.torch import load_file

    # A folder of that name comes before the hub's model. Dropout's draws would depend on the number of nodes.
    small_model(folder := tmp_path / "distilbert/distilgpt2", attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)
    code = BLOCKS["README-0"].replace('"1:4"', '"1:2"')  # A full job waits for no last call.
    before, expected = load_file(folder / "model.safetensors"), load_file(fine_tune(tmp_path, code)[1])
    assert before.keys() == expected.keys()

    code = WAIT_FOR_A_CHANGE + code
    with programs.Program(programs.write(tmp_path / "workflow.py", code, ""), cwd=tmp_path) as first:
        *variables, _, script = shlex.split(first.read_until("to add a node, run: ").partition("run: ")[2])
        first.read_until("1 wait after 3 steps")
        with programs.Program(script, env=dict(each.split("=", 1) for each in variables), cwd=tmp_path):
            first.read_until("2 wait after 7 steps")
        output = first.finish()
    assert re.search(r"(?s)2 workers on 2 nodes.*resuming from step [1-3].*is gone.*resuming from step [1-7]", output)
    name = "transformer.wte.weight"
    learnt, error = expected[name] - before[name], expected[name] - load_file(model_file(output))[name]
    assert error.norm() < learnt.norm() / 1000


@pytest.mark.trainers
@pytest.mark.timeout(900)
@pytest.mark.parametrize("model", ["small", pytest.param("real", marks=pytest.mark.long)])
def test_the_readme_outlives_a_kill_on_three_ranks_set_up_as_on_gpus(tmp_path, model):
    if model == "small":
        small_model(tmp_path / "distilbert/distilgpt2")
    code = KILL_ONCE + BLOCKS["README-0"].replace("max_steps=steps", "max_steps=steps, activation_checkpointing=True")
    env = {"FLYTE_ELASTIC_LOCAL_NODES": "3", "PYTHONPATH": f"{ROOT}:{os.environ['PYTHONPATH']}"}
    _, expected = fine_tune(tmp_path, code, **env)
    (tmp_path / "kill").touch()
    output, actual = fine_tune(tmp_path, code, **env)
    assert re.search(r"(?s)3 workers on 3 nodes.*SIGKILL.*resuming from step [1-6]", output), output
    assert filecmp.cmp(actual, expected, shallow=False)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken, reached = [], set()
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            reached.add(target := (page.parent / file).resolve() if file else page)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, file, anchor))
    assert broken == []
    assert set(PAGES[1:]) - reached == set()


def texts_in(file):
    """Its strings other than docstrings, with `{}` for each value that is put into one."""
    nodes = list(ast.walk(ast.parse(file.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield re.sub(r"%[sdrg]", "{}", node.value)


def test_every_message_in_troubleshooting_is_in_the_source():
    source = "\n".join(text for file in ROOT.glob("flytekitplugins_elastic/**/*.py") for text in texts_in(file))
    cells = re.findall(r"(?m)^\| (`.*?) \|", (ROOT / "docs/troubleshooting.md").read_text())
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert len(messages) > 50
    assert [message for message in messages if re.sub(r"\b(N|PATH)\b", "{}", message) not in source] == []


def test_the_reference_has_every_public_name():
    reference = (ROOT / "docs/api.md").read_text()
    options = [field.name for each in (config.Elastic, config.RunPolicy) for field in dataclasses.fields(each)]
    names = [*flytekitplugins_elastic.__all__, *checkpoint.__all__, *options]
    assert [name for name in names if not re.search(rf"`{name}\b", reference)] == []
