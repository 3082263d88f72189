"""The one collective of a Trainer's save."""

import torch
import torch.distributed as dist
from flytekit import task

from flytekitplugins_elastic import Elastic
from flytekitplugins_elastic.frameworks import ranks


@task(task_config=Elastic(nproc_per_node=2))
def exchange(lengths: list[int]) -> list[int]:
    """Only rank 1's value changes its size. It gives the number of collectives in each exchange."""
    dist.init_process_group("gloo")
    rank, exchange, counts = dist.get_rank(), ranks.Exchange(), []
    for turn, length in enumerate(lengths):
        values = [torch.full((size,), turn + 0.5) for size in (3, length)]
        before = dist.group.WORLD._get_sequence_number_for_group()
        rows, largest = exchange.run({"value": values[rank]}, [rank, -rank, -float("inf")])
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
        assert largest == [1, 0, -float("inf")]
        assert [ranks.read(row)["value"].tolist() for row in rows] == [value.tolist() for value in values]
        assert torch.equal(rows, ranks.gather(ranks.pack({"value": values[rank]})))
    return counts


def test_it_takes_a_second_collective_only_when_a_value_has_grown():
    assert exchange(lengths=[1, 5000, 5000, 2, 9000]) == [1, 2, 1, 1, 2]
