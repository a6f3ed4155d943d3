"""`check --url` against one real Triton that holds a deployment for each fault, none under the usual names."""

import json
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from tests.support import nvidia, stock
from tests.support.data import ROOT, edited, make_folder
from tests.support.server import Served, free_ports, wait_for
from tritok import Processor
from tritok.cli import main

RANKS = "[TensorRT-LLM][ERROR] Assertion failed: input_ids: expected 2 dims, provided 1 dims"
INTO = "--into REPOSITORY` cures this"
PATCHES = ("pads with text", "end as text", "float ids", "flat ids", "lower case", "hangs", "no eos")


def named(patch):
    return patch.replace(" ", "_")


@pytest.fixture(scope="module")
def base(tmp_path_factory, chatml):
    """Without a template, NVIDIA's stages get everything right about it."""
    files = edited(chatml, "tokenizer_config.json", chat_template=None)
    return make_folder(tmp_path_factory.mktemp("base"), files, chatml)


@pytest.fixture(scope="module")
def triton(tmp_path_factory, base, chatml, pieces):
    folder = tmp_path_factory.mktemp("deployments")
    models = folder / "models"
    engine = nvidia.make_engine(folder / "engine", model={"vocab_size": 448})
    broken = nvidia.make_engine(folder / "broken", "0.17.0.post1", model={"vocab_size": 448})
    (broken / "broken").write_text(RANKS)

    def deploy(name, first="in", middle="llm", last="out", **options):
        stock.write_ensemble(models, name, (first, middle, last), **options)

    for prefix, model in (("", base), ("pieces_", pieces)):
        stock.write_stage(models, "preprocessing", model, f"{prefix}in")
        stock.write_stage(models, "postprocessing", model, f"{prefix}out")
    stock.write_engine(models, engine, "llm")
    deploy("sound")
    deploy("mixed", last="pieces_out")
    deploy("no_end_id", without=["_OUT_END_ID"])
    deploy("unwired_words", without=["_STOP_WORDS_IDS"])
    deploy("no_seed", without=["seed"])
    deploy("pieces", "pieces_in", last="pieces_out")
    for patch in PATCHES:
        stock.write_stage(models, "preprocessing", base, f"{named(patch)}_in", patch=patch)
        deploy(named(patch), f"{named(patch)}_in")
    for name, parameters in {
        "no_bos": {"add_special_tokens": "false"},
        "adds_bos": {"patch": "adds bos"},
        "bos_in_words": {"patch": "bos in words"},
    }.items():
        stock.write_stage(models, "preprocessing", pieces, f"{name}_in", **parameters)
        deploy(name, f"{name}_in", last="pieces_out")
    stock.write_engine(models, broken, "broken_llm")
    deploy("broken", middle="broken_llm")
    deploy("founding", "pads_with_text_in", "broken_llm")
    stock.write_engine(models, engine, "streaming_llm", decoupled=True, patch="one generator")
    deploy("streams", "pieces_in", "streaming_llm", "pieces_out")
    stock.write_engine(models, engine, "old_llm", "0.19.0", patch="no stop words")
    deploy("old", middle="old_llm", version="0.19.0")
    stock.write_engine(models, engine, "greedy_llm", "0.19.0", patch="greedy")
    deploy("greedy", middle="greedy_llm", version="0.19.0")
    stock.write_stage(models, "postprocessing", base, "killed_out")
    deploy("killed", last="killed_out")
    with stock.PlainTriton(folder / "scratch", models) as server:
        yield server


@pytest.fixture
def examine(check, triton):
    def run(name, *options):
        checked = check("--url", triton.address, "--only", name, *options)
        assert checked.data["server"]["requests"] <= 25
        assert all(finding["sent"] and finding["received"] for finding in checked.findings)
        return checked

    return run


def test_sound_stages_have_only_their_documented_habit(examine, base):
    checked = examine("sound")
    assert (checked.errors, checked.warnings) == ([], ["stop-words-by-ids"])
    assert checked.data["server"]["models"] == [str(base)]
    assert checked.data["examined"]["sound"] == ["an answer", "stop words", "seeds"]
    assert checked.data["not_examined"] == ["sound: streams, since it does not stream."]


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("pads_with_text", "token-text-as-id", ["invalid literal", "The end id is that of `<|endoftext|>`", INTO]),
        ("end_as_text", "token-text-as-id", ["OUT_END_ID as a token's text, '<|endoftext|>'", INTO]),
        ("float_ids", "tensor-type", ["INPUT_ID as FP32", "INT32", INTO]),
        ("flat_ids", "tensor-shape", ["INPUT_ID as 1-D", "2-D", INTO]),
        ("lower_case", "ids-differ", [INTO]),
        ("mixed", "wrong-text", ["pieces_out", "tokenizer_dir"]),
        ("no_end_id", "end-id", ["no end id reaches", "OUT_END_ID"]),
        ("unwired_words", "stop-words-ignored", ["STOP_WORDS_IDS"]),
        ("no_bos", "bos-missing", ["`<s>`, 1", "add_special_tokens to true"]),
        ("adds_bos", "bos-doubled", ["[1, 1, ", INTO]),
        ("pieces", "bos-doubled", ["<s>Hi", INTO]),
        ("broken", "engine-rank-mismatch", ["broken_llm", "build_engine", "25.02-trtllm"]),
        ("no_eos_in", "no-end-token", ["failed to load", INTO]),
    ],
)
def test_a_fault_is_named_with_its_fix(examine, name, code, words):
    checked = examine(name)
    assert checked.errors == [code]
    assert [word for word in words if word not in checked.text(code)] == []


