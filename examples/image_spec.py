"""Lets flytekit build the image, in place of the Dockerfile.

Here:          python examples/image_spec.py
On a cluster:  REGISTRY=ghcr.io/you pyflyte run --remote examples/image_spec.py count_workers
Run the second from the repository's root, which the plugin is copied from.
"""

import os

import torch
import torch.distributed as dist
from flytekit import ImageSpec, Resources, task

from flytekitplugins_elastic import Elastic

image = ImageSpec(
    name="elastic",
    registry=os.environ.get("REGISTRY", "localhost:30000"),  # That of `flytectl demo start`.
    python_version="3.11",
    packages=["torch==2.13.0"],
    copy=["setup.py", "pyproject.toml", "README.md", "flytekitplugins_elastic"],  # Into /root.
    commands=["uv pip install /root"],
)


@task(
    task_config=Elastic(nnodes=2, nproc_per_node=2),
    container_image=image,
    requests=Resources(cpu="1", mem="2Gi"),
)
def count_workers() -> int:
    dist.init_process_group("gloo")
    total = torch.ones(1)
    dist.all_reduce(total)
    return int(total)


if __name__ == "__main__":
    print(f"{count_workers()} workers took part")
