"""A real cluster of two nodes, on loopback."""

import pytest
import ray
from ray.cluster_utils import Cluster

from remoteobj import AsyncBatch, RayBackend
from tests.support.text_games import make_text_env


@pytest.fixture
def cluster():
    ray.shutdown()
    cluster = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    try:
        cluster.add_node(num_cpus=1)
        ray.init(address=cluster.address)
        cluster.wait_for_nodes()
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


@pytest.mark.timeout(240)
def test_the_envs_of_a_removed_node_come_back_on_the_other(cluster, games):
    def nodes():
        return batch.apply(lambda _: ray.get_runtime_context().get_node_id())

    (doomed,) = cluster.worker_nodes
    for _ in range(5):  # Ray only tries to spread actors, and may not know of a new node yet.
        batch = AsyncBatch([make_text_env] * 4, True, backend=RayBackend(), on_crash="restart")
        if len(set(nodes())) == 2:
            break
        batch.close()
    with batch:
        batch.load([*games, games[0]])
        batch.set("max_episode_steps", 3)
        first = batch.reset(seed=0).obs
        lost = [node == doomed.node_id for node in nodes()]
        assert any(lost) and not all(lost)
        batch.step(["look"] * 4)

        cluster.remove_node(doomed)
        assert batch.step(["look"] * 4).crashed.tolist() == lost
        step = batch.step(["look"] * 4)
        assert step.was_reset.tolist() == lost
        assert all(step.obs[env] == first[env] for env in range(4) if lost[env])
        assert set(nodes()) == {cluster.head_node.node_id}
        assert batch.get("max_episode_steps") == [3] * 4
