"""Each check returns whether it held, and what it saw."""

from __future__ import annotations

import base64
import io
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from smoke.server import Server

Outcome = tuple[bool, Any]

QUESTION = json.dumps([{"role": "user", "content": "What is the capital of France?"}])
COUNTING = "1, 2, 3, 4,"
STORY = {"text_input": "Once upon a time", "max_tokens": 24, "temperature": 1.6}
SMALL_CACHE_TOKENS = 512
ADAPTER = "noise"


def _regex(pattern: str) -> dict[str, str]:
    return {"guided_decoding_guide_type": "regex", "guided_decoding_guide": pattern}


def _running(server: Server, **prompt: str) -> Iterator[Any]:
    """A long stream that has begun. It is dropped with the iterator."""
    events = server.stream(**(prompt or {"text_input": COUNTING}), max_tokens=server.long_reply_tokens, ignore_eos=True)
    next(events)
    return events


def _ends_well(events: Iterator[Any]) -> Outcome:
    *_, last = events
    return last.get("finish_reason") == "length", last


def a_chat_turn_ends(server: Server) -> Outcome:
    reply = server.ask(messages=QUESTION, max_tokens=500)
    return "Paris" in reply["text_output"] and reply["finish_reason"] == "stop", reply


def the_length_limit_holds(server: Server) -> Outcome:
    reply = server.ask(text_input=COUNTING, max_tokens=6, ignore_eos=True)
    return (reply["finish_reason"], reply["num_output_tokens"]) == ("length", 6), reply


def a_stream_equals_the_whole(server: Server) -> Outcome:
    body = {"text_input": COUNTING, "max_tokens": 12}
    events, whole = list(server.stream(**body)), server.ask(**body)
    return "".join(event["text_output"] for event in events) == whole["text_output"], (events, whole)


def a_stop_string_stops(server: Server) -> Outcome:
    reply = server.ask(text_input=COUNTING, max_tokens=40, stop_words=[", 7"])
    return reply["text_output"].endswith("6") and reply["finish_reason"] == "stop", reply


def only_a_seed_repeats(server: Server) -> Outcome:
    texts = [server.ask(**STORY, **seed)["text_output"] for seed in ({"seed": 1}, {"seed": 1}, {"seed": 2}, {}, {})]
    return texts[0] == texts[1] != texts[2] and texts[3] != texts[4], texts


def each_penalty_acts(server: Server) -> Outcome:
    body = {"text_input": COUNTING, "max_tokens": 24, "repetition_penalty": 1}
    plain = server.ask(**body)["text_output"]
    penalties = ({"repetition_penalty": 5}, {"presence_penalty": 20}, {"frequency_penalty": 20})
    texts = [server.ask(**body | penalty)["text_output"] for penalty in penalties]
    return plain not in texts, (plain, texts)


def penalties_leave_the_prompt_out(server: Server) -> Outcome:
    body = {"text_input": "tide " * 12 + "tide", "max_tokens": 1}
    texts = [server.ask(**body, frequency_penalty=penalty)["text_output"] for penalty in (0, 2)]
    return texts[0] == texts[1], texts


def a_bad_word_is_avoided(server: Server) -> Outcome:
    reply = server.ask(text_input="one, two, three, four,", max_tokens=4, bad_words=["five"])
    return "five" not in reply["text_output"], reply


def greedy_log_probs_are_not_zero(server: Server) -> Outcome:
    values = server.ask(text_input=STORY["text_input"], max_tokens=4, return_log_probs=True)["output_log_probs"]
    return len(values) == 4 and max(values) <= 0 and min(values) < -0.01, values


def each_sampled_token_has_one_log_prob_streamed_or_not(server: Server) -> Outcome:
    body = STORY | {"seed": 1, "ignore_eos": True, "return_log_probs": True}
    streamed = []
    for event in server.stream(**body):
        values = event.get("output_log_probs", [])
        # Triton writes a list of one as a number.
        if not isinstance(values, list):
            values = [values]
        streamed += values
    whole = server.ask(**body)["output_log_probs"]
    return len(streamed) == len(whole) == STORY["max_tokens"] and min(whole) < 0, (streamed, whole)


