"""A small S3 on loopback, which can stall, or lack DeleteObjects as some real stores do."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

_DATE = "Mon, 07 Jan 2030 08:00:00 GMT"


class MockBucket(ThreadingHTTPServer):
    """Clear `flowing` to stall every request. Each one that waits releases `stalled`."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"s3://fleet?endpoint=http://127.0.0.1:{self.server_port}&region=local"
        self.objects: dict[str, bytes] = {}
        self.calls: list[str] = []
        self.deletes_in_bulk = True
        self.flowing, self.stalled = threading.Event(), threading.Semaphore(0)
        self.flowing.set()


@contextmanager
def serving() -> Iterator[MockBucket]:
    with MockBucket() as bucket:
        threading.Thread(target=bucket.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield bucket
        finally:
            bucket.flowing.set()
            bucket.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: MockBucket

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.calls.append(self.command)
        if not self.server.flowing.is_set():
            self.server.stalled.release()
            self.server.flowing.wait()
        status, reply = self._reply(body)
        self.send_response(status)
        for header in ("Content-Length", str(len(reply))), ("ETag", "1"), ("Last-Modified", _DATE):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(reply)

    do_GET = do_PUT = do_POST = do_DELETE = answer  # noqa: N815

    def _reply(self, body: bytes) -> tuple[int, bytes]:
        url, objects = urlsplit(self.path), self.server.objects
        name, _, key = unquote(url.path)[1:].partition("/")
        if name != "fleet":
            return 404, b"<Error><Code>NoSuchBucket</Code></Error>"
        if self.command == "PUT":
            objects[key] = body
            return 200, b""
        if self.command == "POST":
            return self._delete_objects(re.findall(r"<Key>(.*?)</Key>", body.decode()))
        if not key:
            prefix = parse_qs(url.query).get("prefix", [""])[0]
            listed = "".join(
                f"<Contents><Key>{place}</Key><Size>{len(data)}</Size>"
                "<LastModified>2030-01-07T08:00:00Z</LastModified></Contents>"
                for place, data in sorted(objects.items())
                if place.startswith(prefix)
            )
            return 200, f"<ListBucketResult>{listed}</ListBucketResult>".encode()
        if key not in objects:
            return 404, b"<Error><Code>NoSuchKey</Code></Error>"
        if self.command == "GET":
            return 200, objects[key]
        del objects[key]
        return 204, b""

    def _delete_objects(self, keys: list[str]) -> tuple[int, bytes]:
        if not self.server.deletes_in_bulk:
            return 400, b"<Error><Code>NotImplemented</Code></Error>"
        for key in keys:
            self.server.objects.pop(key, None)
        deleted = "".join(f"<Deleted><Key>{key}</Key></Deleted>" for key in keys)
        return 200, f"<DeleteResult>{deleted}</DeleteResult>".encode()

    def log_message(self, format: str, *args: object) -> None:
        pass
