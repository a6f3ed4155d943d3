"""A gRPC server on h2's server side, in the test's own event loop. The test says what it answers."""

import asyncio
from urllib.parse import quote

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.settings import Settings


class PeerCall:
    """One call, as the server sees it."""

    def __init__(self, connection, stream_id, headers):
        self.connection, self.stream_id, self.headers = connection, stream_id, headers
        self.method = headers[":path"].rpartition("/")[2]
        self.was_cancelled = False
        self._data, self._messages, self._answered = b"", asyncio.Queue(), False

    async def receive(self):
        """None once the client has ended its side, or cancelled."""
        return await self._messages.get()

    def send(self, message):
        http, data = self.connection.http, b"\0" + len(message).to_bytes(4, "big") + message
        self._start_answer()
        for start in range(0, len(data), http.max_outbound_frame_size):
            http.send_data(self.stream_id, data[start : start + http.max_outbound_frame_size])
        self.connection.flush()

    def end(self, status=0, message=""):
        self._start_answer()
        trailers = [("grpc-status", str(status)), ("grpc-message", quote(message))]
        self.connection.http.send_headers(self.stream_id, trailers, end_stream=True)
        self.connection.flush()

    def take(self, event):
        if not isinstance(event, events.DataReceived):
            self.was_cancelled = isinstance(event, events.StreamReset)
            self._messages.put_nowait(None)
            return
        self._data += event.data
        while len(self._data) >= 5 and len(self._data) >= (end := 5 + int.from_bytes(self._data[1:5], "big")):
            self._messages.put_nowait(self._data[5:end])
            self._data = self._data[end:]

    def _start_answer(self):
        if not self._answered:
            self._answered = True
            self.connection.http.send_headers(self.stream_id, [(":status", "200")])


class PeerConnection(asyncio.Protocol):
    def __init__(self, peer):
        self._peer, self._calls = peer, {}
        self.http = H2Connection(H2Configuration(client_side=False, header_encoding="utf-8"))
        self.http.local_settings = Settings(client=False, initial_values=peer.settings)

    def connection_made(self, transport):
        self.transport = transport
        self._peer.connections.append(self)
        self.http.initiate_connection()
        self.flush()

    def data_received(self, data):
        for event in self.http.receive_data(data):
            if isinstance(event, events.RequestReceived):
                self._calls[event.stream_id] = call = PeerCall(self, event.stream_id, dict(event.headers))
                self._peer.tasks.append(asyncio.create_task(self._peer.answer(call)))
            elif isinstance(event, (events.DataReceived, events.StreamEnded, events.StreamReset)):
                self._calls[event.stream_id].take(event)
            if isinstance(event, events.DataReceived):
                self.http.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        self.flush()

    def flush(self):
        self.transport.write(self.http.data_to_send())


class Peer:
    """`async with Peer(answer) as peer:`, where `answer(call)` is a coroutine function."""

    def __init__(self, answer, settings=None):
        self.answer, self.settings = answer, settings or {}
        self.connections, self.tasks = [], []

    async def __aenter__(self):
        self._server = await asyncio.get_running_loop().create_server(lambda: PeerConnection(self), "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        self.hang_up()
        for task in self.tasks:
            if not task.cancel():
                task.result()

    def hang_up(self):
        for connection in self.connections:
            connection.transport.abort()


async def until(condition):
    for _ in range(2000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError("timed out")