def a_guide_holds(server: Server) -> Outcome:
    reply = server.ask(messages=QUESTION, max_tokens=20, **_regex("(red|green)"))
    return reply["text_output"] in ("red", "green"), reply


def no_guide_harms_a_running_request(server: Server) -> Outcome:
    """Each may be refused or answered."""
    # The first guide starts the process that checks them, which can take longer than the stream.
    server.status(text_input=COUNTING, max_tokens=1, **_regex("red"))
    events = _running(server)
    harmful = (
        _regex(r"\p{L}+"),
        {"guided_decoding_guide_type": "ebnf_grammar", "guided_decoding_guide": "root ::= other"},
        _regex("red") | {"ignore_eos": True},
        _regex("red") | {"min_tokens": 8, "temperature": 1},
    )
    statuses = [server.status(text_input=COUNTING, max_tokens=10, **body) for body in harmful]
    if set(statuses) - {200, 400}:
        return False, statuses
    return _ends_well(events)


def a_dropped_stream_harms_nobody(server: Server) -> Outcome:
    _running(server)
    return the_length_limit_holds(server)


def the_engines_load_is_published(server: Server) -> Outcome:
    use = 0.0
    for _ in _running(server):
        use = server.metric("tritok_engine_kv_cache_use") + server.metric("nv_trt_llm_kv_cache_block_metrics fraction")
        if use:
            break
    return 0 < use <= 1, use


def the_workers_may_use_several_cores(server: Server) -> Outcome:
    from tritok.triton.processes import llm_workers

    cores = [len(worker.cpu_affinity()) for worker in llm_workers(server.process.pid)]
    return bool(cores) and min(cores) >= min(2, len(os.sched_getaffinity(0))), cores


def a_dead_worker_ends_the_streams_and_the_server(server: Server) -> Outcome:
    from tritok.triton.processes import llm_workers

    events = _running(server)
    for worker in llm_workers(server.process.pid):
        worker.kill()
    *_, last = events
    return "error" in last and server.exit_status(60) == 1, (last, server.process.returncode)


def a_dead_engine_ends_the_streams_and_not_the_server(server: Server) -> Outcome:
    events = _running(server)
    server.kill_engine()
    *_, last = events
    return "error" in last and server.exit_status(3) is None, (last, server.process.returncode)


def beams_run_and_not_with_a_guide(server: Server) -> Outcome:
    body = {"text_input": COUNTING, "max_tokens": 4}
    statuses = [server.status(**body), server.status(**body, beam_width=2, **_regex("red"))]
    reply = server.ask(**body, beam_width=2)
    return statuses in ([200, 400], [400, 400]) and len(reply["text_output"]) == 2, (statuses, reply)


def a_lowered_window_is_shown_and_a_reply_that_fills_it_says_length(server: Server) -> Outcome:
    reply = server.ask(text_input=COUNTING, ignore_eos=True)
    is_shown = "has lowered the window" in server.log()
    seen = {"shown": is_shown, "finish_reason": reply["finish_reason"], "tokens": reply["num_output_tokens"]}
    return is_shown and reply["finish_reason"] == "length" and reply["num_output_tokens"] <= SMALL_CACHE_TOKENS, seen


def an_adapter_changes_only_its_own_reply(server: Server) -> Outcome:
    body = {"text_input": COUNTING, "max_tokens": 8, "ignore_eos": True}
    alone = server.ask(**body)["text_output"]
    with ThreadPoolExecutor(2) as pool:
        base, adapted = pool.map(lambda more: server.ask(**body, **more)["text_output"], [{}, {"lora_name": ADAPTER}])
    return alone == base != adapted, (alone, base, adapted)


def text_runs_beside_an_image(server: Server) -> Outcome:
    from PIL import Image

    file = io.BytesIO()
    Image.new("RGB", (224, 224), "red").save(file, "PNG")
    image = {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
    parts = [{"type": "image_url", "image_url": image}, {"type": "text", "text": "What colour is this?"}]
    events = _running(server, messages=json.dumps([{"role": "user", "content": parts}]))
    held, reply = a_chat_turn_ends(server)
    if not held:
        return False, reply
    return _ends_well(events)
