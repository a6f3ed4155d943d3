"""The Helm chart, rendered without a cluster. scripts/cluster_test runs it in one."""

import base64
import json
import os
import subprocess

import kubernetes_validate
import pytest
import requests
import yaml

from tests.support.containers import program
from tests.support.data import ROOT
from tests.support.server import Served
from tests.support.tensorrt_llm import double_environment

CHART = ROOT / "deploy/helm/tritok"
ENTRYPOINT = ROOT / "deploy/entrypoint"
SWITCHES = ("triton", "store", "inferencePool", "keda", "podMonitor", "alerts", "networkPolicy")
CUSTOM_KINDS = {"InferencePool", "HTTPRoute", "ScaledObject", "PodMonitor", "PrometheusRule"}
ON, OFF = {"enabled": True}, {"enabled": False}


def helm(values, release="tritok"):
    command = [program("helm"), "template", release, CHART, "--namespace=team", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render(release="tritok", **values):
    """Each manifest by its kind and name."""
    done = helm(values, release)
    assert done.returncode == 0, done.stderr
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(done.stdout) if item}


def pod_of(manifests):
    return manifests["Deployment", "tritok"]["spec"]["template"]["spec"]


def server_of(manifests):
    (server,) = pod_of(manifests)["containers"]
    return server


def variables_of(manifests):
    return {entry["name"]: entry.get("value") or entry["valueFrom"] for entry in server_of(manifests)["env"]}


@pytest.fixture(scope="module")
def default():
    return render()


@pytest.fixture(scope="module")
def everything():
    claims = {"modelsClaim": "models", "cacheClaim": "cache", "nodeSelector": {"pool": "gpu"}}
    return render(**dict.fromkeys(SWITCHES, ON), **claims, tls={"existingSecret": "certificate"})


@pytest.mark.parametrize("version", ["1.28", "1.37"])
def test_the_manifests_fit_the_kubernetes_schemas(everything, version):
    assert {kind for kind, _ in everything} >= CUSTOM_KINDS | {"NetworkPolicy"}
    for (kind, _), manifest in everything.items():
        if kind not in CUSTOM_KINDS:
            kubernetes_validate.validate(manifest, version, strict=True)


def test_the_defaults_are_safe(default):
    assert {kind for kind, _ in default} == {"Deployment", "Service", "PodDisruptionBudget", "Secret", "ConfigMap"}
    assert default["Deployment", "tritok"]["spec"]["replicas"] == 2
    assert [port["port"] for port in default["Service", "tritok"]["spec"]["ports"]] == [9000]
    assert server_of(default)["securityContext"]["readOnlyRootFilesystem"]
    assert variables_of(default)["TRITOK_TRITON_HOST"] == "127.0.0.1"
    assert "optional" not in json.dumps(pod_of(default))
    assert json.loads(default["ConfigMap", "tritok-dashboard"]["data"]["tritok.json"])["panels"]


def test_declining_the_key_leaves_triton_closed():
    manifests = render(auth=OFF)
    assert "keys" not in json.dumps(pod_of(manifests)) and ("Secret", "tritok-keys") not in manifests
    assert variables_of(manifests)["TRITOK_TRITON_HOST"] == "127.0.0.1"


def test_your_own_secrets_replace_the_charts():
    manifests = render(auth={"existingSecret": "teams"}, store=ON | {"existingSecret": "valkey"})
    assert not any(kind == "Secret" or name == "tritok-store" for kind, name in manifests)
    assert "teams" in [volume["secret"]["secretName"] for volume in pod_of(manifests)["volumes"] if "secret" in volume]
    assert variables_of(manifests)["TRITOK_STORE"] == {"secretKeyRef": {"name": "valkey", "key": "url"}}


