"""The process that robots reach: gRPC with mutual TLS, and a relay to the SuperLink."""

import asyncio
import logging
import os
import re
import sys
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import grpc
import httpx
from google.protobuf.message import DecodeError
from prometheus_client import Counter, Histogram

from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol import rpc, tls
from covey.core.protocol.flower import routes
from covey.core.protocol.rpc import gateway_pb2 as pb
from covey.core.system import processes, service_log
from covey.server.fleet import Fleet
from covey.server.service import calls, limits, monitor
from covey.server.service.supervisor import SECRET_VARIABLE
from covey.server.storage.authority import Authority, Peer

_log = logging.getLogger(__name__)
_CALLS = Counter("covey_calls", "Robots' calls", ["method", "code"])
_SECONDS = Histogram("covey_call_seconds", "The time that robots' calls took", ["method"])
_BYTES = Counter("covey_received_bytes", "The size of robots' requests", ["method"])
_OPTIONS = [
    ("grpc.max_receive_message_length", rpc.MAX_MESSAGE_BYTES),
    ("grpc.so_reuseport", 0),
    ("grpc.max_concurrent_streams", 2 * limits.IN_FLIGHT),
    ("grpc.max_connection_idle_ms", 7_200_000),
    ("grpc.server_handshake_timeout_ms", 60_000),
]
_TIME = re.compile(r"[0-9T:.+-]{20,40}")
_peer = lru_cache(maxsize=2**14)(Peer.of)
Code = grpc.StatusCode


class _Gateway:
    def __init__(self, fleet: Fleet, link_port: int, secret: str) -> None:
        self._fleet, self._secret = fleet, secret
        self._link = Loopback(link_port)
        self._threads = ThreadPoolExecutor(8)
        self._uploaders = ThreadPoolExecutor(8)  # apart, since the object store may stall them
        self._allowances: dict[tuple[str, str], limits.RateLimiter] = {}
        self._erased = lru_cache(maxsize=2**15)(lambda key, connection: set[str]())

    def handler(self, method: str) -> Callable[[bytes, Any], Awaitable[bytes]]:
        async def handle(data: bytes, context: Any) -> bytes:
            _BYTES.labels(method).inc(len(data))
            with _SECONDS.labels(method).time():
                peer = _peer(context.auth_context()["x509_pem_cert"][0])
                erased = self._erased(peer.key, context.peer())
                code, reply = await self._limited(method, peer, data, erased)
            _CALLS.labels(method, code.name).inc()
            if isinstance(reply, str):
                await context.abort(code, reply[:1000])
            return bytes(reply.SerializeToString())

        return handle

    async def _limited(
        self, method: str, peer: Peer, data: bytes, erased: set[str]
    ) -> tuple[Code, Any]:
        now_s = time.monotonic()
        allowance = self._allowances.setdefault((peer.name, peer.key), limits.RateLimiter(now_s))
        if not allowance.admit(now_s):
            rate = f"{limits.CALLS_A_SECOND} calls a second, and {limits.IN_FLIGHT} at once"
            return Code.RESOURCE_EXHAUSTED, f"a robot may make {rate}"
        allowance.in_flight += 1
        try:
            request = rpc.message_types(method)[0].FromString(data)
            return Code.OK, await self._answer(peer, request, erased)
        except (StorageError, OSError) as error:
            _log.error("a call failed", exc_info=error, extra=service_log.facts(method=method))
            if isinstance(error, ConnectionError):
                return Code.UNAVAILABLE, "the server's coordinator is not running"
            return Code.UNAVAILABLE, "the server cannot store anything now; is its disk full?"
        except (InputError, DecodeError) as error:
            return Code.INVALID_ARGUMENT, str(error)
        except RefusedError as error:
            known = not isinstance(error, calls.StrangerError)
            return Code.PERMISSION_DENIED if known else Code.UNAUTHENTICATED, str(error)
        except Exception:
            _log.exception("a call failed", extra=service_log.facts(method=method))
            return Code.INTERNAL, "the server failed"
        finally:
            allowance.in_flight -= 1

    async def _answer(self, peer: Peer, request: Any, erased: set[str]) -> Any:
        def work() -> Awaitable[Any]:
            loop = asyncio.get_running_loop()
            threads = self._uploaders if isinstance(request, pb.ClipChunk) else self._threads
            return loop.run_in_executor(threads, calls.answer, self._fleet, peer, request, erased)

        reply = await work()
        if not isinstance(request, pb.FlowerRequest):
            return reply
        if request.route not in routes.ROUTES or not _TIME.fullmatch(request.timestamp):
            raise InputError("that is not a signed call to one of the fleet's routes")
        headers = routes.headers(peer.key, request.timestamp, request.signature[:128], self._secret)
        status, body = await self._link.post(routes.PREFIX + request.route, headers, request.body)
        if request.route == routes.PULL:
            await work()  # the robot may have been isolated or revoked while it waited
        if status != 200:
            raise RefusedError(f"the SuperLink says: {body.decode(errors='replace')}")
        return pb.FlowerReply(body=body)


