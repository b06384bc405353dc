"""The process that robots reach: gRPC with mutual TLS, and a relay to the SuperLink."""

import asyncio
import logging
import os
import re
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import grpc
import httpx
from google.protobuf.message import DecodeError, Message
from prometheus_client import Counter, Histogram

from covey.core.errors import InputError, RefusedError, StorageError
from covey.core.protocol import rpc, tls
from covey.core.protocol.flower import routes
from covey.core.protocol.gateway import (
    CALLS,
    ENROL,
    FLOWER,
    UPLOAD_CLIP,
    Call,
    FlowerReply,
    FlowerRequest,
)
from covey.core.protocol.rpc.gateway_pb2_grpc import GatewayServicer, add_GatewayServicer_to_server
from covey.core.system import processes, service_log
from covey.server.fleet import Fleet
from covey.server.service import authentication, limits, monitor
from covey.server.service.fleet_gateway import FleetGateway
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


class _Guard(grpc.aio.ServerInterceptor):
    """Limits and counts each call before it is parsed, and turns its error into a status code."""

    def __init__(self) -> None:
        self._limiters: dict[tuple[str, str], limits.RateLimiter] = {}

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if (handler := await continuation(handler_call_details)) is None:
            return None
        method = handler_call_details.method.rpartition("/")[2]

        async def guarded(data: bytes, context: Any) -> Any:
            _BYTES.labels(method).inc(len(data))
            with _SECONDS.labels(method).time():
                code, reply = await self._limited(method, handler, data, context)
            _CALLS.labels(method, code.name).inc()
            if code != Code.OK:
                await context.abort(code, reply[:1000], ((rpc.FROM_GATEWAY, "1"),))
            return reply

        return grpc.unary_unary_rpc_method_handler(guarded, None, handler.response_serializer)

    async def _limited(
        self, method: str, handler: Any, data: bytes, context: Any
    ) -> tuple[Code, Any]:
        peer, now_s = _caller(context), time.monotonic()
        limiter = self._limiters.setdefault((peer.name, peer.key), limits.RateLimiter(now_s))
        if not limiter.admit(now_s):
            rate = f"{limits.CALLS_A_SECOND} calls a second, and {limits.IN_FLIGHT} at once"
            return Code.RESOURCE_EXHAUSTED, f"a robot may make {rate}"
        limiter.in_flight += 1
        try:
            return Code.OK, await handler.unary_unary(handler.request_deserializer(data), context)
        except (StorageError, OSError) as error:
            _log.error("a call failed", exc_info=error, extra=service_log.facts(method=method))
            if isinstance(error, ConnectionError):
                return Code.UNAVAILABLE, "the server's coordinator is not running"
            return Code.UNAVAILABLE, "the server cannot store anything now; is its disk full?"
        except (InputError, DecodeError) as error:
            return Code.INVALID_ARGUMENT, str(error)
        except authentication.UnauthenticatedError as error:
            return Code.UNAUTHENTICATED, str(error)
        except RefusedError as error:
            return Code.PERMISSION_DENIED, str(error)
        except Exception:
            _log.exception("a call failed", extra=service_log.facts(method=method))
            return Code.INTERNAL, "the server failed"
        finally:
            limiter.in_flight -= 1


def _caller(context: Any) -> Peer:
    return _peer(context.auth_context()["x509_pem_cert"][0])


class _Servicer(GatewayServicer):
    """Hands each call to the caller's `FleetGateway` in a thread, and Flower's to the SuperLink."""

    def __init__(self, fleet: Fleet, link_port: int, secret: str) -> None:
        self._fleet, self._secret = fleet, secret
        self._link = Loopback(link_port)
        self._threads = ThreadPoolExecutor(8)
        self._uploaders = ThreadPoolExecutor(8)  # apart, since the object store may stall them
        self._erased = lru_cache(maxsize=2**15)(lambda key, connection: set[str]())
        for call in CALLS.values():
            setattr(self, call.name, self._relay if call == FLOWER else partial(self._answer, call))

    async def _answer(self, call: Call[Any, Any], message: Message, context: Any) -> Message:
        peer = _caller(context)
        erased = self._erased(peer.key, context.peer())

        def answer() -> Message:
            authentication.require_unexpired(self._fleet, peer)
            request = rpc.from_protobuf(message, call.request)
            if call == ENROL:
                return rpc.to_protobuf(authentication.enrol(self._fleet, peer, request))
            authentication.require_enrolled(self._fleet, peer)
            return rpc.to_protobuf(FleetGateway(self._fleet, peer.name, erased).call(call, request))

        threads = self._uploaders if call == UPLOAD_CLIP else self._threads
        return await asyncio.get_running_loop().run_in_executor(threads, answer)

    async def _relay(self, message: Message, context: Any) -> Message:
        peer, request = _caller(context), rpc.from_protobuf(message, FlowerRequest)

        def require_access() -> None:
            authentication.require_unexpired(self._fleet, peer)
            authentication.require_enrolled(self._fleet, peer)
            FleetGateway(self._fleet, peer.name).require_job_consent()

        loop = asyncio.get_running_loop()
        await loop.run_in_executor(self._threads, require_access)
        if request.route not in routes.ROUTES or not _TIME.fullmatch(request.timestamp):
            raise InputError("that is not a signed call to one of the fleet's routes")
        headers = routes.headers(peer.key, request.timestamp, request.signature[:128], self._secret)
        status, body = await self._link.post(routes.PREFIX + request.route, headers, request.body)
        if request.route == routes.PULL:  # the robot may have been isolated while it waited
            await loop.run_in_executor(self._threads, require_access)
        if status != 200:
            raise RefusedError(f"the SuperLink says: {body.decode(errors='replace')}")
        return rpc.to_protobuf(FlowerReply(body=body))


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


async def _serve(stop: Callable[[], object]) -> None:
    fleet = Fleet(Path(sys.argv[1]))
    link_port, secret = int(sys.argv[2]), os.environ[SECRET_VARIABLE]

    def coordinator_answers() -> bool:
        with suppress(httpx.TransportError):
            url, headers = f"http://127.0.0.1:{link_port}/health", {routes.SECRET_HEADER: secret}
            return httpx.get(
                url, headers=headers, timeout=2, trust_env=False, verify=False
            ).is_success
        return False

    server = grpc.aio.server(interceptors=[_Guard()], options=_OPTIONS)
    add_GatewayServicer_to_server(_Servicer(fleet, link_port, secret), server)
    server.add_secure_port(fleet.settings.listening, _credentials(fleet.path / "keys"))
    await server.start()
    monitor.start(fleet, coordinator_answers)
    await asyncio.to_thread(stop)
    await server.stop(0.5)


if __name__ == "__main__":
    processes.run_part("gateway", lambda stop: asyncio.run(_serve(stop.wait)))
