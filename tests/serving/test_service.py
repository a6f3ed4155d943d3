"""A request's failure paths, with no Triton: a gRPC peer in the test's own loop plays its part."""

import asyncio
import contextlib

import numpy as np
import pytest
from tritonclient.grpc import model_config_pb2, service_pb2

from tests.support.grpc_peer import Peer, until
from tritok import Processor, RequestError
from tritok.contract.messages import PARAMETER, Notices, question_in, to_wire
from tritok.contract.tensors import ENGINE_INPUTS, ENGINE_OUTPUTS
from tritok.errors import EngineError, NotReadyError
from tritok.gateway.errors import as_api_error
from tritok.repository.writer import model_config
from tritok.serving import origin, service
from tritok.serving.engine_client import channel
from tritok.serving.engine_client.engine import EngineClient
from tritok.serving.engine_client.triton import TritonClient
from tritok.serving.metrics import Series
from tritok.serving.origin import Origin
from tritok.serving.service import Service, repeat
from tritok.serving.sharing import Admission
from tritok.serving.tensors import pack_prompts

HI = {"text_input": b"Hi", "stream": True}
LONG = {"text_input": b"a" * 200_000, "truncate": True}


def step(text="", last=False):
    message = service_pb2.ModelStreamInferResponse()
    response = message.infer_response
    response.parameters["triton_final_response"].bool_param = last
    for name, values in (("output_ids", [[list(text.encode())]]), ("sequence_length", [[len(text)]])):
        array = np.array(values, np.int32)
        response.outputs.add(name=name, datatype="INT32", shape=array.shape)
        response.raw_output_contents.append(array.tobytes())
    return message.SerializeToString()


def question_of(request):
    return question_in({PARAMETER: request.parameters[PARAMETER].string_param})


def failure(text):
    return service_pb2.ModelStreamInferResponse(error_message=text).SerializeToString()


class Rig:
    """A `Service`, and the Triton that it calls. The engine sends `script` to each request, and then stays silent."""

    def __init__(self, processor, version):
        self.processor, self.version = processor, version
        self.backend = "python"
        self.has_feed, self.feed = False, None
        self.script, self.events = [], []
        self.requests, self.stops, self.calls = [], [], []
        self.preprocessing_may_answer = asyncio.Event()
        self.is_silent, self.ticket = False, ""

    async def answer(self, call):
        self.calls.append(call)
        if call.method == "ModelStreamInfer":
            while (data := await call.receive()) is not None:
                self._take(call, service_pb2.ModelInferRequest.FromString(data))
            return
        data = await call.receive()
        if self.is_silent:
            return
        if call.method == "ModelInfer":
            self.ticket = question_of(service_pb2.ModelInferRequest.FromString(data)).ticket
            await self.preprocessing_may_answer.wait()
            packed = pack_prompts(self.processor.preprocessor.prepare([LONG])).tobytes()
            reply = service_pb2.ModelInferResponse(outputs=[{"name": "PACKED_PROMPTS"}], raw_output_contents=[packed])
        elif call.method == "ModelConfig":
            config = model_config("tensorrt_llm", ENGINE_INPUTS, ENGINE_OUTPUTS)
            config.model_transaction_policy.CopyFrom(model_config_pb2.ModelTransactionPolicy(decoupled=True))
            config.backend = self.backend
            reply = service_pb2.ModelConfigResponse(config=config)
        else:
            reply = service_pb2.ServerMetadataResponse(version=self.version)
        call.send(reply.SerializeToString())
        call.end()

    def _take(self, call, request):
        if type(question_of(request)).__name__ == "OpenFeed":
            self.feed = call
            call.send(step(last=not self.has_feed))
            return
        if any(tensor.name == "stop" for tensor in request.inputs):
            self.stops.append(request.id)
            return
        self.requests.append(request.id)
        for message in self.script:
            call.send(message)

    def start(self, *rows):
        return asyncio.create_task(self.service.serve(rows, self.events.append))

    def counted(self):
        amounts = self.service.metrics.take().items()
        return {s.label_value: n for s, n in amounts if s.name in ("finished_total", "refusals_total")}

    @property
    def text(self):
        return "".join(event.delta.text for event in self.events)


