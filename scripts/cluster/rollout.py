"""The checks of scripts/cluster_test, which runs this inside its cluster. Exits with 1 if any fails."""

import base64
import http.client
import json
import os
import random
import socket
import string
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from tests.support.data import ROOT, make_byte_model

CHART = ROOT / "deploy/helm/tritok"
STATE = Path(os.environ["WORK"], "state")
STEP_MS = 100
# A long stream outlasts the preStop pause and the default of --drain-seconds together.
SECONDS = {"short": 1, "long": 60}
CLIENTS_OF_EACH_KIND = 4
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
GENERATING = {
    "/v1/completions": {"prompt": "Hello"},
    "/v1/chat/completions": CHAT,
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "Hello"},
}


def run(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)


def get(*what: str) -> dict:
    return json.loads(run("kubectl", "get", *what, "--output=json"))


def pods() -> dict[str, str]:
    """Each pod's name and address, also of those that are draining."""
    return {pod["metadata"]["name"]: pod["status"].get("podIP", "") for pod in get("pods")["items"]}


def require(holds: bool, claim: str) -> None:
    print(f"{'ok' if holds else 'FAILED'}: {claim}", flush=True)
    if not holds:
        sys.exit(1)


def write_values() -> Path:
    """The chart's defaults, but on `echo`. The image has no Python, so this one is mounted in."""
    model = STATE / "model"
    make_byte_model(model)
    folders = {sys.prefix, sys.base_prefix, *filter(os.path.isdir, sys.path)} - {str(ROOT)}
    outermost = [path for path in folders if not any(Path(path).is_relative_to(other) for other in folders - {path})]
    mounts = dict(enumerate([*sorted(outermost), str(model)]))
    values = {
        "model": str(model),
        "backend": "echo",
        "extraArgs": [f"--echo-step-ms={STEP_MS}"],
        "image": {"repository": "localhost/tritok", "tag": "test"},
        "resources": {"requests": {"cpu": "200m", "memory": "512Mi"}},
        # As on GPUs, where an old pod must leave first.
        "rollout": {"surge": False},
        "volumes": [{"name": f"host{n}", "hostPath": {"path": path}} for n, path in mounts.items()],
        "volumeMounts": [{"name": f"host{n}", "mountPath": path, "readOnly": True} for n, path in mounts.items()],
    }
    (STATE / "values.json").write_text(json.dumps(values))
    return STATE / "values.json"


def check_pod_security() -> None:
    run("kubectl", "create", "namespace", "strict")
    run("kubectl", "label", "namespace", "strict", "pod-security.kubernetes.io/warn=restricted")
    switches = "triton.enabled=true,store.enabled=true,networkPolicy.enabled=true"
    command = ["kubectl", "create", "--namespace=strict", "--dry-run=server", "--warnings-as-errors", "--filename=-"]
    manifests = run("helm", "template", CHART, "--set", switches)
    done = subprocess.run(command, input=manifests, text=True, stdout=subprocess.DEVNULL)
    require(done.returncode == 0, "the API server takes the chart at the Pod Security level `restricted`")


def deploy(values: Path, *options: str) -> None:
    run("helm", "upgrade", "--install", "tritok", CHART, "--values", values, *options)
    if subprocess.run(["kubectl", "rollout", "status", "deployment/tritok", "--timeout=10m"]).returncode:
        subprocess.run(["kubectl", "describe", "pods"])
        require(False, "the pods become ready")