class Loopback:
    """Calls to the SuperLink. httpx's pool is slow when large, so each call has its own."""

    def __init__(self, port: int) -> None:
        self._url = f"http://127.0.0.1:{port}"
        self._idle: list[httpx.AsyncClient] = []

    async def post(self, path: str, headers: dict[str, str], body: bytes) -> tuple[int, bytes]:
        client = self._idle.pop() if self._idle else self._client()
        try:
            response = await client.post(path, headers=headers, content=body)
        except httpx.TransportError as error:
            raise ConnectionError from error
        finally:
            self._idle.append(client)
        return response.status_code, response.content

    def _client(self) -> httpx.AsyncClient:
        timeout = routes.HELD_S + 20
        return httpx.AsyncClient(base_url=self._url, timeout=timeout, trust_env=False, verify=False)


def _credentials(folder: Path) -> grpc.ServerCredentials:
    """Under every authority. Each handshake looks for a new one, so a rotation needs no restart."""
    served: list[int] = []

    def changed() -> Any:
        if (numbers := Authority.numbers(folder)) == served:
            return None
        authorities = [Authority(folder, number) for number in numbers]
        served[:] = numbers
        return grpc.ssl_server_certificate_configuration(
            [authority.for_server() for authority in authorities],
            b"".join(tls.certificate_pem(authority.certificate) for authority in authorities),
        )

    return grpc.dynamic_ssl_server_credentials(changed(), changed, True)


async def _serve(fleet: Fleet, link_port: int, secret: str, stop: Callable[[], object]) -> None:
    def coordinator_answers() -> bool:
        with suppress(httpx.TransportError):
            url, headers = f"http://127.0.0.1:{link_port}/health", {routes.SECRET_HEADER: secret}
            return httpx.get(
                url, headers=headers, timeout=2, trust_env=False, verify=False
            ).is_success
        return False

    gateway, server = _Gateway(fleet, link_port, secret), grpc.aio.server(options=_OPTIONS)
    handlers: dict[str, Any] = {
        name: grpc.unary_unary_rpc_method_handler(gateway.handler(name))
        for name in rpc.SERVICE.methods_by_name
    }
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(rpc.SERVICE.full_name, handlers)]
    )
    server.add_secure_port(fleet.settings.listening, _credentials(fleet.path / "keys"))
    await server.start()
    monitor.start(fleet, coordinator_answers)
    await asyncio.to_thread(stop)
    await server.stop(0.5)


if __name__ == "__main__":
    processes.run_part(
        "gateway",
        lambda stop: asyncio.run(
            _serve(
                Fleet(Path(sys.argv[1])), int(sys.argv[2]), os.environ[SECRET_VARIABLE], stop.wait
            )
        ),
    )
