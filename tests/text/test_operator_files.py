"""The files of `--config` and `--api-keys`, and `--revision`."""

import json
import shutil

import huggingface_hub.constants
import pytest
import yaml

from tritok import CheckpointError, Processor, TritokError
from tritok.cli import main
from tritok.cli.commands import serve
from tritok.cli.options import settings_of
from tritok.gateway import keys
from tritok.gateway.catalog import public_name
from tritok.gateway.errors import ApiError


@pytest.fixture
def options_from(tmp_path, monkeypatch):
    def parse(text, *arguments):
        seen = []
        monkeypatch.setattr(serve, "run", seen.append)
        (tmp_path / "config.yaml").write_text(text)
        main(["serve", "--config", str(tmp_path / "config.yaml"), *arguments])
        return seen[0]

    return parse


def test_a_config_gives_every_kind_of_flag(options_from):
    options = options_from(
        "model: org/name\nrevision: 1.10\nopenai_port: 9000\nverbose: no\nno-streaming: true\napi-key: 0123\n"
        "triton-arg: [--log-verbose=1]\nallowed-origins: [https://a.example, https://b.example]\n"
        "engine-param: {a: 1}\nllm-args:\n  kv_cache_config:\n    dtype: fp8\nrequest-defaults: {max_tokens: 5}\n"
    )
    assert (options.openai_port, options.verbose, options.api_key) == (9000, False, ["0123"])
    assert options.triton_arg == ["--log-verbose=1"]
    assert options.allowed_origins == ["https://a.example", "https://b.example"]
    settings = settings_of(options)
    assert (settings.model, settings.streaming, settings.engine_param) == ("org/name@1.10", False, ("a=1",))
    assert yaml.safe_load(settings.llm_args) == {"kv_cache_config": {"dtype": "fp8"}}
    assert json.loads(settings.request_defaults) == {"max_tokens": 5}


def test_the_command_line_wins_even_over_a_list(options_from):
    options = options_from("model: a\nhost: b\nplugin: [c, d]\nhttp-port: 5", "--host", "x", "y", "--plugin=z")
    assert (options.model, options.host, options.plugin, options.http_port) == ("y", "x", ["z"], 5)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("openai-prot: 1", "mean openai-port"),
        ("http_port: 2", "repeats http-port, from line 1"),
        ("grpc-port: many", "not a whole number"),
        ("backend: vllm", "use one of"),
        ("verbose: maybe", "true or false"),
        ("host: [a, b]", "one value"),
        ("api-key:", "no value"),
        ("api-keys: ''", "is empty"),
        ("streaming: false", "no-streaming: true"),
        ("config: other.yaml", "no option"),
        ("llm-args: {a: {b: 1, b: 2}}", "again"),
        ("host: 'open", "not valid YAML"),
    ],
)
def test_a_bad_config_is_refused_with_its_line(options_from, capsys, line, cause):
    with pytest.raises(SystemExit, match="2"):
        options_from(f"http-port: 1\n{line}\n")
    error = capsys.readouterr().err
    assert "line 2" in error and cause in error


def test_an_empty_config_does_not_start_a_server_without_its_keys(options_from, capsys):
    with pytest.raises(SystemExit, match="2"):
        options_from("# nothing\n")
    assert "it is empty" in capsys.readouterr().err


def name_of(api_keys, key):
    try:
        return api_keys.authorize({"authorization": f"Bearer {key}"}).name
    except ApiError as error:
        return error.status


BAD_LINES = ["a: hush2", "b: hush", "b:", "b: ''", "b c: hush2", "b: two hush", "b: {hush: 1}", "b: *hush", "b:hush"]


@pytest.mark.parametrize("line", BAD_LINES)
def test_a_bad_key_is_refused_with_its_line_and_never_shown(tmp_path, line):
    (tmp_path / "keys").write_text(f"a: hush\n{line}\n")
    with pytest.raises(TritokError, match="line 2") as error:
        keys.ApiKeys(path=tmp_path / "keys")
    assert "hush" not in str(error.value)


def test_keys_follow_a_swapped_link_and_a_bad_file_opens_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(keys, "_RELOAD_SECONDS", -1)
    path = tmp_path / "keys"

    def swap(version, text):
        if text is not None:
            (tmp_path / version).write_text(text)
        (tmp_path / "link").symlink_to(version)
        (tmp_path / "link").replace(path)

    swap("first", "a: 007\nb: no\n")
    api_keys = keys.ApiKeys(path=path)
    owner = api_keys.authorize({"x-api-key": "007"}).owner
    assert [name_of(api_keys, key) for key in ("007", "no", "7", "")] == ["a", "b", 401, 401]
    swap("second", "a: [new, newer]\n")
    for number, text in enumerate(["", "{}", "a: [", None]):
        assert [name_of(api_keys, key) for key in ("new", "newer", "007", "no", "")] == ["a", "a", 401, 401, 401]
        swap(f"bad{number}", text)
        with pytest.raises(TritokError):
            keys.ApiKeys(path=path)
    assert name_of(api_keys, "") == 401 and "stay in force" in caplog.text
    assert api_keys.authorize({"x-api-key": "new"}).owner == owner


def test_a_revision_chooses_the_files_and_is_stored(byte_model, tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--org--name"
    for ref, commit in (("main", "a" * 40), ("refs/pr/1", "b" * 40)):
        shutil.copytree(byte_model, cached / "snapshots" / commit)
        (cached / "snapshots" / commit / "chat_template.jinja").write_text(commit[0] + "{{ messages[0].content }}")
        (cached / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (cached / "refs" / ref).write_text(commit)

    def prompt(**flags):
        processor = Processor.from_pretrained("org/name", **flags)
        return processor.prepare(messages=[{"role": "user", "content": "x"}]).input_ids.tolist()

    assert prompt() == prompt(revision="main") != prompt(revision="refs/pr/1") == prompt(revision="b" * 40)
    assert main(["init", "org/name", "--revision=refs/pr/1", "--backend=echo", "-o", str(tmp_path / "models")]) == 0
    stored = "org/name@refs%2Fpr%2F1"
    assert stored in (tmp_path / "models/preprocessing/config.pbtxt").read_text()
    assert public_name(stored) == "org/name"
    with pytest.raises(CheckpointError, match="and the revision"):
        prompt(revision="v9")
    with pytest.raises(CheckpointError, match="is a path"):
        Processor.from_pretrained(byte_model, revision="main")
