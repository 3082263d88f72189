"""The real job: distilgpt2 in the order of Transformers' run_clm, cut down to steps that two cores can take."""

import json
import os
import sys
import time

import datasets
import torch
import transformers

SETTINGS = json.loads(os.environ["BENCH"])
TOKENS = 8


class Timing(transformers.TrainerCallback):
    is_first = True

    def on_step_end(self, args, state, control, **_) -> None:
        if args.process_index == 0 or self.is_first:
            event = {"time": time.time(), "pid": os.getpid(), "step": state.global_step, "first": self.is_first}
            with open(f"{SETTINGS['folder']}/events", "a") as events:
                print(json.dumps(event | {"rank": args.process_index, "size": args.world_size}), file=events)
        self.is_first = False


def one_short_row(rows: list[dict]) -> dict[str, torch.Tensor]:
    tokens = torch.tensor([row["input_ids"][:TOKENS] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


def train(steps: int) -> None:
    folder = SETTINGS["folder"]
    args = transformers.TrainingArguments(
        f"{folder}/out", max_steps=steps, per_device_train_batch_size=1, save_strategy="no", use_cpu=True
    )
    transformers.set_seed(args.seed)
    texts = datasets.load_dataset("text", data_files=SETTINGS["texts"], cache_dir=f"{folder}/cache", split="train")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SETTINGS["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(SETTINGS["model"])
    model.requires_grad_(False).transformer.h[-1].attn.requires_grad_(True)
    with args.main_process_first(desc="tokenising"):
        rows = texts.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=["text"])
    trainer = transformers.Trainer(model, args, train_dataset=rows, data_collator=one_short_row, callbacks=[Timing()])
    (plugin.resumable(trainer) if SETTINGS["launcher"] == "ours" else trainer).train()


if SETTINGS["launcher"] == "torchrun":
    train(SETTINGS["calls"][0])
    sys.exit()

from flytekit import task  # noqa: E402

import flytekitplugins_elastic as plugin  # noqa: E402


@task(task_config=plugin.Elastic(**SETTINGS["config"]))
def train_task(steps: int) -> None:
    train(steps)


if __name__ == "__main__":
    train_task(steps=SETTINGS["calls"][0])
