"""Builds the images and runs them.

As root with Podman installed, the tests start an engine of their own. TRITOK_TEST_DOCKER_HOST names another one.
"""

import json
import os
import shutil
import subprocess
import uuid
from functools import partial
from types import SimpleNamespace

import docker
import pytest
import requests

from tests.support import containers
from tests.support.data import shared, unavailable
from tests.support.server import free_ports, wait_for

pytestmark = pytest.mark.timeout(1800)

PROJECT = f"tritok-test-{uuid.uuid4().hex[:8]}"
TAGS = ("gpu-1.3", "gpu", "triton-base", "gpu-base", "cpu")
_, GPU_IMAGE, TRITON_BASE, GPU_BASE, CPU_IMAGE = IMAGES = [f"localhost/{PROJECT}:{tag}" for tag in TAGS]
# All that differs from what users run: a name of its own, and the host's network, on loopback.
OVERRIDE = f"""
services:
  tritok:
    image: {CPU_IMAGE}
    build: {{network: host}}
    network_mode: host
    ports: !reset []
    environment: {{TRITOK_HOST: 127.0.0.1}}
"""


@pytest.fixture(scope="module")
def host():
    containers.compose_command()
    if not containers.cpu_torch_wheels() and not os.environ.get("TRITOK_TORCH_INDEX_URL"):
        unavailable("needs TRITOK_TORCH_INDEX_URL, or the build would download gigabytes of CUDA")
    if given := os.environ.get("TRITOK_TEST_DOCKER_HOST"):
        yield given
    else:
        with containers.own_podman() as own:
            yield own


@pytest.fixture(scope="module")
def client(host):
    try:
        client = containers.client_of(host)
    except docker.errors.DockerException as error:
        unavailable(f"no container engine answers at {host}: {error}")
    yield client
    for image in IMAGES:
        if client.images.list(image):
            client.images.remove(image, force=True)
    client.close()


@pytest.fixture(scope="module")
def compose(host, client, tmp_path_factory):
    """Compose on the CPU variant, with its image built."""
    scratch = tmp_path_factory.mktemp("compose")
    (scratch / "override.yaml").write_text(OVERRIDE)
    variables = {"TRITOK_TORCH_INDEX_URL": os.environ.get("TRITOK_TORCH_INDEX_URL", "")}
    if not os.environ.get("TRITOK_TEST_DOCKER_HOST"):
        variables["TRITOK_CPU_IMAGE"] = containers.import_debian(client, scratch)
    files = ("-p", PROJECT, "-f", "compose.cpu.yaml", "-f", scratch / "override.yaml")
    compose = partial(containers.compose, *files, host=host, **variables)
    compose("build")
    yield compose
    compose("down", "--volumes")


@pytest.fixture
def ports():
    return SimpleNamespace(**dict(zip(("HTTP", "GRPC", "METRICS", "OPENAI"), free_ports(4), strict=True)))


def port_variables(ports):
    return {f"TRITOK_{name}_PORT": str(port) for name, port in vars(ports).items()}


def mounted_copy(folder, target):
    """`volumes` for a copy that the image's user can read."""
    shutil.copytree(folder, target)
    subprocess.run(["chmod", "-R", "a+rX", target], check=True)
    return {str(target): {"bind": "/models/mounted", "mode": "ro"}}


def wait_until_ready(container):
    def settled():
        container.reload()
        return b"Ready:" in container.logs() or container.status != "running" or container.attrs["RestartCount"]

    wait_for(settled, 600)
    assert b"Ready:" in container.logs(), container.logs().decode()


def curl(port, path, body, *options):
    command = [containers.program("curl"), "-sS", "--noproxy", "*", f"127.0.0.1:{port}{path}", "-d", json.dumps(body)]
    return json.loads(subprocess.check_output([*command, *options], timeout=300))


def test_compose_starts_the_cpu_image_and_it_answers_curl(client, compose, ports):
    compose("up", "--detach", "--no-build", TRITOK_API_KEY="secret", **port_variables(ports))
    container = client.containers.get(compose("ps", "--all", "--quiet").strip())
    wait_until_ready(container)

    question = [{"role": "user", "content": "What is the capital of France?"}]
    body = {"messages": question, "max_tokens": 10, "temperature": 0}
    reply = curl(ports.HTTP, "/v2/models/ensemble/generate", body | {"messages": json.dumps(question)})
    assert "Paris" in reply["text_output"]
    headers = ("-H", "Content-Type: application/json", "-H", "Authorization: Bearer secret")
    chat = curl(ports.OPENAI, "/v1/chat/completions", body, *headers)
    assert chat["choices"][0]["message"]["content"] == reply["text_output"]
    assert requests.get(f"http://127.0.0.1:{ports.OPENAI}/v1/models", timeout=30).status_code == 401

    kind, *health = container.attrs["Config"]["Healthcheck"]["Test"]
    assert kind == "CMD" and tuple(container.exec_run(health)) == (0, b"Healthy.\n")
    assert container.exec_run(["id", "-u"]).output == b"1000\n"
    assert container.exec_run(["df", "--output=size", "-BG", "/dev/shm"]).output.split()[-1] == b"2G"

    compose("stop")
    assert container.wait()["StatusCode"] == 0
    compose("down")
    # The model outlives the container.
    volumes = {f"{PROJECT}_cache": {"bind": "/cache", "mode": "rw"}}
    status, output = containers.run(client, CPU_IMAGE, "ls", "/cache/huggingface/hub", volumes=volumes)
    assert status == 0 and "SmolLM2" in output


