"""The gRPC client against h2's server side."""

import asyncio

import pytest
from h2.settings import SettingCodes
from hyperframe.frame import GoAwayFrame
from tritonclient.grpc import service_pb2

from tests.support.grpc_peer import Peer, until
from tritok.errors import NotReadyError
from tritok.serving.engine_client.channel import UNAVAILABLE, CallError, Channel
from tritok.serving.engine_client.triton import TritonClient


async def echo_back(call):
    while (message := await call.receive()) is not None:
        call.send(message)
    if not call.was_cancelled:
        call.end()


async def test_a_large_message_passes_flow_control_and_holds_up_no_small_one():
    async with Peer(echo_back) as peer:
        channel = await Channel.connect(peer.address)
        large, small = channel.open("/Large"), channel.open("/Small")
        message = bytes(range(256)) * 12_000
        large.send(message, last=True)
        small.send(b"")
        small.send(b"tide")
        assert [await small.receive(), await small.receive()] == [b"", b"tide"]
        assert large.unsent
        assert await large.receive() == message
        await until(lambda: list(channel.calls) == [small.stream_id])


async def test_an_error_has_its_status_and_text_even_before_the_request_is_sent_whole():
    async def refuse(call):
        call.end(3, "潮 is 100% wrong")

    async with Peer(refuse) as peer:
        channel = await Channel.connect(peer.address)
        call = channel.open("/Any")
        call.send(bytes(1_000_000), last=True)
        with pytest.raises(CallError, match="潮 is 100% wrong") as error:
            await call.receive()
        assert error.value.status == 3
        await until(lambda: peer.connections[0].http.open_inbound_streams == 0)


async def test_a_server_that_shuts_down_still_finishes_the_calls_that_it_has():
    async with Peer(echo_back) as peer:
        channel = await Channel.connect(peer.address)
        running, too_late = channel.open("/Running"), channel.open("/TooLate")
        running.send(b"one")
        assert await running.receive() == b"one"
        # Sent by hand, since h2 would take its own connection for closed.
        peer.connections[0].transport.write(GoAwayFrame(last_stream_id=running.stream_id).serialize())
        with pytest.raises(CallError, match="shutting down") as error:
            await too_late.receive()
        assert (error.value.status, channel.usable) == (UNAVAILABLE, False)
        running.send(b"two")
        assert await running.receive() == b"two"


async def test_a_lost_connection_ends_every_call():
    async with Peer(echo_back) as peer:
        channel = await Channel.connect(peer.address)
        calls = [channel.open("/Any") for _ in range(3)]
        peer.hang_up()
        for call in calls:
            with pytest.raises(CallError, match="connection was lost"):
                await call.receive()


async def test_the_servers_limit_on_streams_opens_more_connections():
    async def answer(call):
        await call.receive()
        await until(lambda: len(peer.tasks) >= 5)
        call.send(service_pb2.ModelReadyResponse(ready=True).SerializeToString())
        call.end()

    async with Peer(answer, {SettingCodes.MAX_CONCURRENT_STREAMS: 2}) as peer:
        client = TritonClient(peer.address)
        await asyncio.gather(*(client.check_ready("model") for _ in range(5)))
        assert len(peer.connections) == 3


async def test_a_port_that_speaks_another_protocol_is_named():
    async def http_1(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(http_1, "127.0.0.1", 0) as server:
        client = TritonClient(f"127.0.0.1:{server.sockets[0].getsockname()[1]}", "Check the port.")
        with pytest.raises(NotReadyError, match=r"does not speak plain gRPC\)\. Check the port"):
            await client.check_ready("model")
