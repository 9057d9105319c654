import gc
import os

os.environ |= {"SDL_VIDEODRIVER": "dummy", "SDL_AUDIODRIVER": "dummy", "MPLBACKEND": "Agg"}
os.environ["OMP_NUM_THREADS"] = "1"  # the tests already fill the cores, and spare threads would spin

import pytest
import torch as th
from hypothesis import settings

th.set_num_threads(1)
settings.register_profile("quick", max_examples=20, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # so that no later collection walks through all the imported libraries


@pytest.fixture
def cluster(monkeypatch):
    """A Ray of our own on 127.0.0.1, which contacts nothing else."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # one node, on loopback; it looks for no outside route
    import ray
    from ray._private import node, ray_constants
    from ray.cluster_utils import Cluster

    assert not ray_constants.ENABLE_RAY_CLUSTER
    # Even with the dashboard and statistics off, this server would ask cloud metadata addresses where it runs.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *args, **kwargs: None)
    head = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 10**8}
    started = Cluster(True, head_node_args={**head, "include_dashboard": False, "node_ip_address": "127.0.0.1"})
    assert started.address.startswith("127.0.0.1:")
    yield started
    ray.shutdown()
    started.shutdown()