def post(connection: http.client.HTTPConnection, path: str, body: dict, key: str) -> tuple[int, str]:
    headers = {"Content-Type": "application/json"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    connection.request("POST", path, json.dumps(body), headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


def is_open(host: str, port: int) -> bool:
    with socket.socket() as probe:
        probe.settimeout(10)
        return probe.connect_ex((host, port)) == 0


def check_keys(service: dict, key: str) -> None:
    require([port["port"] for port in service["ports"]] == [9000], "the Service has only the gateway's port")
    addresses = list(pods().values())
    for sent, expected, name in (("", 401, "no key"), ("wrong", 401, "a wrong key"), (key, 200, "the key")):
        statuses = [
            post(http.client.HTTPConnection(host, 9000, timeout=120), path, body, sent)[0]
            for host in (service["clusterIP"], *addresses)
            for path, body in GENERATING.items()
        ]
        require(
            set(statuses) == {expected}, f"{statuses.count(expected)} of {len(statuses)} get {expected} with {name}"
        )
    require(not any(is_open(host, port) for host in addresses for port in (8000, 8001)), "Triton's ports are closed")
    metrics_port = [http.client.HTTPConnection(host, 8002, timeout=120) for host in addresses]
    statuses = [post(port, "/v2/models/ensemble/generate", {"text_input": "Hello"}, "")[0] for port in metrics_port]
    require(200 not in statuses, "Triton's metrics port does not generate")


def check_container() -> None:
    shell = ["kubectl", "exec", "deployment/tritok", "--", "sh", "-c"]
    require(" / overlay ro," in run(*shell, "cat /proc/mounts"), "the root is read-only")
    require(run(*shell, "tritok-entrypoint health --generate --timeout=120") == "Healthy.\n", "liveness passes")
    states = run(*shell, "(sleep 1 &); sleep 5; ps -o stat").split()
    require("Z" not in states, "an orphan leaves no zombie")


@dataclass
class Client:
    """Streams one reply after another, and never retries."""

    host: str
    key: str
    length: str
    connections: str
    sent: int = 0
    losses: list[str] = field(default_factory=list)

    def run(self, delay: float, stop: threading.Event) -> None:
        connection = http.client.HTTPConnection(self.host, 9000, timeout=120)
        stop.wait(delay)
        while not stop.is_set():
            self.sent += 1
            try:
                self._stream(connection)
            except Exception as error:
                self.losses.append(f"{time.strftime('%T')} {error!r}")
                connection.close()
                stop.wait(0.5)
            if self.connections == "new":
                connection.close()

    def _stream(self, connection: http.client.HTTPConnection) -> None:
        """Raises unless the whole prompt comes back."""
        prompt = "".join(random.choices(string.ascii_letters, k=SECONDS[self.length] * 1000 // STEP_MS))
        body = {"prompt": prompt, "max_tokens": len(prompt), "stream": True}
        status, text = post(connection, "/v1/completions", body, self.key)
        events = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
        if status != 200 or events[-1:] != ["[DONE]"] or '"error"' in text:
            raise ValueError(f"status {status}, ending in {text[-200:]}")
        reply = "".join(choice["text"] for event in events[:-1] for choice in json.loads(event)["choices"])
        if reply != prompt:
            raise ValueError(f"another reply than the prompt, of {len(reply)} letters")


def check_rollout(values: Path, host: str, key: str) -> None:
    stop = threading.Event()
    kinds = {(length, connections): [] for length in SECONDS for connections in ("new", "reused")}
    threads = []
    for (length, connections), clients in kinds.items():
        for number in range(CLIENTS_OF_EACH_KIND):
            clients.append(Client(host, key, length, connections))
            # Staggered, so that a pod is always told to stop early in some stream.
            delay = SECONDS[length] * number / CLIENTS_OF_EACH_KIND
            threads.append(threading.Thread(target=clients[-1].run, args=(delay, stop), daemon=True))
            threads[-1].start()
    time.sleep(5)
    old, started = pods(), time.monotonic()
    deploy(values, "--set-string=podAnnotations.rollout=2")
    run("kubectl", "wait", "--for=delete", "--timeout=6m", *(f"pod/{name}" for name in old))
    seconds = time.monotonic() - started
    time.sleep(5)
    stop.set()
    for thread in threads:
        thread.join()

    for (length, connections), clients in kinds.items():
        losses = [loss for client in clients for loss in client.losses]
        print(f"{length} streams on {connections} connections: lost {len(losses)} of {sum(c.sent for c in clients)}")
        for loss in losses[:5]:
            print(f"  {loss}")
    require(len(old) == len(pods()) == 2 and not old.keys() & pods(), f"both pods were replaced, in {seconds:.0f} s")
    require(all(c.sent and not c.losses for clients in kinds.values() for c in clients), "no stream was lost")


def main() -> None:
    check_pod_security()
    values = write_values()
    deploy(values)
    service = get("service", "tritok")["spec"]
    key = yaml.safe_load(base64.b64decode(get("secret", "tritok-keys")["data"]["keys.yaml"]))["default"]
    check_keys(service, key)
    check_container()
    check_rollout(values, service["clusterIP"], key)


if __name__ == "__main__":
    main()
