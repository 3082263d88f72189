"""A job that makes its own process groups: one for each node."""

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic


@task(task_config=Elastic(nnodes=2, nproc_per_node=2))
def sum_ranks_by_node() -> list[int]:
    dist.init_process_group("gloo")
    own_node, _ = dist.new_subgroups(group_size=2)
    total = torch.tensor([dist.get_rank()])
    dist.all_reduce(total, group=own_node)
    totals = [torch.zeros_like(total) for _ in range(dist.get_world_size())]
    dist.all_gather(totals, total)
    return [int(each) for each in totals]


if __name__ == "__main__":
    print(f"sums: {sum_ranks_by_node()}")
