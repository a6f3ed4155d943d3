"""A server that is set up from a file, with TLS on its gateway."""

import contextlib
import http.client
import ssl
import subprocess

import pytest
import requests

from tests.support.server import Served, wait_for
from tritok.cli import main


def make_certificate(folder, name):
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = ["openssl", "req", "-x509", "-nodes", "-subj", "/CN=tritok"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256"]
    subprocess.run(
        [*command, "-addext", "subjectAltName=IP:127.0.0.1", "-out", chain, "-keyout", key],
        check=True,
        capture_output=True,
    )
    return chain, key


def test_it_serves_https_renews_its_certificate_and_stops(byte_model, tmp_path):
    chain, key = make_certificate(tmp_path, "old")
    config = tmp_path / "tritok.yaml"
    config.write_text(
        f"model: {byte_model}\nbackend: echo\ntls-cert: {chain}\ntls-key: {key}\napi-key: filed\ndrain-seconds: 600\n"
    )
    with Served("--config", config, "--api-key", "typed", openai=True) as server:
        url = f"https://127.0.0.1:{server.openai_port}"

        def complete(api_key):
            body, headers = {"prompt": "tide", "max_tokens": 2}, {"x-api-key": api_key}
            return requests.post(f"{url}/v1/completions", json=body, headers=headers, verify=str(chain), timeout=60)

        assert f"OpenAI {url}/v1" in server.log
        assert complete("typed").json()["choices"][0]["text"] == "ti"
        assert complete("filed").status_code == 401
        assert main(["health", "--url", server.url, "--openai-url", url]) == 0
        assert main(["health", "--url", server.url, "--openai-url", url.replace("https", "http")]) == 1

        new_chain, new_key = make_certificate(tmp_path, "new")
        new_key.replace(key)
        wait_for(lambda: "The last certificate stays in use" in server.log)
        assert complete("typed").ok
        new_chain.replace(chain)
        wait_for(lambda: "uses the new certificate" in server.log)
        assert complete("typed").ok

        context = ssl.create_default_context(cafile=chain)
        with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", server.openai_port, context=context)) as idle:
            idle.request("GET", "/health")
            assert idle.getresponse().read()
            server.process.terminate()
            # Less than TLS would wait for this client to say goodbye.
            assert server.process.wait(25) == 0


def test_files_that_cannot_work_are_refused_before_anything_starts(tmp_path, capsys):
    (chain, key), (_, other_key) = make_certificate(tmp_path, "a"), make_certificate(tmp_path, "b")
    locked = tmp_path / "locked.key"
    subprocess.run(["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked], check=True)
    serve = ["serve", "--openai-port=9000", f"--tls-cert={chain}"]
    for bad, cause in ((other_key, "its own private key"), (locked, "has a password"), (tmp_path / "no", "be read")):
        assert main([*serve, f"--tls-key={bad}"]) == 1
        assert cause in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(serve)
    assert "give both" in capsys.readouterr().err
