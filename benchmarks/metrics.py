"""What a call of `log_metrics` costs a worker, while its agent reads the values."""

import statistics
import time

import torch
from flytekit import task

from flytekitplugins_elastic import Elastic, log_metrics

CALLS = 100_000


@task(task_config=Elastic())
def microseconds(repeats: int) -> dict[str, float]:
    def cost(values: dict[str, object]) -> float:
        began = time.perf_counter()
        for step in range(CALLS):
            log_metrics(values, step)
        return (time.perf_counter() - began) / CALLS * 1e6

    loss = torch.ones(1, requires_grad=True).sum()
    cases = {
        "a number": {"loss": 0.5},
        "a tensor": {"loss": loss},
        "two tensors and three numbers": {"loss": loss, "norm": loss, "rate": 0.1, "epoch": 3, "tokens": 4096},
    }
    return {name: statistics.median(cost(values) for _ in range(repeats)) for name, values in cases.items()}


def main(repeats: int) -> None:
    for name, cost in microseconds(repeats=repeats).items():
        print(f"log_metrics, {name:<31}{cost:.1f} us")
