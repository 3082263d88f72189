"""TRL's SFT and then its DPO in one task, on two nodes. A worker that is killed during DPO does not repeat SFT."""

import os
import signal

from flytekit import FlyteDirectory, current_context, task

from flytekitplugins_elastic import Elastic, resumable

MODEL = "distilbert/distilgpt2"
ANSWERS = {
    "A worker that dies is": (" started again.", " lost for good."),
    "A node that leaves is": (" not waited for.", " waited for."),
    "A step that was saved is": (" never lost.", " done again."),
    "The error to read is": (" the first one.", " the last one."),
}


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def align(steps: int) -> FlyteDirectory:
    import datasets
    import peft
    import transformers
    import trl

    class Sabotage(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            print(f"{args.run_name} starts at step {state.global_step}")

        def on_step_end(self, args, state, control, **_):
            moment = os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"], args.run_name, state.global_step
            if moment == ("1", "0", "DPO", 3):
                os.kill(os.getpid(), signal.SIGKILL)  # What a real cluster does by itself.

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), lora)
    folder = os.path.join(current_context().working_directory, "adapter")
    settings = {"max_steps": steps, "learning_rate": 1e-3, "per_device_train_batch_size": 2, "save_strategy": "no"}
    settings |= {"use_cpu": True, "bf16": False, "disable_tqdm": True}
    shared = {"processing_class": tokenizer, "callbacks": [Sabotage()]}

    texts = datasets.Dataset.from_list([{"text": prompt + good} for prompt, (good, _) in ANSWERS.items()])
    sft = trl.SFTTrainer(model, trl.SFTConfig(folder, run_name="SFT", **settings), train_dataset=texts, **shared)
    resumable(sft, name="sft").train()

    rows = [{"prompt": prompt, "chosen": good, "rejected": bad} for prompt, (good, bad) in ANSWERS.items()]
    config = trl.DPOConfig(folder, run_name="DPO", **settings)
    dpo = trl.DPOTrainer(model, args=config, train_dataset=datasets.Dataset.from_list(rows), **shared)
    resumable(dpo, name="dpo").train()
    dpo.save_model()
    return FlyteDirectory(folder)


if __name__ == "__main__":
    print("the adapter is in", align(steps=6).download())
