"""Each case gives training arguments, and may name `callbacks`, a `dataset`, `sampler`, `collator` or `variant`."""

import dataclasses
import os
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers import trainer_pt_utils as samplers
from transformers.trainer_callback import ExportableState

from . import data, records
from .data import BATCH

FIELDS = {field.name for field in dataclasses.fields(transformers.TrainingArguments)}
EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
BEST = EVALUATED | {"save_strategy": "steps", "save_steps": 2, "load_best_model_at_end": True}
BEST |= {"metric_for_best_model": "distance", "greater_is_better": False}
WORKERS = {how: {f"dataloader_{key}": value for key, value in each.items()} for how, each in data.WORKERS.items()}


class Counts(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.totals = {"steps": data.rank()}

    def on_epoch_begin(self, *_, **__):
        self.totals["in_epoch"] = 0

    def on_step_end(self, *_, **__):
        self.totals = {name: count + 1 for name, count in self.totals.items()}

    def state_dict(self):
        return self.totals

    def load_state_dict(self, state):
        self.totals.update(state)


class Unfreezes(transformers.TrainerCallback):
    def on_init_end(self, *_, model, **__):
        model.transformer.h.requires_grad_(False)

    def on_train_begin(self, *_, model, **__):
        model.transformer.ln_f.reset_parameters()

    def on_epoch_begin(self, args, state, control, model, **_):
        model.transformer.drop.p = state.epoch / 10 + float(torch.rand(())) / 10
        model.transformer.ln_f.bias.data.mul_(0.5)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if state.global_step == 4:
            optimizer.param_groups[0]["params"] += model.transformer.h.requires_grad_().parameters()


class Steers(transformers.TrainerCallback):
    def __init__(self, flag):
        self.flag = flag

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 5:
            setattr(control, self.flag, True)


class Tokenizer:
    """As much of one as a collator for masked tokens needs."""

    mask_token, pad_token, pad_token_id, mask_token_id = "mask", None, None, 99

    def __len__(self):
        return 100

    def convert_tokens_to_ids(self, token):
        return 99

    def get_special_tokens_mask(self, tokens, **_):
        return [True] + [False] * (len(tokens) - 1)

    def pad(self, samples, **_):
        return {"input_ids": torch.stack([each["input_ids"] for each in samples])}


def masking(**workers):
    return workers | {
        "collator": transformers.DataCollatorForLanguageModeling(Tokenizer(), mlm_probability=0.9, seed=1)
    }


def with_sampler(name, **options):
    return {"sampler": lambda dataset: getattr(samplers, name)(**options | {"dataset": dataset})}


def stream_of_datasets(**workers):
    import datasets

    rows = datasets.Dataset.from_list([data.Plain()[i] for i in range(data.size())]).with_format("torch")
    return workers | {"dataset": rows.to_iterable_dataset(num_shards=2).shuffle(1, buffer_size=3), "max_steps": 8}


def shared_mlflow():
    os.environ["MLFLOW_TRACKING_URI"] = (Path.cwd().parent / "mlruns").as_uri()
    return {"report_to": "mlflow", **EVALUATED}


def own_mlflow():
    os.environ["MLFLOW_TRACKING_URI"] = Path("mlruns").absolute().as_uri()
    return {"report_to": "mlflow"}


CALLBACKS = {
    "DefaultFlowCallback": lambda: {"logging_first_step": True, "logging_steps": 0.3},
    "EarlyStoppingCallback": lambda: (
        BEST | {"num_train_epochs": 9, "callbacks": [transformers.EarlyStoppingCallback(2)]}
    ),
    "PrinterCallback": dict,
    "ProgressCallback": lambda: {"disable_tqdm": False},
    "TrainerCallback": lambda: {"callbacks": [Counts()]},
    "TrainerCallback, that unfreezes and resets": lambda: {"callbacks": [Unfreezes()]},
    "TrainerCallback, that ends an epoch": lambda: {"callbacks": [Steers("should_epoch_stop")]},
    "TrainerCallback, that stops the run": lambda: {"callbacks": [Steers("should_training_stop")]},
    **({"JITCheckpointCallback": lambda: {"enable_jit_checkpoint": True}} if "enable_jit_checkpoint" in FIELDS else {}),
}
LOGGERS = {
    "TensorBoardCallback": lambda: {"report_to": "tensorboard", **EVALUATED},
    "MLflowCallback": own_mlflow,
    "MLflowCallback, shared": shared_mlflow,
    "WandbCallback": lambda: {"report_to": "wandb"},
}
NEED_A_SERVICE = {
    *("AzureMLCallback", "ClearMLCallback", "CodeCarbonCallback", "CometCallback", "DVCLiveCallback"),
    *("DagsHubCallback", "FlyteCallback", "KubeflowCallback", "NeptuneCallback", "SwanLabCallback", "TrackioCallback"),
}
"""Or a library of their own. They only report."""

OPTIONS = {
    "accelerator_config": {"accelerator_config": {"use_seedable_sampler": False}},
    "accelerator_config, dispatch_batches": {"accelerator_config": {"dispatch_batches": True}},
    "accelerator_config, split_batches": {
        "accelerator_config": {"split_batches": True},
        "per_device_train_batch_size": 4,
    },
    "bf16": {"bf16": True},
    "data_seed": {"data_seed": 5},
    "dataloader_drop_last": {"dataloader_drop_last": True, "per_device_train_batch_size": 3},
    "dataloader_prefetch_factor": {"dataloader_prefetch_factor": 1, "dataloader_num_workers": 3},
    "eval_delay": EVALUATED | {"eval_delay": 3},
    "eval_on_start": EVALUATED | {"eval_on_start": True},
    "eval_strategy": {"eval_strategy": "epoch", "logging_strategy": "epoch"},
    "gradient_accumulation_steps": {"gradient_accumulation_steps": 1, "num_train_epochs": 1.5},
    "include_num_input_tokens_seen": {"include_num_input_tokens_seen": "all"},
    "load_best_model_at_end": BEST,
    "load_best_model_at_end, PEFT": BEST | {"variant": "PEFT"},
    "lr_scheduler_type": {"lr_scheduler_type": "cosine", "warmup_steps": 3},
    "lr_scheduler_type, on a plateau": EVALUATED
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.99}},
    "max_steps": {"max_steps": 8},
    "neftune_noise_alpha": {"neftune_noise_alpha": 5.0},
    "optim": {"optim": "adafactor"},
    "save_strategy": BEST | {"save_strategy": "best"},
    "save_total_limit": BEST | {"save_total_limit": 1},
}
STRATEGIES = (
    {
        name: {"train_sampling_strategy": name}
        for name in transformers.TrainingArguments.__dataclass_fields__["train_sampling_strategy"].metadata["choices"]
    }
    if "train_sampling_strategy" in FIELDS
    else {"random": {}, "group_by_length": {"group_by_length": True}}
)
SPLIT = {"num_replicas": 1, "rank": 0}  # The Trainer shards what a sampler gives.
SAMPLERS = {
    "DistributedLengthGroupedSampler": with_sampler("DistributedLengthGroupedSampler", batch_size=BATCH, **SPLIT),
    "DistributedSamplerWithLoop": with_sampler("DistributedSamplerWithLoop", batch_size=BATCH, **SPLIT),
    "LengthGroupedSampler": with_sampler("LengthGroupedSampler", batch_size=BATCH),
    "ShardSampler": with_sampler("ShardSampler"),
}
SOURCES = {
    **{name: partial(dict, options) for name, options in (STRATEGIES | SAMPLERS).items()},
    "a sampler that draws as it goes": partial(dict, sampler=lambda _: data.DrawsAsItGoes()),
    "a shuffled stream": lambda **workers: workers | {"dataset": data.Stream(), "max_steps": 8},
    "a stream of datasets": stream_of_datasets,
    "a collator with a seed": masking,
}
GROUPS = {
    "callbacks": CALLBACKS,
    "loggers": LOGGERS,
    "options": {name: partial(dict, options) for name, options in OPTIONS.items()},
    "loaders": {
        f"{name}, {how}": partial(source, **WORKERS[how], **EVALUATED)
        for name, source in SOURCES.items()
        for how in data.worker_modes(name)
    },
}


