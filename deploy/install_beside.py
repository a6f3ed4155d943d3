#!/usr/bin/env python3
"""Installs tritok from a checkout without changing any package that is there: install_beside.py [CHECKOUT].

NVIDIA's images hold builds that only work together. pip has no "add, but never replace", so this has pip plan the
install with every present version pinned, and then adds only what is missing.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")
# The extras to try, best first. `media` needs a newer transformers than older images have.
EXTRAS = ("openai,media,remote,store", "openai,remote,store", "openai")
# tritonclient asks for protobuf 6, and TensorRT-LLM 1.2 takes 7, on which tritonclient also runs. So tritonclient's
# cap is waived as a last resort. The present protobuf stays all the same, and PROOF shows whether the pair works.
WAIVERS = ((), ("protobuf",))
PROOF = """
import starlette, tritok.serving.service, uvicorn
from tritok.settings import Settings
from tritok.repository.writer import repository_files
assert repository_files(Settings())
"""


def canonical(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def installed() -> dict[str, str]:
    listing = json.loads(subprocess.check_output([*PIP, "list", "--format=json"]))
    return {canonical(entry["name"]): entry["version"] for entry in listing if entry["name"] != "tritok"}


def plan(requirement: str, pins: dict[str, str]) -> dict[str, str]:
    """The packages that pip would install. Raises CalledProcessError if there is no way under these pins."""
    with tempfile.TemporaryDirectory() as scratch:
        constraints, report = Path(scratch, "constraints.txt"), Path(scratch, "report.json")
        constraints.write_text("".join(f"{name}=={version}\n" for name, version in pins.items()))
        command = [*PIP, "install", "--dry-run", "--report", str(report), "-c", str(constraints), requirement]
        subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        entries = [entry["metadata"] for entry in json.loads(report.read_text())["install"]]
    return {canonical(entry["name"]): entry["version"] for entry in entries}


def best_plan(checkout: Path, present: dict[str, str]) -> dict[str, str]:
    failure = ""
    for extras in EXTRAS:
        for waived in WAIVERS:
            try:
                wanted = plan(f"{checkout}[{extras}]", {name: present[name] for name in present.keys() - set(waived)})
            except subprocess.CalledProcessError as error:
                failure = error.output
                continue
            print(f"tritok: Installing tritok[{extras}].", flush=True)
            return wanted
        print(f"tritok: tritok[{extras}] does not fit beside the packages here.", flush=True)
    sys.exit(f"{failure}\ntritok: error: pip found no way to add tritok without a change. Use another base image.")


def main() -> None:
    checkout = Path(sys.argv[1] if len(sys.argv) > 1 else Path(__file__).parent.parent).resolve()
    before = installed()
    wanted = best_plan(checkout, before)
    missing = [f"{name}=={version}" for name, version in wanted.items() if name not in (*before, "tritok")]
    subprocess.run([*PIP, "install", "--no-deps", *missing, str(checkout)], check=True)
    if changed := sorted(name for name, _ in before.items() - installed().items()):
        sys.exit(f"tritok: error: pip changed {', '.join(changed)}.")
    if subprocess.run([sys.executable, "-c", PROOF]).returncode:
        sys.exit("tritok: error: tritok does not run on the packages here. Use another base image.")


if __name__ == "__main__":
    main()
