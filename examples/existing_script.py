"""Runs scripts/train.py as a task, unchanged."""

import torch
from flytekit import FlyteFile

from flytekitplugins_elastic import Elastic, ElasticScript

train = ElasticScript(
    "train",
    script="scripts/train.py",
    args=["--lr", "{inputs.lr}", "--out", "{outputs.model}"],
    inputs={"lr": float},
    outputs={"model": FlyteFile},
    task_config=Elastic(nnodes=2),
)

if __name__ == "__main__":
    print(f"slope: {torch.load(train(lr=0.1).download())['weight'].item():.2f}")
