"""The transport on real sockets, with a small app in place of the APIs."""

import asyncio
import json
import logging
import resource
import socket
import ssl
import threading
from contextlib import contextmanager, suppress

import h11
import httpx

from plimsoll_launcher.nodes.child_configs import frontend_config
from plimsoll_launcher.nodes.placement import Placement
from plimsoll_launcher.settings.parsing import read_settings
from plimsoll_proto.listening import listen
from plimsoll_proto.sizes import MIB
from plimsoll_router.errors import RequestError
from plimsoll_router.frontend.api.app import create_app
from plimsoll_router.frontend.api.refusals import error_body
from plimsoll_router.frontend.requests.byte_budget import ByteBudget, Charge
from plimsoll_router.frontend.requests.keys import Keys
from plimsoll_router.frontend.transport.event_loop import new_event_loop
from plimsoll_router.frontend.transport.http_server import HttpServer
from plimsoll_router.telemetry import record
from tests.support.certificates import client_context
from tests.support.server import PATIENCE, wait_until

PAYLOAD_LIMIT = 100_000
DEFAULT_FLAGS = {"payload_limit": PAYLOAD_LIMIT, "client_timeout": PATIENCE, "grpc_port": 0}


def config_with(**flags):
    flags = DEFAULT_FLAGS | flags
    return frontend_config(Placement(read_settings(flags, {}).settings, 1, range(1), []))


def call_app(service, method, path, **options):
    """One request to the real routes, with no server around them."""

    def app(scope, receive, send):
        state = {"charge": Charge(service.budget), "client": record.Client()}
        return create_app(service)(scope | {"state": state}, receive, send)

    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as http:
            return await http.request(method, f"http://router{path}", **options)

    return asyncio.run(call())


class LoopThread:
    """An event loop beside the test, so that the test can use blocking clients."""

    def __enter__(self):
        self.loop, self.errors = new_event_loop(), []
        self.loop.set_exception_handler(lambda _, context: self.errors.append(context))
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        assert not self.errors

    def submit(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop)

    def run(self, coroutine):
        return self.submit(coroutine).result(PATIENCE)


def start(status=200, headers=()):
    return {"type": "http.response.start", "status": status, "headers": headers}


def body(data, more=False):
    return {"type": "http.response.body", "body": data, "more_body": more}


class App:
    """Echoes the request, except on the paths that are its methods."""

    def __init__(self):
        self.started, self.cancelled, self.returned = [], [], []
        self.released = asyncio.Event()
        self.pieces_sent = 0

    async def __call__(self, scope, receive, send):
        path = scope["path"]
        self.started.append(path)
        try:
            await getattr(self, f"on_{path[1:]}", self.echo)(scope, receive, send)
        except asyncio.CancelledError:
            self.cancelled.append(path)
            raise
        self.returned.append(path)

    async def echo(self, scope, receive, send):
        try:
            content = (await receive())["body"]
        except RequestError as error:
            status, echoed = error.status, {"error": str(error)}
        else:
            status, echoed = 200, {"body": content.decode("latin-1"), "path": scope["path"]}
            echoed["query"] = scope["query_string"].decode()
            echoed["headers"] = {n.decode(): v.decode("latin-1") for n, v in scope["headers"]}
            echoed["scheme"] = scope["scheme"]
            echoed["charged"] = scope["state"]["charge"].bytes
        await send(start(status))
        await send(body(json.dumps(echoed).encode()))

    async def on_ignore(self, scope, receive, send):
        await send(start(401))
        await send(body(b"no"))

    async def on_stream(self, scope, receive, send):
        await send(start())
        for piece in b"one ", b"", bytearray(b"two "):
            await send(body(piece, more=True))
        await send(body(b"three"))

    async def on_wait(self, scope, receive, send):
        await send(start())
        await self.released.wait()
        await send(body(b"done"))

    async def on_endless(self, scope, receive, send):
        await send(start())
        while True:
            await send(body(b"x" * 4096, more=True))
            self.pieces_sent += 1

    async def on_large(self, scope, receive, send):
        await send(start())
        await send(body(bytes(MIB)))


