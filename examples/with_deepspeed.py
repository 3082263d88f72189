"""Trains a small GPT-2 under DeepSpeed's ZeRO stage 3 on two nodes, and goes on after a killed worker.

It needs `pip install deepspeed`, and runs on CPUs too.
"""

import os
import signal

import torch
from flytekit import current_context, task

from flytekitplugins_elastic import Elastic, resumable

ZERO = {
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"},
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
}


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def train(steps: int) -> float:
    import accelerate
    import deepspeed
    import transformers

    class Sabotage(transformers.TrainerCallback):
        """What a real cluster does by itself."""

        def on_train_begin(self, args, state, control, **_):
            print(f"starting at step {state.global_step}")

        def on_step_end(self, args, state, control, **_):
            if (os.environ["RANK"], state.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", 20, "0"):
                os.kill(os.getpid(), signal.SIGKILL)

    if on_cpus := not torch.cuda.is_available():  # GPUs need none of this.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled first.
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        accelerate.PartialState(backend="gloo")  # Otherwise each rank would take itself for the only one.
    transformers.set_seed(0)
    arguments = transformers.TrainingArguments(  # Before the model, so that stage 3 shards it as it is made.
        current_context().working_directory,
        deepspeed=ZERO,
        accelerator_config={"use_configured_state": on_cpus},
        max_steps=steps,
        learning_rate=0.01,
        logging_steps=10,
        save_strategy="no",
        disable_tqdm=True,
    )
    config = transformers.GPT2Config(vocab_size=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    counting = [torch.arange(first, first + 8) % 32 for first in range(256)]
    trainer = transformers.Trainer(
        transformers.AutoModelForCausalLM.from_config(config),
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in counting],
        callbacks=[Sabotage()],
    )
    resumable(trainer).train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-1]


if __name__ == "__main__":
    print(f"final loss: {train(steps=50):.2f}")
