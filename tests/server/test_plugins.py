"""Plugins and request defaults in a repository, in both forms of `ensemble` and in NVIDIA's."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import nvidia
from tests.support.checked import run_check
from tests.support.data import ROOT, make_folder, user
from tests.support.gateway import Gateway
from tests.support.server import Served, free_ports, tritok, wait_for
from tritok.cli import main

PLUGIN = """
import pathlib, time, tritok

HERE = pathlib.Path(__file__).parent

def edit_request(request):
    with (HERE / "calls").open("a") as calls:
        calls.write("x")
    text = request.get("text_input", "")
    if text == "refuse":
        raise tritok.RequestError("not here")
    if text == "crash":
        raise KeyError("a secret")
    while text == "wait" and not (HERE / "go").exists():
        time.sleep(0.01)
    if text:
        request["text_input"] = text + "?"
    return request

class Upper:
    def feed(self, text):
        if "!" in text:
            raise SystemExit
        return text.upper()
    def finish(self):
        return "."

def reply_filter():
    return Upper()
"""


@pytest.fixture(scope="module", params=["default", "--no-streaming"])
def server(request, tmp_path_factory, byte_model):
    """The plugin is given by a relative path, and the repository is served from elsewhere."""
    folder = make_folder(tmp_path_factory.mktemp("plugins"), {"house.py": PLUGIN})
    options = ["--backend", "echo", "--plugin", "house.py", "--request-defaults", '{"max_tokens": 6}']
    options += [request.param] * (request.param != "default")
    assert tritok("init", byte_model, "-o", "models", *options, cwd=folder).returncode == 0
    with Served("--model-repository", folder / "models", openai=True) as served:
        served.folder, served.streams = folder, request.param == "default"
        yield served


def test_both_hooks_and_the_defaults_reach_every_route_once(server):
    gateway = Gateway(server.openai_port)
    routes = [
        lambda text: server.generate(text_input=text)["text_output"],
        lambda text: gateway.complete(text).choices[0].text,
        lambda text: "".join(chunk.choices[0].text for chunk in gateway.complete(text, stream=True)),
    ]
    if server.streams:
        routes.append(lambda text: server.stream(text_input=text)["text_output"])
        routes.append(lambda text: server.infer("ensemble_unary", text_input=[[text]])["text_output"][0].decode())
    (server.folder / "calls").write_text("")
    for ask in routes:
        assert (ask("hi"), ask("low tide" * 2000)) == ("HI?.", "LOW TI.")
    assert len((server.folder / "calls").read_text()) == 2 * len(routes)
    assert server.generate(text_input=["a", "b"])["text_output"] == ["A?.", "B?."]
    assert gateway.chat([user("hi")], max_tokens=20).choices[0].message.content == "USER\nHI."
    assert gateway.get("/v1/models").json()["data"][0]["max_model_len"] == 32768
    assert gateway.post("/detokenize", tokens=list(b"hi")).json() == {"prompt": "hi"}


def test_no_route_returns_what_a_plugin_added_to_a_prompt(server):
    gateway = Gateway(server.openai_port)
    assert "plugin" in server.refusal(text_input="hi", exclude_input_in_output=False)
    assert "plugin" in server.refusal(text_input="hi", return_context_logits=True)
    for path, options in (("/tokenize", {}), ("/v1/completions", {"echo": True})):
        response = gateway.post(path, prompt="hi", **options)
        assert response.status_code == 400 and "plugin" in response.json()["error"]["message"]
    # This plugin leaves a chat as it is.
    assert b"hi" in bytes(
        token for token in gateway.post("/tokenize", messages=[user("hi")]).json()["tokens"] if token < 256
    )


def test_one_that_raises_fails_only_its_own_request(server):
    gateway = Gateway(server.openai_port)
    assert server.refusal(text_input="refuse").endswith("not here")
    for prompt, status, words in (("refuse", 400, "not here"), ("crash", 500, "KeyError"), ("!", 500, "SystemExit")):
        for stream in (False, True):
            response = gateway.post("/v1/completions", prompt=prompt, stream=stream)
            assert response.status_code == status and words in response.json()["error"]["message"]
        assert words in server.post(text_input=prompt).json()["error"]
        assert "secret" not in response.text
    assert server.generate(text_input="hi")["text_output"] == gateway.complete("hi").choices[0].text == "HI?."
    assert wait_for(lambda: "a secret" in server.log)


def test_one_that_waits_holds_up_no_other_request(server):
    gateway = Gateway(server.openai_port)
    (server.folder / "calls").write_text("")
    with ThreadPoolExecutor() as pool:
        waiting = [pool.submit(gateway.complete, "wait"), pool.submit(server.generate, text_input="wait")]
        wait_for(lambda: (server.folder / "calls").read_text() == "xx")
        assert server.generate(text_input="hi")["text_output"] == gateway.complete("hi").choices[0].text == "HI?."
        (server.folder / "go").touch()
        assert waiting[1].result()["text_output"] == waiting[0].result().choices[0].text == "WAIT?."


def test_a_module_on_pythonpath_in_nvidias_ensemble(tmp_path, mistral):
    make_folder(tmp_path / "site", {"house.py": PLUGIN})
    models, options = tmp_path / "models", {"env": os.environ | {"PYTHONPATH": "site"}, "cwd": tmp_path}
    init = ("init", mistral, "-o", models, "--backend", "echo", "--plugin", "house", "--no-streaming")
    assert tritok(*init, **options).returncode == 0
    nvidia.write_model(models, "ensemble", nvidia.ensemble_config("1.2.1"))
    engine = {"gpt_model_path": nvidia.make_engine(tmp_path / "engine"), "gpt_model_type": "inflight_fused_batching"}
    unused = dict.fromkeys(("tokenizer_dir", "guided_decoding_backend", "xgrammar_tokenizer_info_path"), "")
    nvidia.put_stand_in(models, "1.2.1", engine | unused | {"exclude_input_in_output": "true"})
    with Served("--model-repository", models, **options) as served:
        assert served.generate(text_input="one two", max_tokens=9)["text_output"] == "ONE TWO?."


def test_one_that_cannot_load_stops_the_start(tmp_path, byte_model):
    plugin = make_folder(tmp_path, {"house.py": PLUGIN}) / "house.py"
    init = ("init", byte_model, "-o", tmp_path / "models", "--backend", "echo", "--plugin", plugin)
    assert tritok(*init).returncode == 0
    plugin.write_text("import not_installed")
    ports = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]
    for command in (init, ("serve", "--model-repository", tmp_path / "models", *ports)):
        done = tritok(*command)
        assert (done.returncode, "Traceback" in done.stderr) == (1, False)
        assert "house.py cannot be loaded (ModuleNotFoundError" in done.stderr
    plugin.unlink()
    report = json.loads(tritok("check", "--model-repository", tmp_path / "models", "--json").stdout)
    assert [(finding["code"], finding["level"]) for finding in report["findings"]] == [("file-missing", "error")]


class TestEdits:
    def init(self, model, folder, *options):
        return tritok("init", model, "-o", folder, "--backend", "echo", *options)

    @pytest.fixture
    def errors(self, capsys):
        def of(repository):
            checked = run_check(capsys, "--model-repository", repository)
            return {finding["code"]: finding["fix"] for finding in checked.findings if finding["level"] == "error"}

        return of

    @pytest.mark.parametrize(
        ("file", "addition", "ignored"),
        [
            ("1/model.py", "class TritonPythonModel(TritonPythonModel): pass", True),
            ("1/model.py", "# A comment changes nothing.", False),
            ("config.pbtxt", 'parameters { key: "skip_special_tokens" value { string_value: "false" } }', True),
            ("config.pbtxt", 'default_model_filename: "mine.py"', True),
            ("config.pbtxt", "# Nor here.", False),
        ],
    )
    def test_check_refuses_an_edit_that_ensemble_would_ignore(
        self, errors, tmp_path, byte_model, file, addition, ignored
    ):
        for form, options in (("default", ()), ("true", ("--no-streaming",))):
            assert main(["init", str(byte_model), "-o", str(tmp_path / form), "--backend", "echo", *options]) == 0
            with (tmp_path / form / "postprocessing" / file).open("a") as edited:
                edited.write(addition)
            shutil.copy(tmp_path / form / "postprocessing/1/model.py", tmp_path / form / "postprocessing/1/mine.py")
        assert ("--plugin" in errors(tmp_path / "default").get("postprocessing-ignored", "")) == ignored
        assert not errors(tmp_path / "true")

    @pytest.mark.parametrize("name", ["", "qwen"])
    def test_serve_does_not_start(self, tmp_path, byte_model, name):
        self.init(byte_model, tmp_path, f"--name={name}")
        with next(tmp_path.glob("*postprocessing/1/model.py")).open("a") as edited:
            edited.write("class TritonPythonModel(TritonPythonModel): pass")
        ports = [f"--{name}-port={port}" for name, port in zip(("http", "grpc", "metrics"), free_ports(3), strict=True)]
        done = tritok("serve", "--model-repository", tmp_path, *ports)
        assert done.returncode == 1 and "has been edited" in done.stderr and "--plugin" in done.stderr

    def test_a_plugin_that_only_one_model_names_is_refused(self, errors, tmp_path, byte_model):
        self.init(byte_model, tmp_path)
        listed = json.dumps(json.dumps([str(ROOT / "examples/redact.py")]))
        with (tmp_path / "preprocessing/config.pbtxt").open("a") as edited:
            edited.write(f'parameters {{ key: "plugin" value {{ string_value: {listed} }} }}')
        assert list(errors(tmp_path)) == ["plugins-differ"]

    def test_force_names_the_edited_files_and_no_others(self, tmp_path, byte_model):
        self.init(byte_model, tmp_path)
        assert "warning" not in self.init(byte_model, tmp_path, "--force", "--max-words", 5).stderr
        edits = ("postprocessing/1/model.py", "ensemble/config.pbtxt", "preprocessing/1/helper.py")
        for name in edits:
            with (tmp_path / name).open("a") as edited:
                edited.write("# mine\n")
        for options, status in (((), 1), (("--force",), 0)):
            done = self.init(byte_model, tmp_path, *options)
            named = [word.rstrip(",.") for word in done.stderr.split() if word.startswith(str(tmp_path))]
            assert (done.returncode, sorted(named)) == (status, sorted(str(tmp_path / name) for name in edits))
