"""A container engine of the tests' own, a base image for it, and Compose."""

import ast
import contextlib
import io
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import docker
import pytest

from tests.support.data import ROOT, unavailable
from tests.support.server import wait_for

# Podman without systemd, cgroup delegation or a bridge, which is all that a CI sandbox has.
CONTAINERS_CONF = """
[containers]
netns = "host"
log_driver = "k8s-file"
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]

[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
exit_command_delay = 5
"""


def program(name):
    return shutil.which(name) or unavailable(f"needs {name} on PATH")


def compose_command():
    """Compose as a program of its own, or as Docker's plugin."""
    for command in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(command[0]):
            answer = subprocess.run([*command, "version", "--short"], capture_output=True, text=True)
            if answer.returncode == 0 and not answer.stdout.lstrip("v").startswith("1."):
                return command
    return unavailable("needs Docker Compose 2.24 or later")


def compose(*arguments, host="unix:///dev/null", **variables):
    """Compose's output. It sees no .env file and none of the user's settings, and no engine but `host`."""
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    # Podman has no BuildKit.
    environment |= {"DOCKER_HOST": host, "DOCKER_BUILDKIT": "0", **{name: str(v) for name, v in variables.items()}}
    command = [*compose_command(), "--env-file", os.devnull, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-6000:]}\n{done.stderr[-6000:]}"
    return done.stdout


@contextlib.contextmanager
def own_podman():
    """The address of a new Podman service, whose socket, images and containers go when it ends."""
    podman = [program("podman")]
    program("runc")
    if os.geteuid() != 0:
        unavailable("needs root to start a container engine of its own")
    # Not under pytest's folder: a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="tritok-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "containers.conf").write_text(CONTAINERS_CONF)
        environment = os.environ | {"CONTAINERS_CONF": f"{folder}/containers.conf", "DISABLE_HC_SYSTEMD": "true"}
        podman += [f"--root={folder}/root", f"--runroot={folder}/run", f"--tmpdir={folder}/tmp"]
        podman += [f"--network-config-dir={folder}/networks"]
        socket, log = folder / "podman.sock", folder / "log"
        with log.open("w") as output:
            command = [*podman, "system", "service", "--time=0", f"unix://{socket}"]
            service = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
        try:
            wait_for(lambda: socket.exists() or service.poll() is not None)
            if service.poll() is not None:
                unavailable(f"Podman does not run here: {log.read_text()}")
            yield f"unix://{socket}"
        finally:
            subprocess.run([*podman, "rm", "--all", "--force", "--time=0"], env=environment, capture_output=True)
            service.terminate()
            service.wait()
            # The storage driver leaves its folder mounted on itself.
            subprocess.run(["umount", "--lazy", folder / "root/overlay"], capture_output=True)


def client_of(host):
    return docker.DockerClient(base_url=host, version="auto", timeout=600)


def pip_settings():
    """This machine's pip settings, where the environment's win."""
    listing = subprocess.check_output([sys.executable, "-m", "pip", "config", "list"], text=True)
    pairs = sorted((line.partition("=") for line in listing.splitlines()), key=lambda pair: pair[0].startswith(":env:"))
    return {key.rpartition(".")[2]: ast.literal_eval(value) for key, _, value in pairs}


def cpu_torch_wheels():
    folders = pip_settings().get("find-links", "").split()
    return [wheel for folder in folders if Path(folder).is_dir() for wheel in Path(folder).glob("torch-*+cpu-cp311-*")]


def import_debian(client, scratch):
    """Stands in for debian:bookworm-slim, with no registry. It reaches packages and models as this machine does."""
    archive = scratch / "debian.tar"
    subprocess.run([program("mmdebstrap"), "--quiet", "--variant=apt", "bookworm", archive], check=True)
    settings = pip_settings()
    variables = {name: value for name, value in os.environ.items() if name.startswith(("HF_HUB_", "HF_ENDPOINT"))}
    variables.pop("HF_HUB_CACHE", None)
    variables["PATH"] = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    # Compiling all of torch, and storing the result, would take a quarter of the build.
    variables["PIP_COMPILE"] = "false"
    if "index-url" in settings:
        variables["PIP_INDEX_URL"] = settings["index-url"]
    with tarfile.open(archive, "a", dereference=True) as tar:
        if certificates := settings.get("cert") or os.environ.get("SSL_CERT_FILE"):
            tar.add(certificates, "etc/host-certificates.pem")
            variables |= dict.fromkeys(("PIP_CERT", "SSL_CERT_FILE"), "/etc/host-certificates.pem")
        for wheel in cpu_torch_wheels():
            tar.add(wheel, f"srv/{wheel.name}")
            variables["PIP_FIND_LINKS"] = "/srv"
    changes = [f"ENV {name}={value}" for name, value in variables.items()]
    client.api.import_image_from_file(str(archive), repository="localhost/tritok-test-debian", changes=changes)
    archive.unlink()
    return "localhost/tritok-test-debian"


def build(client, tag, dockerfile=None, **options):
    """Builds the text of a Dockerfile, or else the checkout's."""
    source = {"fileobj": io.BytesIO(dockerfile.encode())} if dockerfile else {"path": str(ROOT)}
    try:
        client.images.build(tag=tag, network_mode="host", rm=True, **source, **options)
    except docker.errors.BuildError as error:
        pytest.fail("".join(line.get("stream", "") for line in error.build_log) + str(error.msg))


def run(client, image, *command, **options):
    """The exit status and the output of one container, which has no network unless given one."""
    container = client.containers.run(image, list(command), detach=True, **{"network_mode": "none", **options})
    try:
        return container.wait()["StatusCode"], container.logs().decode()
    finally:
        container.remove(force=True)
