"""Pre-trains a tiny GPT-2 on a shuffled, packed stream. After a killed worker, the stream goes on from its state."""

import os
import signal
from itertools import chain

from flytekit import current_context, task

from flytekitplugins_elastic import Elastic, resumable

LENGTH = 16


def read(shards: list[int]):
    """It stands for `load_dataset(..., streaming=True)`."""
    for shard in shards:
        for number in range(1000 * shard, 1000 * shard + 1000):
            yield {"text": f"After {number} comes {number + 1}. "}


def tokenize_and_pack(batch: dict[str, list]) -> dict[str, list]:
    tokens = list(chain.from_iterable(text.encode() for text in batch["text"]))
    rows = [tokens[start : start + LENGTH] for start in range(0, len(tokens) - LENGTH + 1, LENGTH)]
    return {"input_ids": rows, "labels": rows}


@task(task_config=Elastic(nnodes=2, max_restarts=1))
def pretrain(steps: int) -> float:
    import datasets
    import transformers

    class Sabotage(transformers.TrainerCallback):
        """What a real cluster does by itself."""

        def on_step_end(self, args, state, control, **_):
            if (os.environ["RANK"], state.global_step, os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", 80, "0"):
                os.kill(os.getpid(), signal.SIGKILL)

    transformers.set_seed(0)
    stream = datasets.IterableDataset.from_generator(read, gen_kwargs={"shards": list(range(100))})
    stream = stream.shuffle(seed=0, buffer_size=200)
    stream = stream.map(tokenize_and_pack, batched=True, batch_size=50, remove_columns=["text"])
    config = transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    trainer = transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(
            current_context().working_directory,
            max_steps=steps,
            learning_rate=0.01,
            dataloader_num_workers=2,
            save_strategy="no",
            use_cpu=True,
            disable_tqdm=True,
        ),
        train_dataset=stream,
        callbacks=[Sabotage()],
    )
    return resumable(trainer).train().training_loss


if __name__ == "__main__":
    print(f"mean loss: {pretrain(steps=100):.2f}")
