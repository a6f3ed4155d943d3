"""What Prometheus and routers read from the gateway: metrics, load and rendered prompts."""

import contextlib
import time

import pytest
import requests
from prometheus_client.parser import text_string_to_metric_families

from tests.support.data import make_byte_model, user
from tests.support.server import Served, tritok, wait_for
from tests.support.tensorrt_llm import write_adapter
from tritok import __version__
from tritok.contract.messages import EngineLoad
from tritok.triton.models.load import load_in
from tritok.triton.probe import MetricValues

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
PLUGIN = """
def edit_request(request):
    if request.get("text_input") == "edit me":
        return request | {"text_input": "a secret"}
    return request
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("metrics")
    (folder / "keys.yaml").write_text("red: red-key\nblue: blue-key\n")
    (folder / "plugin.py").write_text(PLUGIN)
    options = ["--backend=echo", "--echo-step-ms=5", "--served-model-name=m", "--gateway-workers=2"]
    options += [f"--api-keys={folder / 'keys.yaml'}", f"--plugin={folder / 'plugin.py'}"]
    options.append(f"--lora=poet={write_adapter(folder / 'poet', 'self_attn.q_proj')}")
    with Served(make_byte_model(folder / "model"), *options, openai=True) as served:
        wait_for(lambda: total(scrape(served), "tritok_engine_up") and all(call(served, "/health") for _ in range(8)))
        yield served


def call(server, path, key="red-key", **body):
    """Each call has a new connection, so the calls are spread over the workers."""
    url, headers = f"http://127.0.0.1:{server.openai_port}{path}", {"x-api-key": key}
    method = "POST" if body else "GET"
    return requests.request(method, url, json=body or None, headers=headers, stream=True, timeout=60)


def scrape(server):
    families = text_string_to_metric_families(call(server, "/metrics", key="").text)
    return [sample for family in families for sample in family.samples]


def total(samples, name, **labels):
    """None where there is no such series."""
    values = [one.value for one in samples if one.name == name and labels.items() <= one.labels.items()]
    return sum(values) if values else None


def test_counters_start_at_zero_and_add_up_across_workers(server):
    before = scrape(server)
    for name in ("input_tokens", "output_tokens", "cached_tokens"):
        assert total(before, f"tritok_{name}_total", model="m", key="blue") == 0
    assert total(before, "tritok_requests_total", model="m", route="/v1/messages", status="500") == 0

    def gain(name, **labels):
        return total(scrape(server), f"tritok_{name}", **labels) - total(before, f"tritok_{name}", **labels)

    for number in range(12):
        assert call(server, COMPLETIONS, "blue-key", prompt="low tide", max_tokens=5, stream=number < 4).text
    assert call(server, COMPLETIONS, "wrong", prompt="a").status_code == 401
    wait_for(lambda: gain("requests_total") == 13 and gain("refusals_total", cause="unauthorized") == 1)
    for _ in range(4):
        assert [gain(f"{side}_tokens_total", key="blue") for side in ("input", "output")] == [96, 60]
    assert gain("output_tokens_total", key="red") == 0
    assert gain("finished_total", reason="length") == gain("request_duration_seconds_bucket", le="+Inf") == 12
    assert [gain("time_to_first_token_seconds_count", stream=kind) for kind in ("true", "false")] == [4, 8]
    assert gain("time_per_output_token_seconds_count") == 4
    assert "# TYPE tritok_time_to_first_token_seconds histogram" in call(server, "/metrics").text


def test_probes_and_discovery_are_neither_traffic_nor_refusals(server):
    def counts():
        names = [f"tritok_{name}_total" for name in ("refusals", "finished", "input_tokens")]
        samples = scrape(server)
        return [*map(server.metric, names), *(total(samples, name) for name in [*names, "tritok_requests_total"])]

    # Triton's port is a moment behind.
    time.sleep(1)
    before = counts()
    assert call(server, "/version", key="").json() == {"version": __version__}
    assert [call(server, path).status_code for path in ("/server_info", "/loads", "/v1/loads")] == [404, 404, 200]
    assert call(server, "/v1/loads", key="").status_code == 401
    assert call(server, f"{CHAT}/render", key="", messages=[user("Hi")]).status_code == 401
    assert call(server, f"{COMPLETIONS}/render", key="", prompt="Hi").status_code == 401
    assert call(server, f"{COMPLETIONS}/render", prompt="Hi").status_code == 200
    assert tritok("health", "--url", server.url, "--generate").returncode == 0
    time.sleep(1)
    assert counts() == before


def test_the_load_follows_the_open_streams(server):
    def running():
        samples, [load] = scrape(server), call(server, "/v1/loads").json()["loads"]
        ours = total(samples, "tritok_engine_requests", state="running")
        return {ours, total(samples, "vllm:num_requests_running", model_name="m"), load["num_running_reqs"]}

    body = {"model": "poet", "prompt": "a", "min_tokens": 20_000, "max_tokens": 20_000, "stream": True}
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            assert streams.enter_context(call(server, COMPLETIONS, **body)).status_code == 200
        wait_for(lambda: running() == {3})
        assert total(scrape(server), "vllm:lora_requests_info", max_lora="1", running_lora_adapters="poet")
    wait_for(lambda: running() == {0})
    samples = scrape(server)
    assert total(samples, "vllm:num_requests_waiting") == total(samples, "vllm:kv_cache_usage_perc") == 0
    assert total(samples, "vllm:lora_requests_info", running_lora_adapters="")
    assert total(samples, "tritok_finished_total", reason="cancelled") == 3


def test_render_gives_the_ids_that_a_request_would_have(server):
    chat = {"messages": [user("Hi")], "max_tokens": 1, "logprobs": True}
    generated = call(server, CHAT, **chat, return_token_ids=True).json()
    assert call(server, f"{CHAT}/render", **chat, stream=True).json()["token_ids"] == generated["prompt_token_ids"]
    assert call(server, "/v1/responses/render", input="Hi").json()["token_ids"] == generated["prompt_token_ids"]
    rendered = call(server, f"{COMPLETIONS}/render", prompt=["ab", "c"]).json()
    expected = [call(server, "/tokenize", prompt=text).json()["tokens"] for text in ("ab", "c")]
    assert [one["token_ids"] for one in rendered] == expected


@pytest.mark.parametrize("prompt", ["edit me", ["a", "edit me"]])
def test_render_hides_what_a_plugin_added(server, prompt):
    refusal = call(server, f"{COMPLETIONS}/render", prompt=prompt)
    assert refusal.status_code == 400 and "secret" not in refusal.text


@pytest.mark.parametrize(
    ("requests_by_type", "expected"),
    [({"active": 5, "scheduled": 3}, (3, 2)), ({"active": 3, "scheduled": 3, "waiting": 7}, (3, 7))],
)
def test_the_load_of_nvidias_backend(requests_by_type, expected):
    values = {f'nv_trt_llm_request_metrics{{request_type="{kind}"}}': n for kind, n in requests_by_type.items()}
    for kind, count in (("used", 10), ("max", 40)):
        values[f'nv_trt_llm_kv_cache_block_metrics{{kv_cache_block_type="{kind}"}}'] = count
    assert load_in(MetricValues(values)) == EngineLoad(*expected, 0.25)