def train(case, prepare, note, after_training):
    options = case()
    sampler = options.pop("sampler", None)

    class Trainer(transformers.Trainer):
        batch = None, 0

        def _get_train_sampler(self, *args):
            return sampler(self.train_dataset) if sampler else super()._get_train_sampler(*args)

        def training_step(self, model, inputs, *args):
            step = self.state.global_step
            self.batch = step, self.batch[1] + 1 if self.batch[0] == step else 0
            note(self.batch, inputs, [self.optimizer], self.model)
            return super().training_step(model, inputs, *args)

    def metrics(_):
        return {"distance": abs(trainer.state.global_step - 4)}

    transformers.set_seed(0)
    config = transformers.GPT2Config(
        vocab_size=100, n_positions=8, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0
    )
    model = transformers.GPT2LMHeadModel(config)
    if options.pop("variant", None) == "PEFT":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, fan_in_fan_out=True))
    parts = {
        "train_dataset": options.pop("dataset") if "dataset" in options else data.Augmented(),
        "eval_dataset": data.Augmented(4 * data.ranks()),
        "data_collator": options.pop("collator", None),
        "callbacks": options.pop("callbacks", None),
    }
    defaults = {
        "num_train_epochs": 3,
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": BATCH,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.01,
        "logging_steps": 2,
        "save_strategy": "no",
        "report_to": "none",
        "label_names": ["labels"],
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(os.path.abspath("output"), **defaults | options)
    trainer = Trainer(model, args, compute_metrics=metrics, **parts)
    output = prepare(trainer).train()
    after_training()
    stateful = [each for each in trainer.callback_handler.callbacks if isinstance(each, ExportableState | Counts)]
    result = {
        "weights": model.state_dict(),
        "optimizer": trainer.optimizer.state_dict(),
        "output": output._asdict(),
        "state": {name: value for name, value in vars(trainer.state).items() if name != "stateful_callbacks"},
        "callbacks": [each.totals if isinstance(each, Counts) else each.state() for each in stateful],
    }
    if trainer.is_world_process_zero():
        if "wandb" in args.report_to:
            __import__("wandb").finish()
        if "mlflow" in args.report_to:
            result["mlflow"] = records.mlflow_runs(os.environ["MLFLOW_TRACKING_URI"])
        result["logs"] = records.logs_in(".")
    return result
