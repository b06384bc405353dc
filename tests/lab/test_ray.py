import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from covey.cli.shared.options import with_ray_address
from covey.core.errors import InputError
from covey.simulation.backends import ray_setup
from tests.support import covey, write_dataset


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("a.toml --ray", "a.toml --ray=local"),
        ("--ray a.toml", "--ray=local a.toml"),
        ("--ray --json", "--ray=local --json"),
        ("--ray head:6379", "--ray head:6379"),
    ],
)
def test_the_address_may_be_left_out(given, meant):
    assert with_ray_address(given.split()) == meant.split()


def test_an_address_without_a_cluster_is_refused_at_once():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with (
            pytest.raises(InputError, match="no Ray cluster answers"),
            ray_setup.connected(address),
        ):
            pass


CLUSTER = """
import json, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
head, _ = (cluster.add_node(num_cpus=1, include_dashboard=False) for _ in range(2))
print(json.dumps([cluster.address, head.get_logs_dir_path()]), flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def two_nodes():
    with (
        ray_setup.quiet_environment() as variables,
        subprocess.Popen(
            [sys.executable, "-c", CLUSTER],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        ) as cluster,
    ):
        yield json.loads(cluster.stdout.readline())


def simulated(tmp_path, name, *options):
    (tmp_path / "run.toml").write_text("rounds = 3")
    arguments = "run.toml", "--dataset=data", "--seed=1", "--out", name, "--json", *options
    done = covey("simulate", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return Path(json.loads(done.stdout)["policy"]).read_bytes()


@pytest.mark.full_size
def test_two_nodes_and_a_local_ray_give_the_same_policy_as_one_process(tmp_path, two_nodes):
    write_dataset(tmp_path / "data")
    address, logs = two_nodes
    expected = simulated(tmp_path, "here")
    assert simulated(tmp_path, "cluster", "--ray", address) == expected
    scheduled = Path(logs, "gcs_server.out").read_text()
    assert scheduled.count("Actor created successfully") == 2  # and each node has one CPU
    assert simulated(tmp_path, "local", "--ray") == expected