@contextlib.asynccontextmanager
async def rig_for(model, our_engine=True, version="2.51.0", is_edited=False, notices="", **flags):
    processor = Processor.from_pretrained(model, **flags)
    rig, settings = Rig(processor, version), processor.preprocessor.settings
    async with Peer(rig.answer) as rig.peer:
        engine, admission = EngineClient(TritonClient(rig.peer.address), our_engine), Admission(settings.max_requests)
        preprocessor = None if is_edited else processor.preprocessor
        rig.service = Service(settings, engine, admission, processor.postprocessor, preprocessor, Notices(notices))
        yield rig
        # However its requests ended, none keeps its place.
        assert admission.own == 0


async def test_a_stream_is_emitted_but_for_its_last_event_and_a_whole_reply_is_returned(byte_model):
    async with rig_for(byte_model) as rig:
        rig.script = [step("lo"), step("w"), step("!", last=True)]
        [closing] = await rig.start(HI)
        assert (rig.text, closing.delta.text, closing.delta.finish_reason) == ("low", "!", "stop")
        whole = await rig.start({"text_input": b"a"}, {"text_input": b"b"})
        assert [(event.row, event.delta.text) for event in whole] == [(0, "low!"), (1, "low!")]
        assert (rig.stops, rig.counted()) == ([], {"stop": 3})


async def test_responses_that_look_alike_keep_their_own_tokens(byte_model):
    """Token 1 has the bytes of its own `sequence_length`."""
    async with rig_for(byte_model) as rig:
        rig.script = [*map(step, ("\1", "l", "o", "\1", "w t", "", "i", "d")), step("e", last=True)]
        [closing] = await rig.start(HI)
        assert rig.text + closing.delta.text == "\1lo\1w tide"


async def test_a_worn_feed_serves_its_streams_and_takes_no_new_one(byte_model, monkeypatch):
    monkeypatch.setattr("tritok.serving.engine_client.feed.MOST_RESPONSES", 1)
    async with rig_for(byte_model) as rig:
        rig.has_feed = True
        tasks = [rig.start(HI)]
        await until(lambda: rig.requests)
        worn = rig.feed
        worn.send(step("\0l"))
        await until(lambda: rig.text == "l")
        tasks.append(rig.start(HI))
        await until(lambda: len(rig.requests) == 2)
        assert rig.feed is not worn
        worn.send(step("\0o"))
        await until(lambda: rig.text == "lo")
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def test_tokens_come_early_by_the_feed_and_none_is_lost_when_it_fails(byte_model):
    async with rig_for(byte_model) as rig:
        rig.has_feed = True
        task = rig.start(HI)
        await until(lambda: rig.requests)
        # Pairs of a request's number and a token. Number 1 is nobody's.
        rig.feed.send(step("\0l\1x\0o"))
        await until(lambda: rig.text == "lo")
        rig.feed.send(failure("std::bad_alloc"))
        rig.calls[-1].send(step("low"))
        rig.calls[-1].send(step("!", last=True))
        [closing] = await task
        assert rig.text + closing.delta.text == "low!"


@pytest.mark.parametrize(
    ("sent", "kind", "status", "words"),
    [
        ("std::bad_alloc", EngineError, 500, "bad_alloc"),
        ("invalid request: it only sounds like one", EngineError, 500, "sounds like"),
        ("expected 2 dims, provided 1 dims\n\nAt:\n  /secret.py", EngineError, 500, "1 dims The engine .*tritok check"),
        ("Request for unknown model: 'tensorrt_llm'", NotReadyError, 503, "unknown model"),
        (to_wire(RequestError("internal error: it only sounds like one")), RequestError, 400, "sounds like"),
        (f"in ensemble 'x', {to_wire(RequestError('full', 'busy'))}", RequestError, 503, "^full$"),
    ],
)
async def test_an_error_in_mid_stream_keeps_its_kind_and_the_text_before_it(byte_model, sent, kind, status, words):
    async with rig_for(byte_model) as rig:
        rig.script = [step("low"), failure(sent)]
        with pytest.raises(kind, match=words) as error:
            await rig.start(HI)
        assert (type(error.value), as_api_error(error.value).status, rig.text) == (kind, status, "low")
        assert "secret" not in str(error.value)
        rig.script = [step("next", last=True)]
        assert (await rig.start(HI))[0].delta.text == "next"


