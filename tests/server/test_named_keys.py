"""`--api-keys` on a real server: the name reaches the log, the metrics and plugins, by every transport."""

import json
import re

import pytest

from tests.support.gateway import Gateway, gateway_for
from tests.support.server import Served, wait_for

PLUGIN = """
import tritok

def edit_request(request):
    return request | {"text_input": f"edited for {tritok.api_key_name()}"}

class Sign:
    def feed(self, text):
        return text

    def finish(self):
        return f", filtered for {tritok.api_key_name()}"

def reply_filter():
    return Sign()
"""


def check_names_reach_the_plugin(port):
    for key, name in (("s-1", "search"), ("b-1", "billing"), ("plain", "")):
        gateway = Gateway(port, key)
        forged = json.dumps(["Generate", {"key_name": "forged"}])
        response = gateway.post("/v1/completions", prompt="a", max_tokens=40, key_name="forged", tritok_message=forged)
        assert "for forged" not in response.text
        assert gateway.complete("a", max_tokens=40).choices[0].text == f"edited for {name}, filtered for {name}"
    assert Gateway(port, "search").get("/v1/models").status_code == 401


@pytest.mark.parametrize("form", [(), ("--no-streaming",)])
def test_a_name_follows_its_request(form, byte_model, tmp_path):
    keys, plugin = tmp_path / "keys.yaml", tmp_path / "names.py"
    keys.write_text("search: s-1\nbilling: b-1\n")
    plugin.write_text(PLUGIN)
    options = (f"--api-keys={keys}", "--api-key=plain")
    with Served(byte_model, "--backend=echo", f"--plugin={plugin}", *form, *options, openai=True) as server:
        check_names_reach_the_plugin(server.openai_port)
        gateway = Gateway(server.openai_port, "s-1")
        wait_for(lambda: "key_name=billing" in server.log)
        assert re.search(r'input_tokens_total\{.*key="billing".*\} [1-9]', gateway.get("/metrics").text)
        if form:
            engine = server.stub("tensorrt_llm")
            engine.suspend()
            status = gateway.get("/health").status_code
            engine.resume()
            assert (status, gateway.get("/health").status_code) == (503, 200)
        else:
            plugin.unlink()
            with gateway_for(server.grpc_url, *options) as remote:
                assert "goes through Triton's models" in remote.log()
                check_names_reach_the_plugin(remote.port)

        keys.write_text("search: s-2\n")
        wait_for(lambda: gateway.get("/v1/models").status_code == 401)
        assert Gateway(server.openai_port, "s-2").get("/v1/models").status_code == 200
