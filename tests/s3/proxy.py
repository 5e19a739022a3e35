"""An HTTP proxy in front of the tests' S3 server, which counts requests and injects faults."""

import contextlib
import http.client
import http.server
import threading
import time
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit

THROTTLE, SERVER_ERROR, REFUSED = "throttle", "server error", "refused"
OUTAGE = "outage"  # the connection is closed, and the server never sees the request
LOST_REPLY = "lost reply"  # the server acts, and then the connection is closed
CUT_BODY = "cut body"  # the reply ends half way
PASSING_FAULTS = (THROTTLE, SERVER_ERROR, OUTAGE, LOST_REPLY, CUT_BODY)

_ERRORS = {
    THROTTLE: (503, "SlowDown"),
    SERVER_ERROR: (500, "InternalError"),
    REFUSED: (403, "InvalidAccessKeyId"),
}
_HOP_HEADERS = {"connection", "expect", "transfer-encoding"}


@dataclass
class Request:
    method: str
    """HTTP's, or LIST."""
    key: str
    """For LIST, the prefix."""
    headers: dict
    size: int
    reply_size: int = 0
    fault: str | None = None


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # clients get killed
            super().handle()

    def _serve(self):
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:
            raise ConnectionError
        url = urlsplit(self.path)
        query, method = parse_qs(url.query), self.command
        key = unquote(url.path).lstrip("/").partition("/")[2]
        if "list-type" in query:
            method, key = "LIST", query.get("prefix", [""])[0]
        request = Request(method, key, dict(self.headers), size)
        with self.server.serving(request):
            request.fault = self.server.fault(request)
            time.sleep(self.server.latency)
            reply = self._answer(request, body)
        if reply is None or request.fault == LOST_REPLY:
            raise ConnectionError
        status, headers, content = reply
        request.reply_size = len(content)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if request.fault == CUT_BODY:
            self.wfile.write(content[: len(content) // 2])
            raise ConnectionError
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _answer(self, request, body):
        if request.fault == OUTAGE:
            return None
        if request.fault in _ERRORS:
            status, code = _ERRORS[request.fault]
            # Some real servers quote the caller's credentials too.
            message = " ".join(self.headers.get(n, "") for n in self.server.quoted_headers)
            content = f"<Error><Code>{code}</Code><Message>{code} {message}</Message></Error>"
            content = b"" if self.command == "HEAD" else content.encode()
            return status, {"Content-Length": len(content)}, content
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream, timeout=60)
        with contextlib.closing(upstream):
            upstream.request(self.command, self.path, body, _end_to_end(self.headers))
            reply = upstream.getresponse()
            headers, content = _end_to_end(reply.headers), reply.read()
        if "Content-Length" not in reply.headers:
            headers["Content-Length"] = len(content)
        return reply.status, headers, content


def _end_to_end(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _HOP_HEADERS}


class Proxy(http.server.ThreadingHTTPServer):
    """Set `fault` to a function from a `Request` to a fault or None. It may block."""

    request_queue_size = 256
    quoted_headers = ("Authorization", "X-Amz-Security-Token")

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.port = upstream, self.server_address[1]
        self.latency = 0.0
        self.requests, self.in_flight = [], []
        self._lock = threading.Lock()
        self.heal()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    @contextlib.contextmanager
    def serving(self, request):
        with self._lock:
            self.requests.append(request)
            self.in_flight = [*self.in_flight, request]
        try:
            yield
        finally:
            with self._lock:
                self.in_flight = [other for other in self.in_flight if other is not request]

    def heal(self):
        self.fault = lambda request: None

    def fail_all(self, fault):
        self.fault = lambda request: fault

    def take_requests(self):
        with self._lock:
            requests, self.requests = self.requests, []
        return requests