async def test_a_lost_connection_is_an_error_and_the_next_request_connects_again(byte_model):
    async with rig_for(byte_model) as rig:
        rig.script = [step("low")]
        task = rig.start(HI)
        await until(lambda: rig.events)
        rig.peer.hang_up()
        with pytest.raises(NotReadyError, match="connection was lost"):
            await task
        rig.script = [step("next", last=True)]
        assert (await rig.start(HI))[0].delta.text == "next"
        assert rig.counted() == {"error": 1, "stop": 1}


async def test_a_stream_that_triton_closes_early_is_no_reply(byte_model):
    async with rig_for(byte_model) as rig:
        rig.script = [step("low")]
        task = rig.start(HI)
        await until(lambda: rig.events)
        rig.calls[-1].end()
        with pytest.raises(EngineError, match="without an answer"):
            await task


async def test_our_engine_is_stopped_for_a_client_that_leaves_and_for_a_stop_string(byte_model):
    async with rig_for(byte_model) as rig:
        rig.script = [step("low tide")]
        task = rig.start(HI)
        await until(lambda: rig.events)
        task.cancel()
        [closing] = await rig.start(HI | {"stop_words": [b" t"]})
        assert closing.delta.text == "low"
        await until(lambda: len(rig.stops) == 2)
        assert rig.stops == rig.requests
        assert not any(call.was_cancelled for call in rig.calls)
        assert rig.counted() == {"cancelled": 1, "stop": 1}


@pytest.mark.parametrize(("version", "at_once"), [("2.51.0", False), ("2.71.0", True)])
async def test_another_engine_is_cancelled_and_only_an_old_triton_waits_for_a_pause(byte_model, version, at_once):
    async with rig_for(byte_model, our_engine=False, version=version) as rig:
        rig.script = [step("low tide")]
        await rig.service.serve([HI | {"stop_words": [b" t"]}], rig.events.append)
        waits = [task for task in asyncio.all_tasks() if task.get_coro().__name__ == "_cancel_in_a_pause"]
        assert bool(waits) != at_once
        await until(lambda: rig.calls[-1].was_cancelled)
        assert rig.stops == []


@pytest.mark.parametrize(("version", "cancels"), [("2.51.0", False), ("2.56.0", True)])
async def test_nvidias_engine_gets_the_stop_that_leaks_only_where_cancelling_is_unsafe(byte_model, version, cancels):
    async with rig_for(byte_model, our_engine=False, version=version) as rig:
        rig.backend, rig.script = "tensorrtllm", [step("low tide")]
        await rig.service.serve([HI | {"stop_words": [b" t"]}], rig.events.append)
        await until(lambda: rig.stops or rig.calls[-1].was_cancelled)
        assert (rig.calls[-1].was_cancelled, bool(rig.stops)) == (cancels, not cancels)


async def test_a_traced_request_has_a_stream_of_its_own_and_two_with_one_id_are_stopped_apart(byte_model):
    traceparent = f"00-{'a' * 32}-{'b' * 16}-01"
    async with rig_for(byte_model) as rig:
        rig.script = [step("a", last=True)]
        for own in (Origin("same"), Origin.from_client("same", traceparent), Origin("same")):
            origin.current.set(own)
            await rig.service.serve([HI], rig.events.append)
        streams = [call.headers.get("traceparent") for call in rig.calls if call.method == "ModelStreamInfer"]
        assert streams == [None, traceparent]
        assert len(set(rig.requests)) == 3 and all(name.startswith("same") for name in rig.requests)


async def test_one_prompt_that_fails_stops_the_others(byte_model):
    async with rig_for(byte_model) as rig:
        task = rig.start(HI, HI, HI)
        await until(lambda: len(rig.requests) == 3)
        rig.calls[-1].send(failure("out of memory"))
        with pytest.raises(EngineError, match="out of memory"):
            await task
        await until(lambda: set(rig.stops) == set(rig.requests))


async def test_a_prompt_that_the_engine_cannot_take_is_refused_before_any_is_sent(byte_model):
    async with rig_for(byte_model) as rig:
        with pytest.raises(RequestError, match="no input min_p") as error:
            await rig.start(HI | {"min_p": 0.0}, HI | {"min_p": 0.5})
        assert (error.value.fields, rig.requests, rig.counted()) == (("min_p",), [], {"unsupported": 1})