class _Tracebacks(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.lines = []

    def emit(self, record):
        self.lines.append(self.format(record))


class Served:
    def __init__(self, thread, app, budget_bytes, config):
        self.thread, self.app, self.refusals = thread, app, []
        self.budget, self.sockets, self.log = ByteBudget(budget_bytes), [], _Tracebacks()
        listener = listen("127.0.0.1", 0, "--port")
        self.address = listener.getsockname()
        self.url = f"http://127.0.0.1:{self.address[1]}"
        self.client_context = config.tls and client_context()
        keys = Keys(config, list)
        self.server = HttpServer(app, self.budget, config, keys, self._on_refusal, error_body)
        thread.run(self.server.start(listener))

    def _on_refusal(self, route, error, _):
        self.refusals.append((route, error.status))

    def connect(self, data=b"", receive_buffer=None, context=None):
        """With TLS it shakes hands too, unless `context` is False."""
        context = self.client_context if context is None else context
        connection = TlsClient(context) if context else Client()
        self.sockets.append(connection)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.settimeout(PATIENCE)
        connection.connect(self.address)
        connection.sendall(data)
        return connection

    def release(self):
        self.thread.loop.call_soon_threadsafe(self.app.released.set)


@contextmanager
def serving(app=None, budget_bytes=64 * MIB, **flags):
    """On the way out it checks that nothing is still charged, and that no traceback is unread."""
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with LoopThread() as thread:
        served = Served(thread, app or App(), budget_bytes, config_with(**flags))
        logging.getLogger("plimsoll_router").addHandler(served.log)
        try:
            yield served
        finally:
            for connection in served.sockets:
                connection.close()
            thread.run(served.server.close())
            logging.getLogger("plimsoll_router").removeHandler(served.log)
        wait_until(lambda: served.budget.used == 0)
        assert not served.log.lines


class Client(socket.socket):
    """Sends whatever it is given, and reads responses with h11, which is a strict parser."""

    unread = b""

    def response(self, method="GET"):
        """The status, the headers and the body."""
        parser = h11.Connection(h11.CLIENT)
        parser.send(h11.Request(method=method, target="/", headers=[("host", "test")]))
        parser.send(h11.EndOfMessage())
        if self.unread:
            parser.receive_data(self.unread)
        content = b""
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                parser.receive_data(self.recv(2**16))
            elif isinstance(event, h11.Data):
                content += event.data
            else:
                head = event
                assert isinstance(head, h11.Response)
        self.unread = parser.trailing_data[0]
        return head.status_code, {n.decode(): v.decode() for n, v in head.headers}, content

    def echoed(self):
        status, _, content = self.response()
        assert status == 200, content
        return json.loads(content)

    def rest(self):
        """All that arrives before the connection closes."""
        with self.makefile("rb") as file:
            return self.unread + file.read()


class TlsClient(Client):
    """Unlike an SSLSocket it can peek and close one side, and it shows the bytes on the wire."""

    def __init__(self, context):
        super().__init__()
        self.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.incoming, self.outgoing, self.plain = ssl.MemoryBIO(), ssl.MemoryBIO(), b""
        self.tls = context.wrap_bio(self.incoming, self.outgoing, server_hostname="127.0.0.1")

    def connect(self, address):
        """The handshake's last flight leaves with the first `sendall`."""
        super().connect(address)
        self._complete(self.tls.do_handshake)

    def encrypt(self, data):
        self.tls.write(data)
        return self.outgoing.read()

    def sendall(self, data):
        super().sendall(self.encrypt(data) if data else self.outgoing.read())

    def shutdown(self, how):
        with suppress(ssl.SSLWantReadError):
            self.tls.unwrap()
        self.sendall(b"")

    def recv(self, size, flags=0):
        with suppress(ssl.SSLEOFError, ssl.SSLZeroReturnError):
            self.plain = self.plain or self._complete(lambda: self.tls.read(2**16))
        data = self.plain[:size]
        if flags != socket.MSG_PEEK:
            self.plain = self.plain[size:]
        return data

    def recv_into(self, buffer):
        data = self.recv(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _complete(self, operation):
        while True:
            try:
                return operation()
            except ssl.SSLWantReadError:
                if self.outgoing.pending:
                    self.sendall(b"")
                if data := super().recv(2**16):
                    self.incoming.write(data)
                else:
                    self.incoming.write_eof()


def request(path, content=None, *headers, method=None, version="1.1"):
    method = method or ("GET" if content is None else "POST")
    lines = [f"{method} {path} HTTP/{version}", "Host: test", *headers]
    if content is not None:
        lines.append(f"Content-Length: {len(content)}")
    return "\r\n".join([*lines, "\r\n"]).encode() + (content or b"")
