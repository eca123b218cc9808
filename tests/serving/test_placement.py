import json
import re

import pytest

from braid.config import Config, ConfigError
from braid.placement import bundles
from braid.placement.ranks import Location, assign_ranks, local_locations, wants_all_gpus_visible
from tests.serving.server import cluster

UUIDS = ["GPU-d4", "GPU-a1", "GPU-c3", "GPU-b2"]


def config(**settings):
    return Config(model="m", **{"device": "cuda", "tensor_parallel_size": 2} | settings)


def placed(settings, locations):
    return [(placement.rank, placement.ordinal) for placement in assign_ranks(settings, locations)]


@pytest.mark.parametrize("ids", [None, ["4", "6", "1", "3"], UUIDS])
def test_two_replicas_on_one_node_bind_four_distinct_devices(ids):
    visible, ids = ids and ",".join(ids), ids or ["0", "1", "2", "3"]
    first, second = ([Location("n", "h", 8, ids[i], visible) for i in pair] for pair in ((2, 0), (1, 3)))
    assert placed(config(), first) == [(1, 2), (0, 0)]
    assert placed(config(), second) == [(0, 1), (1, 3)]


def test_masked_ranks_are_all_ordinal_zero_and_go_by_id():
    locations = [Location("n", "h", 8, gpu, gpu) for gpu in ("10", "2")]
    assert placed(config(), locations) == [(1, 0), (0, 0)]


def test_ranks_go_by_node_then_device():
    locations = [Location(node, node, 8, gpu) for node, gpu in [("z", "1"), ("a", "1"), ("z", "0"), ("a", "0")]]
    assert placed(config(tensor_parallel_size=4), locations) == [(1, 1), (3, 1), (0, 0), (2, 0)]


def test_a_card_is_shared_only_if_the_settings_say_so():
    locations = [Location("n", "h", 8, "4", "4,6")] * 2
    with pytest.raises(ConfigError, match="2 ranks were given GPU 4"):
        assign_ranks(config(), locations)
    assert placed(config(ranks_per_gpu=2), locations) == [(0, 0), (1, 0)]


def test_an_id_that_is_not_visible_is_refused():
    with pytest.raises(ConfigError, match=r"GPU 5 on h is not in CUDA_VISIBLE_DEVICES \(4,6\)"):
        assign_ranks(config(), [Location("n", "h", 8, "5", "4,6")])


def test_local_ranks_fill_one_card_after_another():
    settings = config(tensor_parallel_size=4, ranks_per_gpu=2)
    assert placed(settings, local_locations(settings)) == [(0, 0), (1, 0), (2, 1), (3, 1)]


def test_ranks_share_their_nodes_cores():
    locations = [Location("a", "a", 9), Location("a", "a", 9), Location("b", "b", 1)]
    assert [placement.threads for placement in assign_ranks(config(), locations)] == [4, 4, 1]


def test_the_mask_is_lifted_only_where_buffers_could_be_shared():
    assert wants_all_gpus_visible(config())
    for settings in (
        {"communication_backend": "nccl"},
        {"tensor_parallel_size": 1},
        {"device": "cpu"},
        {"dtype": "float32"},
    ):
        assert not wants_all_gpus_visible(config(**settings))


def test_a_replica_keeps_to_its_accelerator_type():
    nodes = [{"GPU": 8, "accelerator_type:H100": 1}, *[{"GPU": 4, "accelerator_type:H200": 1}] * 2]
    wanted = config(tensor_parallel_size=8, accelerator_type="H200")
    assert bundles.bundle(wanted) == {"GPU": 1, "accelerator_type:H200": 0.001}
    assert bundles.strategy(wanted, nodes) == "PACK"  # The one node that is large enough has other GPUs.
    assert "needs 8 H200 (accelerator_type); the cluster has 0" in bundles.describe_need(wanted, nodes[:1], {"GPU": 8})
    assert bundles.choose_device(config(device="auto", accelerator_type="H200"), [{"CPU": 2}]).device == "cuda"


def test_bundles_follow_the_cluster():
    nodes = [{"CPU": 4}, {"CPU": 64, "GPU": 4}, {"CPU": 64, "GPU": 4}]
    assert bundles.choose_device(config(device="auto"), nodes).device == "cuda"
    assert bundles.choose_device(config(device="auto"), nodes[:1]).device == "cpu"
    assert bundles.strategy(config(tensor_parallel_size=4), nodes) == "STRICT_PACK"
    assert bundles.strategy(config(tensor_parallel_size=8), nodes) == "PACK"
    assert bundles.bundle(config(ranks_per_gpu=6)) == {"GPU": 0.1666}
    assert bundles.describe_need(config(tensor_parallel_size=16), nodes, {"GPU": 6}) == (
        "a replica needs 16 GPU; the cluster has 8, of which 6 are free, and its largest node has 4"
    )


TWO_REPLICAS = """
import json, ray
from braid.config import Config
from braid.placement import bundles, cluster
from braid.placement.ranks import assign_ranks

@ray.remote(num_cpus=0)
class Replica:
    async def placements(self, config):
        from braid.workers.actor import spawn
        locations, self.ranks = await spawn(config, ray.get_runtime_context().get_actor_id())
        return sorted((p.rank, p.ordinal, at.gpu) for at, p in zip(locations, assign_ranks(config, locations)))

ray.init()
config = bundles.choose_device(Config(model="m", tensor_parallel_size=2, ranks_per_gpu=%d), cluster.nodes())
groups = [ray.util.placement_group([bundles.bundle(config)] * 2, "STRICT_PACK") for _ in range(2)]
within = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy
replicas = [Replica.options(scheduling_strategy=within(group, 0)).remote() for group in groups]
print("placements", json.dumps(ray.get([replica.placements.remote(config) for replica in replicas])))
"""


@pytest.mark.long
@pytest.mark.parametrize(("ids", "sharing"), [(["4", "6", "1", "3"], 1), (UUIDS, 1), (UUIDS, 2)])
def test_ray_hands_two_replicas_distinct_simulated_gpus(ids, sharing):
    with cluster() as server:
        server.add_node("--num-gpus=4", CUDA_VISIBLE_DEVICES=",".join(ids))
        server.run_python(TWO_REPLICAS % sharing)
        replicas = json.loads(re.search(r"placements (.*)", server.log())[1])
    assert len({ordinal for placements in replicas for _, ordinal, _ in placements}) == 4 // sharing
    for (_, first, gpu), (_, second, _) in replicas:
        assert ids[first] == gpu and (first < second if sharing == 1 else first == second)