async def test_a_host_or_a_filter_that_raises_still_stops_the_engine(byte_model, tmp_path):
    (tmp_path / "exits.py").write_text(
        "class Filter:\n    def feed(self, text): raise SystemExit if 'x' in text else None\n"
        "def reply_filter(): return Filter()"
    )
    async with rig_for(byte_model, plugin=tmp_path / "exits.py") as rig:
        rig.script = [step("x")]
        with pytest.raises(EngineError, match=r"exits\.py failed: its filter's feed raised SystemExit"):
            await rig.start(HI)
        await until(lambda: rig.stops == rig.requests)
    async with rig_for(byte_model) as rig:
        rig.script = [step("x")]
        with pytest.raises(ZeroDivisionError):
            await rig.service.serve([HI], lambda _: 1 / 0)
        await until(lambda: rig.stops == rig.requests)


async def test_preprocessing_can_tell_that_a_client_has_left(byte_model):
    async with rig_for(byte_model, is_edited=True) as rig:
        task = rig.start(LONG)
        await until(lambda: rig.ticket)
        assert service.is_held(rig.ticket)
        task.cancel()
        await until(task.done)
        assert (service.is_held(rig.ticket), rig.requests, rig.counted()) == (False, [], {"cancelled": 1})


async def test_a_long_prompt_goes_to_a_worker_and_not_through_triton(byte_model):
    async with rig_for(byte_model) as rig:
        rig.script = [step("low", last=True)]
        [reply] = await rig.start(LONG)
        assert reply.delta.text == "low" and not any(call.method == "ModelInfer" for call in rig.calls)


async def test_a_silent_connection_fails_its_streams_and_is_replaced(byte_model, monkeypatch):
    monkeypatch.setattr(channel, "PROBE_SECONDS", 1)
    monkeypatch.setattr(channel, "SILENT_SECONDS", 2)
    async with rig_for(byte_model) as rig:
        task = rig.start(HI)
        # A server that answers the question may be silent otherwise for any time.
        await until(lambda: sum(call.method == "ServerLive" for call in rig.calls) == 2)
        assert not task.done()
        rig.is_silent = True
        with pytest.raises(NotReadyError, match="silent"):
            await task
        rig.is_silent, rig.script = False, [step("next", last=True)]
        assert (await rig.start(HI))[0].delta.text == "next"
        assert len(rig.peer.connections) == 2


async def test_each_new_connection_is_checked_before_it_carries_a_request(byte_model):
    async def check_server(client):
        if not await client.cancels_safely():
            raise NotReadyError("another server")

    async with rig_for(byte_model, version="2.71.0") as rig:
        rig.service.engine.client = TritonClient(rig.peer.address, check_server=check_server)
        rig.script = [step("low", last=True)]
        await rig.start(HI)
        rig.peer.hang_up()
        await until(lambda: not rig.service.engine.client.connection)
        rig.version = "2.51.0"
        with pytest.raises(NotReadyError, match="another server"):
            await rig.start(HI)
        assert len(rig.requests) == 1


async def test_an_answer_that_preprocessing_lost_ends_in_an_error(byte_model, monkeypatch):
    monkeypatch.setattr(service, "PREPARE_SECONDS", 0.01)
    async with rig_for(byte_model, is_edited=True, max_fetch_seconds=0.001) as rig:
        with pytest.raises(EngineError, match="preprocessing gave no answer"):
            await rig.start(LONG)


async def test_a_fault_that_serve_reports_ends_every_request(byte_model, tmp_path):
    async with rig_for(byte_model, notices=str(tmp_path)) as rig:
        tasks = [rig.start(HI), rig.start(HI)]
        await until(lambda: len(rig.requests) == 2)
        Notices(str(tmp_path)).post_fault("The process of the model tensorrt_llm died.")
        rig.service.fail_on_fault()
        for task in tasks:
            with pytest.raises(EngineError, match="tensorrt_llm died"):
                await task


async def test_a_periodic_task_that_fails_is_tried_again_and_each_new_failure_is_logged(caplog):
    errors = [KeyError(1), KeyError(1), OSError(2)]

    def action():
        if errors:
            raise errors.pop(0)

    task = asyncio.create_task(repeat(0, action))
    await until(lambda: not errors)
    task.cancel()
    assert len(caplog.records) == 2


def test_a_histogram_is_cumulative():
    metrics = service.Metrics()
    metrics.first_text(0.002)
    metrics.first_text(99)
    counts, name = metrics.take(), "time_to_first_token_seconds"
    assert [counts[Series(name, "_bucket", "le", bound)] for bound in ("0.001", "0.0025", "10", "+Inf")] == [0, 1, 1, 2]
    assert not metrics.take()
