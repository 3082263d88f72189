"""The real job: distilgpt2 in the order of Transformers' run_clm, cut down to steps that two cores can take."""

import json
import os
import sys
import time

import datasets
import torch
import transformers

SETTINGS = json.loads(os.environ["BENCH"])
FOLDER, TOKENS = SETTINGS["folder"], 8


class StepLog:
    is_first = True

    def note(self, **event: object) -> None:
        place = {"rank": int(os.environ["RANK"]), "size": int(os.environ["WORLD_SIZE"])}
        with open(f"{FOLDER}/events", "a") as events:
            print(json.dumps({"time": time.time(), "pid": os.getpid(), **place, **event}), file=events)

    def end(self, step: int) -> None:
        if os.environ["RANK"] == "0" or self.is_first:
            self.note(step=step, first=self.is_first)
        self.is_first = False

    def raise_if_asked(self, *_: object) -> None:
        """In the middle of a step."""
        if os.environ["RANK"] == "1" and os.path.exists(f"{FOLDER}/raise"):
            os.remove(f"{FOLDER}/raise")
            self.note(raises=True)
            raise RuntimeError("a fault")


def one_short_row(rows: list[dict]) -> dict[str, torch.Tensor]:
    tokens = torch.tensor([row["input_ids"][:TOKENS] for row in rows])
    return {"input_ids": tokens, "labels": tokens}


def load_texts() -> datasets.Dataset:
    if SETTINGS.get("is_uncached"):
        datasets.disable_caching()
    return datasets.load_dataset("text", data_files=SETTINGS["texts"], cache_dir=f"{FOLDER}/cache", split="train")


def load_model(log: StepLog) -> tuple[transformers.PreTrainedTokenizerBase, torch.nn.Module]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(SETTINGS["model"])
    model = transformers.AutoModelForCausalLM.from_pretrained(SETTINGS["model"])
    model.transformer.register_forward_hook(log.raise_if_asked)
    if SETTINGS.get("trains") == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=4, fan_in_fan_out=True))
    elif SETTINGS.get("trains") != "all":
        model.requires_grad_(False).transformer.h[-1].attn.requires_grad_(True)
    return tokenizer, model


def tokenise(texts: datasets.Dataset, tokenizer: transformers.PreTrainedTokenizerBase) -> datasets.Dataset:
    return texts.map(lambda batch: tokenizer(batch["text"]), batched=True, remove_columns=["text"])


def prepare(trainer):
    return plugin.resumable(trainer, every=SETTINGS.get("every")) if SETTINGS["launcher"] == "ours" else trainer


def with_transformers(steps: int, log: StepLog) -> None:
    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_) -> None:
            log.end(state.global_step)

    args = transformers.TrainingArguments(
        f"{FOLDER}/out", max_steps=steps, per_device_train_batch_size=1, save_strategy="no", use_cpu=True
    )
    transformers.set_seed(args.seed)
    texts, (tokenizer, model) = load_texts(), load_model(log)
    with args.main_process_first(desc="tokenising"):
        rows = tokenise(texts, tokenizer)
    if SETTINGS.get("has_full_gpu"):  # A standby pauses at this read. The Trainer then moves the model to its device.
        os.environ["TORCHELASTIC_RESTART_COUNT"]
    trainer = transformers.Trainer(model, args, train_dataset=rows, data_collator=one_short_row, callbacks=[Timing()])
    prepare(trainer).train()


def with_lightning(steps: int, log: StepLog) -> None:
    import lightning

    class Data(lightning.LightningDataModule):
        def prepare_data(self) -> None:
            tokenise(load_texts(), tokenizer)

        def setup(self, stage: str) -> None:
            self.rows = tokenise(load_texts(), tokenizer)

        def train_dataloader(self) -> torch.utils.data.DataLoader:
            return torch.utils.data.DataLoader(self.rows, shuffle=True, collate_fn=one_short_row)

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model.train()

        def training_step(self, batch):
            return self.model(**batch).loss

        def on_train_batch_end(self, *_) -> None:
            log.end(self.global_step)

        def configure_optimizers(self):
            return torch.optim.AdamW([each for each in self.parameters() if each.requires_grad], 5e-5)

    lightning.seed_everything(42)
    tokenizer, model = load_model(log)
    layout = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
    trainer = lightning.Trainer(accelerator="cpu", max_steps=steps, default_root_dir=f"{FOLDER}/out", **layout)
    prepare(trainer).fit(Module(), Data())


def with_accelerate(steps: int, log: StepLog) -> None:
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    transformers.set_seed(42)
    texts, (tokenizer, model) = load_texts(), load_model(log)
    with accelerator.main_process_first():
        loader = torch.utils.data.DataLoader(tokenise(texts, tokenizer), shuffle=True, collate_fn=one_short_row)
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 5e-5)
    model, optimizer, loader = accelerator.prepare(model.train(), optimizer, loader)
    plugin.checkpoint.load(into=(state := {"run": plugin.resumable(accelerator), "step": 0}))
    while state["step"] < steps:
        for batch in loader:
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            state["step"] += 1
            log.end(state["step"])
            plugin.checkpoint.save(state, step=state["step"], background=True)


def train(steps: int) -> None:
    libraries = {"transformers": with_transformers, "lightning": with_lightning, "accelerate": with_accelerate}
    libraries[SETTINGS.get("library", "transformers")](steps, StepLog())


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
