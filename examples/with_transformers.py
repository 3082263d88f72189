"""Fine-tunes distilgpt2 for a few steps with Hugging Face's Trainer, and resumes after a killed worker.

Trainer saves only to a real folder. The task's working directory outlasts workers, but not its pod.
"""

import os
import signal

from flytekit import current_context, task

from flytekitplugins_elastic import Elastic

MODEL = "distilbert/distilgpt2"
TEXT = [
    "A worker that dies is started again.",
    "A node that leaves is not waited for.",
    "A step that was saved is never lost.",
    "The first error is the one to read.",
]


@task(task_config=Elastic(nproc_per_node=2, max_restarts=1, preload=("transformers.trainer",)))
def fine_tune(steps: int) -> int:
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Sabotage(transformers.TrainerCallback):
        """What a real cluster does by itself."""

        def on_train_begin(self, args, state, control, **_):
            print(f"starting at step {state.global_step}")

        def on_step_end(self, args, state, control, **_):
            if (os.environ["RANK"], state.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", 3, "0"):
                os.kill(os.getpid(), signal.SIGKILL)

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    folder = current_context().working_directory
    trainer = transformers.Trainer(
        model=transformers.AutoModelForCausalLM.from_pretrained(MODEL),
        args=transformers.TrainingArguments(
            folder,
            max_steps=steps,
            save_steps=2,
            save_total_limit=1,
            per_device_train_batch_size=2,
            use_cpu=True,
            ddp_backend="gloo",
            disable_tqdm=True,
            report_to=[],
        ),
        train_dataset=[tokenizer(line) for line in TEXT],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[Sabotage()],
    )
    return trainer.train(resume_from_checkpoint=get_last_checkpoint(folder)).global_step


if __name__ == "__main__":
    print(f"finished at step {fine_tune(steps=4)}")
