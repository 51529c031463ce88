"""An HTTP proxy on loopback that counts what is uploaded through it, and misbehaves on demand."""

import http.client
import threading
from contextlib import closing, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class Request:
    method: str
    target: str
    # Names in lower case.
    headers: dict[str, str]
    body: bytes


@dataclass
class Response:
    status: int
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)


def error(status, code, message=""):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(status, body.encode())


class Proxy:
    def __init__(self, upstream):
        self.uploaded_bytes = 0
        self.fired = 0
        self.heal()
        self._upstream = urlsplit(upstream).netloc
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.answer = self._answer
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def inject(self, fault, when=lambda request: True):
        """`fault(request, forward)` answers in the server's place. An answer of None hangs up."""
        self._rule = fault, when

    def heal(self):
        self.inject(None, lambda request: False)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def _answer(self, request):
        fault, when = self._rule
        with self._lock:
            self.uploaded_bytes += len(request.body)
            self.fired += (fires := bool(when(request)))
        return fault(request, self._forward) if fires else self._forward(request)

    def _forward(self, request):
        with closing(http.client.HTTPConnection(self._upstream, timeout=30)) as connection:
            connection.request(request.method, request.target, request.body, request.headers)
            answer = connection.getresponse()
            headers = {name.lower(): value for name, value in answer.getheaders()}
            return Response(answer.status, answer.read(), headers)


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with suppress(ConnectionError):  # The client has given up.
            super().handle()

    def log_message(self, *_):
        pass

    def _relay(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(length := int(headers.get("content-length", 0)))
        request = Request(self.command, self.path, headers, body)
        if len(body) < length or (response := self.server.answer(request)) is None:
            self.close_connection = True
            return
        if self.command != "HEAD" or "content-length" not in response.headers:
            response.headers["content-length"] = str(len(response.body))
        self.send_response_only(response.status)
        for name, value in response.headers.items():
            if name not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(response.body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _relay
