"""Training under DeepSpeed's CPU accelerator, with faults that files script. It needs the folder from versions.py."""

import hashlib
import json
import os
import signal
import time
import warnings
from pathlib import Path

import torch
import trainers
from flytekit import task
from torch.utils.data import DataLoader

from flytekitplugins_elastic import Elastic, checkpoint, resumable


def configuration(stage, more):
    # Small sub-groups and a low threshold give a tiny model the layout of a large one.
    zero = {"stage": stage, "sub_group_size": 5000, "stage3_param_persistence_threshold": 100}
    zero |= dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 4000)
    sizes = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return sizes | {"gradient_clipping": 1.0} | more | {"zero_optimization": zero | more.get("zero_optimization", {})}


def whole_state(engine):
    """By DeepSpeed's own functions: the weights, their float32 copies and Adam's moments."""
    from deepspeed import utils, zero

    if relink := getattr(engine.optimizer, "_relink_hp_params_optimizer_state", None):
        relink()  # Stages 1 and 2 would show the moments of their first group alone.
    found = {name: buffer.clone() for name, buffer in engine.module.named_buffers()}
    for name, parameter in engine.module.named_parameters():
        with zero.GatheredParameters([parameter]):
            found[name] = parameter.detach().clone()
        if parameter.requires_grad:
            found[f"{name} in float32"] = utils.safe_get_full_fp32_param(parameter).clone()
            for moment in ("exp_avg", "exp_avg_sq"):
                found[f"{moment} of {name}"] = utils.safe_get_full_optimizer_state(parameter, moment).clone()
    return found


def summary(engine):
    data = b"".join(tensor.double().numpy().tobytes() for tensor in whole_state(engine).values())
    scale = getattr(engine.optimizer, "cur_scale", None)
    return {"state": hashlib.sha256(data).hexdigest(), "steps": engine.global_steps, "scale": scale}


def with_transformers(strike, config, base, plain=False, has_backend=True, peft=False, dropout=0.1, **arguments):
    import accelerate
    import transformers

    class Trainer(transformers.Trainer):
        def training_step(self, model, inputs, *args):
            strike(self.state.global_step, model)
            return super().training_step(model, inputs, *args)

    transformers.set_seed(0)
    defaults = {"max_steps": 6, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "logging_steps": 2}
    defaults |= {"learning_rate": 0.01, "weight_decay": 0.1, "save_strategy": "no", "disable_tqdm": True}
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True  # With use_cpu, it would not use DeepSpeed.
    defaults |= {"bf16": "bf16" in config, "accelerator_config": {"use_configured_state": has_backend}}
    if has_backend:
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        assert accelerate.PartialState(backend="gloo").num_processes == int(os.environ["WORLD_SIZE"])
    args = transformers.TrainingArguments("output", deepspeed=config, **defaults | arguments)
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    model = transformers.GPT2LMHeadModel.from_pretrained(base, **rates).train()
    if peft:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=2, fan_in_fan_out=True))
    trainer = Trainer(model, args, train_dataset=trainers.Tokens(36, is_random=bool(dropout)))
    (trainer if plain else resumable(trainer, every=1)).train()
    return trainer.model_wrapped, [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def with_accelerate(strike, config, plain=False):
    import accelerate

    torch.manual_seed(0)
    plugin = accelerate.DeepSpeedPlugin(hf_ds_config=config)
    backend = accelerate.InitProcessGroupKwargs(backend="gloo")
    runner = accelerate.Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2, kwargs_handlers=[backend])
    assert runner.num_processes == int(os.environ["WORLD_SIZE"])
    model = trainers.network(16)
    if "fp16" in config:
        del model[3]  # A CPU has no batch norm for it.
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    loader = DataLoader(trainers.Tokens(96), 2, shuffle=True)
    model, optimizer, loader, schedule = runner.prepare(model, optimizer, loader, schedule)
    state = {"step": 0} if plain else {"run": resumable(runner), "step": 0}
    checkpoint.load(into=state)
    step, batches = state["step"], iter(loader)
    while step < 6:
        batch = next(batches)
        strike(step, model)
        with runner.accumulate(model):
            runner.backward(trainers.loss_of(model, batch))
            optimizer.step()
            schedule.step()
        if runner.sync_gradients:
            step += 1
            checkpoint.save(state | {"step": step}, step=step)
    return model, schedule.get_last_lr()


@task(task_config=Elastic())
def train(folder: str, library: str, stage: int, options: str = "{}") -> str:
    """A file `kill-STEP-RANK` scripts a kill. `hold-STEP` keeps the job there, and notes its state in `held-...`."""
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It is, though slowly.
    here, rank, size, settings = Path(folder), os.environ["RANK"], os.environ["WORLD_SIZE"], json.loads(options)
    os.chdir(here)
    warnings.simplefilter("ignore", FutureWarning)  # One for each collective.

    def strike(step, engine):
        if (here / f"note-{step}").exists() and not (here / f"state-{step}-{size}-{rank}").exists():
            torch.save(whole_state(engine), here / f"state-{step}-{size}-{rank}")
        while (here / f"hold-{step}").exists():
            (here / f"held-{step}-{size}-{rank}").touch()
            time.sleep(0.02)
        if (fault := here / f"kill-{step}-{rank}").exists():
            fault.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        with open(here / "steps", "a") as log:
            print(step, file=log)

    run = with_transformers if library == "transformers" else with_accelerate
    engine, logs = run(strike, configuration(stage, settings.pop("config", {})), **settings)
    torch.save(whole_state(engine), here / f"final-{rank}")
    return json.dumps(summary(engine) | {"logs": logs})
