"""The Dockerfile, the Compose files and the entry point, checked without a container engine."""

import json
import os
import re
import subprocess

import pytest
import yaml

from tests.support.containers import compose, program
from tests.support.data import ROOT
from tritok.contract.releases import RELEASE_IMAGE, RELEASE_TARGET

ENTRYPOINT = ROOT / "deploy/entrypoint"
DRAIN_SECONDS = 30


def test_hadolint():
    done = subprocess.run([program("hadolint"), "Dockerfile"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_shellcheck():
    names = ("serve", "test", "venv.sh", "cluster_test", "cluster/node.sh")
    scripts = [ENTRYPOINT, ROOT / ".ci/run", *(ROOT / "scripts" / name for name in names)]
    done = subprocess.run([program("shellcheck"), "-x", *scripts], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def service(*files, **variables):
    arguments = [part for name in files for part in ("-f", name)]
    return json.loads(compose(*arguments, "config", "--format=json", **variables))["services"]["tritok"]


def published(config):
    return {(port["host_ip"], int(port["published"]), port["target"]) for port in config["ports"]}


def test_compose_serves_on_a_gpu_by_default():
    config = service()
    assert config["build"]["target"] == "gpu"
    assert f"ARG GPU_IMAGE={config['build']['args']['GPU_IMAGE']}\n" in (ROOT / "Dockerfile").read_text()
    assert config["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]
    assert published(config) == {("127.0.0.1", port, port) for port in (8000, 8001, 8002, 9000)}
    assert config["environment"]["TRITOK_MAX_TOKENS"] == "4096"
    assert int(config["stop_grace_period"].removesuffix("s")) > DRAIN_SECONDS


@pytest.mark.parametrize("files", [["compose.cpu.yaml"], ["compose.yaml", "compose.cpu.yaml"]])
def test_the_cpu_variant_differs_only_in_needing_no_gpu(files):
    cpu, gpu = service(*files), service()
    assert cpu["build"]["target"] == "cpu" and "nvidia" not in json.dumps(cpu)
    assert {key for key in gpu if gpu[key] != cpu.get(key)} == {"image", "build", "deploy", "ulimits"}


def test_one_variable_chooses_the_image_for_1_3():
    config, text = service(TRITOK_TARGET=RELEASE_TARGET), (ROOT / "Dockerfile").read_text()
    assert config["build"]["target"] == RELEASE_TARGET and config["image"] != service()["image"]
    assert all(f"ARG {name}={value}\n" in text for name, value in config["build"]["args"].items())
    assert f"ARG TRTLLM_IMAGE={RELEASE_IMAGE}\n" in text and f" AS {RELEASE_TARGET}\n" in text


def test_the_remote_pair_shares_a_model_and_only_the_engine_has_gpus():
    variables = {"TRITOK_MODEL": "/models/a b", "TRITOK_ENGINE_OPTIONS": "--tp_size 2", "TRITOK_ENGINE_YAML": "a: 1"}
    config = json.loads(compose("-f", "compose.remote.yaml", "config", "--format=json", **variables))
    front, engine = config["services"]["tritok"], config["services"]["engine"]
    assert front["build"]["target"] == "cpu" and "nvidia" not in json.dumps(front)
    assert front["environment"]["TRITOK_ENGINE_URL"] == "http://engine:8000"
    assert engine["command"][:2] == ["trtllm-serve", front["environment"]["TRITOK_MODEL"]]
    assert engine["command"][-2:] == ["--tp_size", "2"] and engine["image"] == RELEASE_IMAGE
    assert "ports" not in engine and engine["environment"]["TRTLLM_NO_USAGE_STATS"] == "1"
    assert yaml.safe_load(config["configs"]["llm"]["content"]).keys() >= {"guided_decoding_backend", "a"}


def test_publishing_the_gateway_leaves_triton_on_loopback(tmp_path):
    config = service(TRITOK_OPENAI_BIND="0.0.0.0", TRITOK_OPENAI_PORT=9100, TRITOK_MODELS_DIR=tmp_path)
    assert {port for port in published(config) if port[0] != "127.0.0.1"} == {("0.0.0.0", 9100, 9100)}
    assert config["environment"]["TRITOK_OPENAI_PORT"] == "9100"
    models = next(volume for volume in config["volumes"] if volume["target"] == "/models")
    assert (models["source"], models["read_only"]) == (str(tmp_path), True)


def test_compose_passes_on_every_variable_of_the_entry_point():
    # Inside a container, the server must listen on every address for the published ports to reach it.
    assert set(re.findall(r"TRITOK_[A-Z_]+", ENTRYPOINT.read_text())) - service()["environment"].keys() == {
        "TRITOK_HOST"
    }


LISTEN = "--host=0.0.0.0 --http-port=8000 --openai-port=9000"


@pytest.mark.parametrize(
    ("arguments", "variables", "expected"),
    [
        ([], {"MODEL": "", "ENGINE": "", "HTTP_PORT": ""}, f"serve {LISTEN}"),
        (["--verbose"], {"MODEL": "m", "ENGINE": "/e"}, f"serve m --engine=/e {LISTEN} --verbose"),
        ([], {"ENGINE_URL": "engine:1"}, f"serve --engine-url=engine:1 {LISTEN}"),
        (["serve", "m"], {"OPTIONS": " --a *\n--b"}, f"serve {LISTEN} --a * --b m"),
        (
            ["serve"],
            {"MODEL_REPOSITORY": "/r", "OPENAI_PORT": "off", "GRPC_PORT": "2"},
            "serve --model-repository=/r --host=0.0.0.0 --http-port=8000 --grpc-port=2",
        ),
        (
            [],
            {"LLM_ARGS": "/a.yaml", "ENGINE_PARAMS": "a=1\n b=2", "LORA": "x=/x", "MAX_TOKENS": "9"},
            "serve --llm-args=/a.yaml --engine-param=a=1 --engine-param=b=2 --lora=x=/x "
            f'--request-defaults={{"max_tokens":9}} {LISTEN}',
        ),
        ([], {"MAX_TOKENS": "off", "REQUEST_DEFAULTS": "{}"}, f"serve --request-defaults={{}} {LISTEN}"),
        (["--model-repository", "/r"], {"MAX_TOKENS": "9"}, f"serve {LISTEN} --model-repository /r"),
        (["check", "--json"], {"MODEL": "m", "ENGINE": "/e"}, "check --model=m --engine=/e --json"),
        (["health"], {}, "health --url=127.0.0.1:8000 --openai-url=127.0.0.1:9000"),
        (["health"], {"HOST": "::", "HTTP_PORT": "1", "OPENAI_PORT": "off"}, "health --url=[::1]:1"),
        (["health"], {"TLS_CERT": "/c"}, "health --url=127.0.0.1:8000 --openai-url=https://127.0.0.1:9000"),
        (
            [],
            {"REVISION": "r", "API_KEYS": "/k", "TLS_CERT": "/c", "TLS_KEY": "/t"},
            f"serve --revision=r --api-keys=/k --tls-cert=/c --tls-key=/t {LISTEN}",
        ),
        (["tritok", "inspect", "m"], {"MODEL": "other"}, "inspect m"),
    ],
)
def test_the_entry_point_turns_variables_into_options(tmp_path, arguments, variables, expected):
    (tmp_path / "tritok").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "tritok").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"} | {f"TRITOK_{name}": text for name, text in variables.items()}
    output = subprocess.check_output([ENTRYPOINT, *arguments], env=environment, cwd=tmp_path, text=True)
    assert output.splitlines() == expected.split()
