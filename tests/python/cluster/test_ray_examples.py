"""These start clusters of their own."""

import re

from helpers import ROOT, run_python, run_samples


def test_the_trainer():
    lines = run_python(ROOT / "examples/ray_trainer.py").splitlines()
    expected = [f"the workers are at steps {[step] * 4}" for step in range(1, 6)]
    assert [line for line in lines if line.startswith("the workers")] == expected


def test_the_samples_of_the_page_run_in_order():
    run_samples("docs/ray.md")


def test_a_driver_that_moves_to_another_cluster():
    code = """if True:
        import ray
        from ray.cluster_utils import Cluster
        from bufsrv._ray.refs import connect, fetch, share

        for value in range(2):
            cluster = Cluster(True, head_node_args={"include_dashboard": False})
            ray.init(cluster.address)
            print("got", fetch(share(connect().put([value], device="cpu"))).numpy().item())
            ray.shutdown()
            cluster.shutdown()
    """
    assert re.findall("got (.)", run_python("-c", code)) == ["0", "1"]
