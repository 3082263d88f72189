"""What the trace that checks each resume adds to a step, timed inside the run that it traces."""

import tempfile
import time

import torch
import transformers
from flytekit import task

from flytekitplugins_elastic import Elastic, resumable
from flytekitplugins_elastic.frameworks import position, trace

MODELS = {
    "the real job's model": ({"n_layer": 6}, 30),
    "a tiny model": ({"n_layer": 2, "n_embd": 128, "n_head": 2, "vocab_size": 1000}, 300),
}


@task(task_config=Elastic())
def seconds(model: str) -> list[float]:
    """Of the trace and of a whole step."""
    spent, ends, (sizes, steps) = [], [], MODELS[model]

    def time_calls(owner: object, name: str) -> None:
        def timed(*args: object, function=getattr(owner, name)) -> object:  # noqa: B008
            began = time.perf_counter()
            result = function(*args)
            spent.append(time.perf_counter() - began)
            return result

        setattr(owner, name, timed)

    class Timing(transformers.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append((time.perf_counter(), sum(spent)))

    for owner, name in ((position, "digest_of"), (position.Position, "digests"), (trace.Trace, "note")):
        time_calls(owner, name)
    network = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    network.requires_grad_(model == "a tiny model").transformer.h[-1].attn.requires_grad_(True)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(1000, (steps, 8))]
    with tempfile.TemporaryDirectory() as folder:
        options = {"per_device_train_batch_size": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
        args = transformers.TrainingArguments(folder, max_steps=steps, **options)
        resumable(transformers.Trainer(network, args, train_dataset=rows, callbacks=[Timing()]), every=steps).train()
    return [(last - first) / (steps - 5) for first, last in zip(ends[4][::-1], ends[-1][::-1], strict=True)]


def main(repeats: int) -> None:
    for model in MODELS:
        traced, step = sorted((seconds(model=model) for _ in range(repeats)), key=lambda each: each[0] / each[1])[
            repeats // 2
        ]
        print(
            f"{model}: {traced * 1e6:.0f} us of a step's {step * 1e3:.1f} ms, {traced / step:.2%}; the target is 0.5%"
        )
