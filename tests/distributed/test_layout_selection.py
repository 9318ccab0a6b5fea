"""The error for an invalid layout suggests a valid one, and pipeline stages are partitioned by cost."""

import itertools
import random
import re

import pytest
import tiny

from fivefold.distributed.layout import partition_stages
from fivefold.models import cost
from fivefold.utils.errors import UserError


@pytest.mark.parametrize("seed", range(60))
def test_layout_suggested_by_the_error_is_valid(seed):
    generator = random.Random(seed)
    family, batch = generator.choice([*tiny.MODELS, *tiny.ENCODERS]), {"global_size": generator.randint(1, 8)}
    parallel = {axis: generator.choice([1, 2, 3, 5, 8]) for axis in ("dp", "tp", "pp", "cp", "ep")} | {"tp": 3}
    with pytest.raises(UserError, match="The nearest layout that works") as exception_info:
        tiny.make_job(family, parallel=parallel, batch=batch)
    changes = {key: int(value) for key, value in re.findall(r"parallel\.(\w+)=(\d+)", str(exception_info.value))}
    assert tiny.make_job(family, parallel=parallel | changes, batch=batch).layout.tp != 3


@pytest.mark.parametrize("seed", range(20))
def test_max_stage_cost_is_near_optimal(seed):
    generator = random.Random(seed)
    num_layers, num_stages = generator.randint(4, 11), generator.randint(2, 4)
    model = tiny.make_job(
        "llama", {"num_hidden_layers": num_layers, "vocab_size": generator.randint(10, 900)}
    ).architecture
    costs = [0, *(cost.get_layer_flops(model, layer, 12) for layer in range(num_layers)), cost.get_head_flops(model)]

    def get_max_stage_cost(bounds):
        return max(sum(costs[start:stop]) for start, stop in itertools.pairwise([0, *bounds, len(costs)]))

    partitions = partition_stages(model, num_stages, 24)
    assert [unit for partition in partitions for unit in partition] == list(range(len(costs))) and all(partitions)
    optimal_cost = min(map(get_max_stage_cost, itertools.combinations(range(1, len(costs)), num_stages - 1)))
    assert get_max_stage_cost([partition.start for partition in partitions[1:]]) <= 1.05 * optimal_cost