def test_one_replica_is_neither_rolled_nor_evicted_into_an_outage():
    manifests = render(replicas=1, drainSeconds=900)
    assert manifests["Deployment", "tritok"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0
    assert manifests["PodDisruptionBudget", "tritok"]["spec"]["minAvailable"] == 1
    server = server_of(manifests)
    pause = int(server["lifecycle"]["preStop"]["exec"]["command"][1])
    assert "--drain-seconds=900" in server["args"] and pod_of(manifests)["terminationGracePeriodSeconds"] > pause + 900


def test_a_selector_matches_only_its_own_release_and_component(everything):
    both = everything | render("other", store=ON)
    pods = {name: item["spec"]["template"] for (kind, name), item in both.items() if kind == "Deployment"}
    assert len(pods) == 4
    for (_, name), manifest in everything.items():
        spec = manifest.get("spec", {})
        if selector := spec.get("selector") or spec.get("podSelector"):
            labels = selector.get("matchLabels", selector).items()
            chosen = [owner for owner, pod in pods.items() if labels <= pod["metadata"]["labels"].items()]
            assert chosen == [name.removesuffix("-triton")]


def test_the_switches_fit_each_other(everything):
    assert "replicas" not in everything["Deployment", "tritok"]["spec"]
    server = server_of(everything)
    assert {mount["name"] for mount in server["volumeMounts"]} == {v["name"] for v in pod_of(everything)["volumes"]}
    ports = everything["Service", "tritok-triton"]["spec"]["ports"]
    assert {port["targetPort"] for port in ports} < {port["name"] for port in server["ports"]}
    assert server["readinessProbe"]["httpGet"]["scheme"] == "HTTPS"
    queries = [trigger["metadata"]["query"] for trigger in everything["ScaledObject", "tritok"]["spec"]["triggers"]]
    queries += [rule["expr"] for rule in everything["PrometheusRule", "tritok"]["spec"]["groups"][0]["rules"]]
    assert all(query.count("{") == query.count('{job="team/tritok"') > 0 for query in queries)
    # A rule without peers would admit everyone, so Triton's ports have none.
    (rule,) = everything["NetworkPolicy", "tritok"]["spec"]["ingress"]
    assert rule["from"] and rule["ports"] == [{"port": 9000}]


def test_an_engine_gets_its_gpus_and_its_values_as_written():
    parameters = {"max_tokens_in_paged_kv_cache": 2000000, "enable_kv_cache_reuse": False}
    resources = {"limits": {"memory": "8Gi"}}
    manifests = render(backend="tensorrtllm", engine="/e/$(A)", engineParams=parameters, gpus=4, resources=resources)
    server, variables = server_of(manifests), variables_of(manifests)
    assert server["resources"] == {"requests": {"cpu": "4"}, "limits": {"memory": "8Gi", "nvidia.com/gpu": 4}}
    assert server["args"][-2:] == [f"--engine-param={key}={json.dumps(parameters[key])}" for key in sorted(parameters)]
    assert variables["TRITOK_ENGINE"] == "/e/$$(A)" and "TRITOK_LLM_ARGS" not in variables


def test_a_remote_front_needs_no_gpu_and_outlives_its_engine():
    manifests = render(backend="remote", engineUrl="http://engine:8000")
    server = server_of(manifests)
    assert server["image"].endswith(":cpu") and "nvidia" not in json.dumps(pod_of(manifests))
    assert [name for name in server if "health" in json.dumps(server[name])] == ["readinessProbe"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"replicaCount": 3}, "replicaCount"),
        ({"auth": {"enabled": "no"}}, "enabled"),
        ({"auth": None}, "auth"),
        ({"auth": OFF | {"existingSecret": "teams"}}, "needs auth.enabled"),
        ({"engine": "/e"}, "engine is for backend=tensorrtllm"),
        ({"backend": "remote"}, "needs `engineUrl`"),
        ({"keda": ON, "replicas": 5}, "keda.maxReplicas"),
        ({"extraArgs": ["--drain-seconds=900"]}, "drainSeconds"),
    ],
)
def test_wrong_values_are_refused(values, message):
    done = helm(values)
    assert done.returncode and message in done.stderr, done.stderr


def test_a_real_server_runs_on_the_default_pods_settings(default, tmp_path, mistral):
    keys = base64.b64decode(default["Secret", "tritok-keys"]["data"]["keys.yaml"])
    (tmp_path / "keys.yaml").write_bytes(keys)
    container = server_of(default)
    arguments = [argument.replace("/etc/tritok/keys", str(tmp_path)) for argument in container["args"]]
    variables = variables_of(default) | {"TRITOK_MODEL": str(mistral), "TRITOK_HOST": "127.0.0.1"}
    with Served(command=[ENTRYPOINT, *arguments], env=double_environment(tmp_path) | variables, openai=True) as server:
        gateway = f"http://127.0.0.1:{server.openai_port}"
        assert requests.get(gateway + container["readinessProbe"]["httpGet"]["path"], timeout=60).ok
        assert requests.get(f"{gateway}/v1/models", timeout=60).status_code == 401
        assert requests.get(
            f"{gateway}/v1/models", headers={"x-api-key": yaml.safe_load(keys)["default"]}, timeout=60
        ).ok
        ports = {"TRITOK_HTTP_PORT": str(server.http_port), "TRITOK_OPENAI_PORT": str(server.openai_port)}
        _, *liveness = container["livenessProbe"]["exec"]["command"]
        subprocess.run([ENTRYPOINT, *liveness], env=os.environ | variables | ports, check=True)
