"""The certificate authority is replaced while the server runs."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import grpc
import pytest

from covey.client.enrolment import enroll
from covey.client.uplink.remote import GatewayClient
from covey.core.protocol import tls
from covey.core.protocol.gateway import CHECK_IN, CheckIn
from covey.server import membership
from covey.server.signing import ceremony
from tests.live import Live, eventually

pytestmark = pytest.mark.full_size


def trusted(robot):
    return tls.authority_number(robot.directory.fleet_pass.authority)


@contextmanager
def server_under(authority):
    """The address of a server that has only this authority."""
    server = grpc.server(ThreadPoolExecutor(1))
    credentials = grpc.ssl_server_credentials([authority.for_server()])
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0)


def test_robots_follow_a_rotation_without_enrolling_again(tmp_path):
    with Live(tmp_path) as live:
        fleet, old = live.serve().fleet, live.fleet.authority
        online, offline, expired = (live.add_robot() for _ in range(3))
        live.run_robot(online)
        assert not ceremony.rotate_authority(fleet).missing
        eventually(lambda: trusted(online) == 2)
        assert live.remote(online).call(CHECK_IN, CheckIn()).release == 1

        own = online.directory.fleet_pass, online.directory.tls_secret
        with (
            server_under(old) as address,
            closing(GatewayClient(address, *own)) as remote,
            pytest.raises(ConnectionError, match=r"is not this fleet's server.*handshake failed"),
        ):
            remote.call(CHECK_IN, CheckIn())

        # Like a robot that cannot follow, it works and renews under the first authority.
        assert not ceremony.rotate_authority(fleet).missing
        offline.directory.keep(offline.door.renew(live.remote(offline)))
        orders = (remote := live.remote(offline)).call(CHECK_IN, CheckIn())
        assert trusted(offline) == 1
        offline.install(remote, orders)
        assert live.remote(offline).call(CHECK_IN, CheckIn()).release == 1
        assert trusted(offline) == 3

        token = membership.invite(fleet, expired.name, again=True)
        assert trusted(enroll(token.text(), expired.directory.path)) == 3