@pytest.mark.usefixtures("compose")
@pytest.mark.parametrize("action", ["serve", "check"])
def test_the_entry_point_runs_the_guard(client, tmp_path, qwen_chat, action):
    folder = shutil.copytree(qwen_chat, tmp_path / "both")
    shutil.copytree(shared("engines/0.17.0.post1_qwen2_0.5b"), folder / "engine")
    environment = {"TRITOK_MODEL": "/models/mounted", "TRITOK_ENGINE": "/models/mounted/engine"}
    environment["TRITOK_RUNTIME_VERSION"] = "1.2.1"
    volumes = mounted_copy(folder, tmp_path / "mounted")
    status, output = containers.run(client, CPU_IMAGE, action, environment=environment, volumes=volumes)
    assert status == 1 and "0.17.0.post1" in output and "25.02" in output, output
    assert "Starting Triton" not in output


@pytest.fixture(scope="module")
def stand_ins(client, compose):
    """The build arguments for both GPU targets. NVIDIA's images are many gigabytes, and need a GPU.

    The base lacks what they lack, and has their protobuf 7. Triton's has the wheel's files where NVIDIA puts them.
    """
    base = f"""
        FROM {CPU_IMAGE}
        USER root
        RUN pip uninstall -y tritok tritonclient gigatoken fastokens soxr && pip install --no-cache-dir protobuf==7.35.1
        ENV LD_LIBRARY_PATH=/opt/tritonserver/lib
    """
    containers.build(client, GPU_BASE, dockerfile=base)
    triton = f"""
        FROM {GPU_BASE}
        RUN cd /opt/venv/lib/python3*/site-packages && cp -rL pytriton/tritonserver /opt/ \
            && mkdir -p /opt/tritonserver/caches /opt/tritonserver/lib \
            && cp nvidia_pytriton.libs/* /opt/tritonserver/lib/ \
            && cp pytriton/tritonserver/python_backend_stubs/3.11/* /opt/tritonserver/backends/python/
    """
    containers.build(client, TRITON_BASE, dockerfile=triton)
    bases = dict.fromkeys(("GPU_IMAGE", "CPU_IMAGE", "TRTLLM_IMAGE"), GPU_BASE) | {"TRITON_IMAGE": TRITON_BASE}
    return bases | {"TRITON_PACKAGES": "libb64-dev", "TRITON_VERSION": "2.51.0"}


@pytest.mark.parametrize(("target", "triton"), [("gpu", "/opt/venv/"), ("gpu-1.3", "/opt/tritonserver/")])
def test_a_gpu_target_changes_no_package_and_serves(client, stand_ins, tmp_path, byte_model, ports, target, triton):
    image = f"{GPU_IMAGE}{target.removeprefix('gpu')}"
    containers.build(client, image, target=target, buildargs=stand_ins)

    before, after = (
        set(containers.run(client, name, "pip", "list", "--format=freeze")[1].splitlines())
        for name in (GPU_BASE, image)
    )
    assert "protobuf==7.35.1" in before and before <= after
    assert {line.partition("==")[0] for line in after - before} == {
        "tritok",
        "tritonclient",
        "gigatoken",
        "fastokens",
        "soxr",
    }

    environment = {"TRITOK_MODEL": "/models/mounted", "TRITOK_BACKEND": "echo", "TRITOK_HOST": "127.0.0.1"}
    container = client.containers.run(
        image,
        detach=True,
        network_mode="host",
        environment=environment | port_variables(ports),
        volumes=mounted_copy(byte_model, tmp_path / "mounted"),
    )
    try:
        wait_until_ready(container)
        assert curl(ports.HTTP, "/v2/models/ensemble/generate", {"text_input": "你好"})["text_output"] == "你好"
        assert container.exec_run(["tritok-entrypoint", "health"]).exit_code == 0
        assert container.exec_run(["id", "-u"]).output == b"1000\n"
        commands = container.exec_run(["sh", "-c", "cat /proc/[0-9]*/cmdline"]).output.decode().split("\0")
        assert any(word.startswith(triton) and word.endswith("/bin/tritonserver") for word in commands), commands
    finally:
        container.remove(force=True)
