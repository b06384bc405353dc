import json
import os
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from covey.cli.console import with_ray_address
from covey.core.errors import InputError
from covey.lab import ray_setup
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


@pytest.fixture
def two_nodes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        environment = os.environ | stack.enter_context(ray_setup.quiet_environment())
        head = [
            "--head",
            f"--port={port}",
            "--include-dashboard=false",
            "--temp-dir",
            environment["HOME"],
        ]
        for number, role in enumerate((head, [f"--address=127.0.0.1:{port}"])):
            log = Path(environment["HOME"], f"{number}.log")
            node = subprocess.Popen(
                [
                    Path(sys.executable).with_name("ray"),
                    "start",
                    "--block",
                    "--num-cpus=1",
                    "--node-ip-address=127.0.0.1",
                    *role,
                ],
                env=environment | {"PYTHONUNBUFFERED": "1"},
                stdout=stack.enter_context(log.open("w")),
                stderr=subprocess.STDOUT,
            )
            stack.callback(node.wait)
            stack.callback(node.terminate)
            while "--block" not in log.read_text():
                assert node.poll() is None, log.read_text()
                time.sleep(0.2)
        yield f"127.0.0.1:{port}", Path(environment["HOME"])


def simulated(tmp_path, name, *options):
    (tmp_path / "run.toml").write_text("rounds = 3")
    arguments = "run.toml", "--dataset=data", "--seed=1", "--out", name, "--json", *options
    done = covey("simulate", *arguments, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    return Path(json.loads(done.stdout)["policy"]).read_bytes()


@pytest.mark.full_size
def test_two_nodes_and_a_local_ray_give_the_same_policy_as_one_process(tmp_path, two_nodes):
    write_dataset(tmp_path / "data")
    address, home = two_nodes
    expected = simulated(tmp_path, "here")
    assert simulated(tmp_path, "cluster", "--ray", address) == expected
    scheduled = (home / "session_latest" / "logs" / "gcs_server.out").read_text()
    nodes = {
        line.split("node_id=")[1][:56]
        for line in scheduled.splitlines()
        if "Actor created successfully" in line
    }
    assert len(nodes) == 2
    assert simulated(tmp_path, "local", "--ray") == expected