def test_an_end_id_that_does_not_end_a_turn(examine, chatml):
    end, turn_end = Processor.from_pretrained(chatml).prepare(text_input="a").stop_ids
    checked = examine("sound", "--model", chatml)
    assert checked.errors == ["end-id"] and f"tritok init {chatml} --into" in checked.text("end-id")
    assert f"the end id is {end}, but this model's turns end with `<|im_end|>`, {turn_end}." in checked.text("end-id")


def test_other_stop_ids(examine, base, tmp_path):
    files = {"generation_config.json": {"eos_token_id": ["<|endoftext|>", "<|im_end|>"]}}
    checked = examine("sound", "--model", make_folder(tmp_path, files, base))
    assert checked.errors == ["stop-ids-missing"] and "past `<|im_end|>`" in checked.text("stop-ids-missing")


def test_another_models_tokenizer(examine, pieces):
    checked = examine("sound", "--model", pieces)
    assert checked.errors == ["wrong-tokenizer", "wrong-text"] and f"to {pieces}" in checked.text("wrong-tokenizer")
    assert "in: its BOS and stop ids, since it has another vocabulary." in checked.data["not_examined"]


def test_streams(examine):
    checked = examine("streams")
    assert checked.errors == ["bos-doubled", "stream-breaks-characters", "stream-loses-spaces", "seed-ignored"]
    assert INTO in checked.text("stream-loses-spaces") and INTO not in checked.text("stream-breaks-characters")
    assert "the same one gives different replies" in checked.text("seed-ignored")


def test_stop_words_and_seeds(examine):
    assert "into ids that no reply has" in examine("bos_in_words").text("stop-words-ignored")
    checked = examine("old")
    assert checked.errors == ["stop-words-ignored", "seed-ignored"] and "random_seed" in checked.text("seed-ignored")
    assert "seed-ignored" in examine("no_seed").warnings
    assert "gets it as random_seed, which TensorRT-LLM 1.2.1" in examine("greedy").text("seed-ignored")


def test_an_engines_fault_is_found_behind_that_of_preprocessing(examine):
    checked = examine("founding")
    assert checked.errors == ["token-text-as-id", "engine-rank-mismatch"]
    assert any(line.startswith("founding: streams") for line in checked.data["not_examined"])


def test_a_model_that_is_ready_and_dead(examine, triton):
    assert "hangs_in fails" in examine("hangs", "--timeout=2").text("model-dead")
    stubs = psutil.Process(triton.process.pid).children()
    [stub] = [stub for stub in stubs if "/killed_out/" in " ".join(stub.cmdline())]
    stub.kill()
    wait_for(lambda: not stub.is_running() or stub.status() == psutil.STATUS_ZOMBIE)
    checked = examine("killed", "--timeout=4")
    assert checked.errors == ["model-dead"] and "killed_out" in checked.text("model-dead")


def test_a_bare_python_lists_what_needs_the_checkpoint(triton):
    command = [sys.executable, "-I", "-S", ROOT / "scripts/check_versions.py", "--url", triton.address, "--only=sound"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Passed" not in done.stdout, done.stderr
    assert "in: its ids, BOS and stop ids, since there is no checkpoint" in done.stdout.partition("Not examined:")[2]


def test_tritons_own_log_is_explained(check, triton):
    # Other tests may have put their faults into it since the start.
    assert check("--log", triton.log_file).errors[0] == "no-end-token"


def test_a_wrong_name_or_checkpoint(check, triton, tmp_path):
    assert "adds_bos" in check("--url", triton.address, "--only=absent").text("cannot-check")
    assert str(tmp_path) in check("--url", triton.address, "--model", tmp_path / "absent").text("cannot-check")


@pytest.mark.parametrize("options", [(), ("--no-streaming", "--no-add-special-tokens")])
def test_a_sound_tritok_gives_no_finding(check, pieces, options):
    with Served(pieces, "--backend=echo", *options) as server:
        checked = check("--url", server.url)
        assert not checked.findings and "stop words" in checked.data["examined"]["ensemble"]
        assert ("streams" in checked.data["examined"]["ensemble"]) == (not options)
        assert "end and stop ids" in checked.data["examined"]["preprocessing"]
        assert "is not Triton" in check("--url", f"127.0.0.1:{server.metrics_port}").text("cannot-check")
        assert "not the gRPC one" in check("--url", server.grpc_url).text("cannot-check")


class OtherServer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        try:
            self.wfile.write(json.dumps({"name": "other"}).encode())
            while self.server.trickles and not self.server.ended.wait(0.05):
                self.wfile.write(b" ")
        except OSError:
            pass

    def log_message(self, *_):
        pass


def one_line(check, capsys, port):
    arguments = ["--url", f"127.0.0.1:{port}", "--timeout=0.5"]
    assert check(*arguments).errors == ["cannot-check"]
    assert main(["check", *arguments]) == 1
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    return error


def test_a_closed_port_and_a_silent_one(check, capsys):
    assert "cannot be reached" in one_line(check, capsys, free_ports(1)[0])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "did not answer in 0.5 s" in one_line(check, capsys, silent.getsockname()[1])


@pytest.mark.parametrize(("trickles", "words"), [(False, "is not Triton"), (True, "did not answer in 0.5 s")])
def test_a_server_that_is_not_triton(check, capsys, trickles, words):
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as server:
        server.trickles, server.ended = trickles, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            assert words in one_line(check, capsys, server.server_port)
        finally:
            server.ended.set()
            server.shutdown()
