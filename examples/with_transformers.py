"""Fine-tunes distilgpt2 with LoRA on two nodes, and goes on after a killed worker and a lost node."""

import os
import signal

from flytekit import FlyteDirectory, current_context, task

from flytekitplugins_elastic import Elastic, resumable

MODEL = "distilbert/distilgpt2"
TEXT = [
    "A worker that dies is started again.",
    "A node that leaves is not waited for.",
    "A step that was saved is never lost.",
    "The first error is the one to read.",
]


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def fine_tune(steps: int) -> FlyteDirectory:
    import peft
    import transformers

    class Sabotage(transformers.TrainerCallback):
        """What a real cluster does by itself."""

        def on_train_begin(self, args, state, control, **_):
            print(f"starting at step {state.global_step}")
            self.first_step = state.global_step

        def on_step_end(self, args, state, control, **_):
            if os.environ["RANK"] == "1" and state.global_step == 4 and self.first_step == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            if os.environ["RANK"] == "1" and state.global_step == 16 and 0 < self.first_step < 4:
                os.kill(int(os.environ["FLYTE_ELASTIC_AGENT_PID"]), signal.SIGKILL)

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.pad_token = tokenizer.eos_token
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_dropout=0.05, fan_in_fan_out=True)
    folder = os.path.join(current_context().working_directory, "adapter")
    trainer = transformers.Trainer(
        model=peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), lora),
        args=transformers.TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=3e-3,
            per_device_train_batch_size=2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        ),
        train_dataset=[tokenizer(line) for line in TEXT],
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        callbacks=[Sabotage()],
    )
    output = resumable(trainer).train()
    print(f"finished at step {output.global_step}, with a mean loss of {output.training_loss:.2f}")
    trainer.save_model()
    return FlyteDirectory(folder)


if __name__ == "__main__":
    print("the adapter is in", fine_tune(steps=20).download())
