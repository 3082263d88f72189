"""TRL's SFT and then its DPO, which starts from SFT's weights and has them as its reference."""

import copy
import json
import os
import signal
import tempfile
import time
from pathlib import Path

from flytekit import task
from trainers import digest

from flytekitplugins_elastic import Elastic, checkpoint, resumable

WORDS = [f"w{number}" for number in range(100)]


def text(index):
    return " ".join(WORDS[1 + index : 3 + index + index % 3])


def sft_then_dpo(prepare, strike, base, between=lambda: None):
    """`strike` sees each step's run and number."""
    import datasets
    import tokenizers
    import transformers
    import trl

    class Strike(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            strike(args.run_name, state.global_step)

    def train(trainer):
        output = prepare(trainer).train()
        timed = ("train_runtime", "train_samples_per_second", "train_steps_per_second")
        logs = [{key: entry[key] for key in entry if key not in timed} for entry in trainer.state.log_history]
        return {"weights": digest(model), "steps": output.global_step, "loss": output.training_loss, "logs": logs}

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")
    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel.from_pretrained(base)
    settings = {"output_dir": tempfile.mkdtemp(dir=base), "max_steps": 5, "logging_steps": 2, "learning_rate": 0.01}
    settings |= {"per_device_train_batch_size": 2, "save_strategy": "no", "use_cpu": True, "bf16": False}
    settings |= {"disable_tqdm": True, "max_length": 8}
    shared = {"processing_class": tokenizer, "callbacks": [Strike()]}

    texts = datasets.Dataset.from_list([{"text": text(i)} for i in range(12)])
    sft = train(trl.SFTTrainer(model, trl.SFTConfig(run_name="sft", **settings), train_dataset=texts, **shared))
    between()
    rows = [{"prompt": "w9", "chosen": f" {text(i)}", "rejected": f" {text(i + 20)}"} for i in range(12)]
    config = trl.DPOConfig(run_name="dpo", sync_ref_model=True, ref_model_sync_steps=2, **settings)
    dpo = trl.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=datasets.Dataset.from_list(rows), **shared)
    return {"sft": sft, "dpo": train(dpo)}


@task(task_config=Elastic())
def align(folder: str, base: str) -> str:
    """A file `kill-RUN-STEP-RANK` scripts one kill, and `hold-RUN-STEP` keeps the job from going further."""
    here, rank, state = Path(folder), os.environ["RANK"], {"rank": None}

    def strike(run, step):
        while (here / f"hold-{run}-{step}").exists():
            (here / f"held-{rank}").touch()
            time.sleep(0.02)
        if (kill := here / f"kill-{run}-{step}-{rank}").exists():
            kill.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        with open(here / "steps", "a") as log:
            print(f"{run}-{step}-{rank}", file=log)

    def between():
        state["uri"] = checkpoint.persist("after SFT")
        if not checkpoint.load():
            checkpoint.save({"is_scored": True}, step=0, per_rank=rank)
            (here / f"scored-{time.time_ns()}").touch()
        assert checkpoint.load_per_rank() == rank

    def prepare(trainer):
        return resumable(trainer, name=trainer.args.run_name, every=1)

    result = sft_then_dpo(prepare, strike, base, between)
    kept = checkpoint.load(source=state["uri"], into={"resumable": None})["resumable"]
    return json.dumps(result | {"persisted": [kept["kind"], kept["step"]]})
