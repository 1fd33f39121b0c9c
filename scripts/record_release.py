"""Runs a small installation of a release, and saves what it stores and reports as fixtures for later versions."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import launch
import release_names
import tools

Json = dict[str, Any]

MODELS = """\
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {name: sim}
spec:
  aliases: [default]
  price: {input: 2, cachedInput: 1, output: 5}
  slo: {tpotP99: 108ms}
  profiles:
    - name: small
      engine: sim
      gpuClass: h100-80g
      args: [--step-time, 20ms, --sequence-time, 10ms, --prefill-token-time, 0s, --context-token-time, 0s]
"""
# The stored routes name the engine's address, so the tests listen there. Nothing else uses this part of loopback.
SETTINGS = """\
auth: {enabled: true}
console: {enabled: true}
usage: {retention: 200years, hourlyRetention: 200years, flushTimeout: 100ms}
agent:
  nodeName: node-a
  address: 127.0.93.56
  labels: {rack: r1}
  simulate: {gpus: 2}
"""
EVER = "--from 2020-01 --to 2200-01"
STORE_REPORTS = [
    "orgs list --all",
    "teams list --all",
    "projects list --all",
    "keys list --all",
    "accounts list",
    "audit",
    "usage --requests",
    f"usage {EVER} --by hour,key,model",
    f"usage {EVER} --by month,org",
]
FLEET_REPORTS = {
    "get nodes": ["name", "cordon"],
    "get replicas": ["name", "model", "profile", "pool", "endpoint", "state", "shards"],
    "get benchmarks": None,
}
# They follow the day on which they are asked for.
DATED_FIELDS = {"spentToday", "spentThisMonth"}
STEADY_HEADERS = ["x-ratelimit-limit-requests", "x-ratelimit-limit-tokens", "x-llmgw-served-model"]
# The other files of a shard name the recording machine's paths and processes.
STORED_FILES = [
    "models.yaml",
    "settings.yaml",
    "backup.jsonl",
    "controller-state/store.db*",
    "controller-state/fleet.json",
    "picker-state/*.bin",
    "picker-state/usage.journal",
    "agent-state/shards/*/record.json",
    "agent-state/shards/*/status.json",
]


class Installation:
    """Its files are in the working directory."""

    def __init__(self, llmgw: Path) -> None:
        self.llmgw = str(llmgw)
        self.gateway = f"127.0.0.1:{launch.free_port()}"
        self.admins = {role: f"127.0.0.1:{launch.free_port()}" for role in ("controller", "epp", "agent")}
        self.controller_socket = f"unix:{Path.cwd()}/controller.sock"
        self.picker_socket = f"unix:{Path.cwd()}/picker.sock"

    @contextlib.contextmanager
    def role(self, name: str, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
        command = [self.llmgw, name, "--config", "settings.yaml", "--admin-listen", self.admins[name], *flags]
        with launch.running(command) as process:
            launch.wait_until(process, lambda: launch.is_ready(self.admins[name]), f"The {name} did not start.")
            yield process

    def controller(self) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        addresses = ["--listen", self.controller_socket, "--console-listen", f"unix:{Path.cwd()}/console.sock"]
        return self.role("controller", "-f", "models.yaml", "--state-dir", "controller-state", *addresses)

    def agent(self) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        flags = ["--controller", self.controller_socket, "--stop-engines-on-exit"]
        return self.role("agent", "--state-dir", "agent-state", *flags)

    def picker(self) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        addresses = ["--controller", self.controller_socket, "--listen", self.picker_socket]
        return self.role("epp", "--state-dir", "picker-state", *addresses)

    def envoy(self) -> contextlib.AbstractContextManager[subprocess.Popen[bytes]]:
        addresses = ["--picker", self.picker_socket, "--listen", self.gateway]
        return launch.running([self.llmgw, "envoy", "--envoy", str(tools.ENVOY), *addresses])

    def ctl(self, line: str) -> str:
        command = [self.llmgw, "ctl", "--server", self.admins["controller"], *line.split()]
        return subprocess.check_output(command, text=True).strip()

    def items(self, line: str, fields: list[str] | None = None) -> list[Json]:
        items = json.loads(self.ctl(f"{line} -o json"))["items"]
        return [{name: item[name] for name in fields or item if name not in DATED_FIELDS} for item in items]

    def metrics(self, role: str) -> str:
        with launch.DIRECT.open(f"http://{self.admins[role]}/metrics") as page:
            return str(page.read().decode())

    def picker_shows(self, series: str) -> bool:
        return series in self.metrics("epp").splitlines()

    def chat(self, key: str, stream: bool = False) -> Json:
        """Returns the parts of the answer that are the same each time."""
        messages = [{"role": "user", "content": "word " * 40}]
        body = json.dumps({"model": "default", "messages": messages, "max_tokens": 3, "stream": stream})
        headers = {"x-api-key": key, "content-type": "application/json"}
        request = urllib.request.Request(f"http://{self.gateway}/v1/chat/completions", body.encode(), headers)
        try:
            with launch.DIRECT.open(request) as answer:
                answer.read()
                steady = {name: answer.headers[name] for name in STEADY_HEADERS if name in answer.headers}
                return {"status": answer.status, "headers": steady}
        except urllib.error.HTTPError as refusal:
            return {"status": refusal.code, "code": json.load(refusal)["error"]["code"]}
        except urllib.error.URLError:
            return {"status": None}


def create_keys(site: Installation) -> dict[str, str]:
    """Returns the secrets, by what is special about each."""
    site.ctl("orgs create acme --monthly-budget 5000.25 --tpm 2000000")
    site.ctl("teams create acme/search --daily-budget 40 --band silver --isolate-cache")
    site.ctl("projects create acme/search/web --concurrency 50 --routing-profile batch --allow-external=false")
    keys = {
        "limited": site.ctl("keys create acme/search/web/frontend --rpm 600 --allow-pinning --expires 2199-01-01"),
        "without models": site.ctl("keys create acme/search/web/barred --models="),
        "with a tiny budget": site.ctl("keys create acme/search/web/frugal --monthly-budget 0.00001"),
        "before a rotation": site.ctl("keys create -p acme/Équipe/evals/nightly --models sim"),
        "after a rotation": site.ctl("keys rotate acme/Équipe/evals/nightly --overlap 100years"),
        "revoked": site.ctl("keys create acme/search/web/leaked"),
        "of a deleted org": site.ctl("keys create -p former/team/project/key"),
    }
    site.ctl("limits set acme/search --daily-budget 60")
    return keys


def create_accounts(site: Installation) -> dict[str, str]:
    """Returns the passwords of those that can log in."""
    passwords = {
        "operator@example.org": site.ctl("accounts create operator@example.org --role operator"),
        "lead@example.org": site.ctl("accounts create lead@example.org --team acme/search --role team-admin"),
    }
    site.ctl("accounts create suspended@example.org --team acme/search")
    site.ctl("accounts suspend suspended@example.org")
    return passwords


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n")


def copy_stored_files(folder: Path) -> None:
    for pattern in STORED_FILES:
        for path in Path().glob(pattern):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / path)


def use_the_gateway(site: Installation, picker: subprocess.Popen[bytes]) -> Json:
    """Returns what clients hold, and how each key is answered."""
    keys = create_keys(site)
    passwords = create_accounts(site)
    launch.wait_until(picker, lambda: site.chat(keys["of a deleted org"])["status"] == 200, "Nothing answers.")
    site.chat(keys["revoked"], stream=True)
    site.ctl("keys revoke acme/search/web/leaked")
    site.ctl("orgs delete former --recursive")
    launch.wait_until(picker, lambda: site.chat(keys["of a deleted org"])["status"] == 401, "A revoked key works.")
    answers = {name: {"secret": secret, "answer": site.chat(secret)} for name, secret in keys.items()}
    for series in ("llmgw_reservations_open 0", "llmgw_usage_pending 0"):
        wait_for_series(site, picker, series)
    return {"keys": answers, "passwords": passwords}


def wait_for_series(site: Installation, picker: subprocess.Popen[bytes], series: str) -> None:
    launch.wait_until(picker, lambda: site.picker_shows(series), f"The picker does not show {series}.")


def record(llmgw: Path, folder: Path) -> None:
    Path("models.yaml").write_text(MODELS)
    Path("settings.yaml").write_text(SETTINGS)
    site = Installation(llmgw)
    with site.controller() as controller, site.agent(), site.envoy():
        with site.picker() as picker:
            wait_for_series(site, picker, 'llmgw_model_usable{model="sim"} 1')
            site.ctl("bench sim --output-tokens 6 --step-duration 1s --apply")
            site.ctl("cordon node-a")
            clients = use_the_gateway(site, picker)
            site.ctl("backup backup.jsonl")
            reports = {line: site.items(line) for line in STORE_REPORTS}
            fleet_reports = {line: site.items(line, fields) for line, fields in FLEET_REPORTS.items()}
            scraped = "".join(site.metrics(role) for role in site.admins)

            # Without the controller, the usage of these requests stays in the journal.
            controller.terminate()
            controller.wait()
            for name in ("limited", "limited", "after a rotation"):
                site.chat(clients["keys"][name]["secret"])
        copy_stored_files(folder)

        with site.controller(), site.picker() as picker:
            wait_for_series(site, picker, "llmgw_usage_pending 0")
            delivered = {line: site.items(line) for line in STORE_REPORTS if line.startswith("usage")}

    write_json(folder / "clients.json", clients)
    write_json(folder / "reports.json", reports)
    write_json(folder / "fleet-reports.json", fleet_reports)
    write_json(folder / "delivered.json", delivered)
    write_json(folder / "examples.json", list(release_names.examples()))
    (folder / "names.txt").write_text(release_names.names(llmgw, scraped))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the llmgw of the release that is checked out")
    parser.add_argument("folder", type=Path, help="a folder that does not exist yet")
    arguments = parser.parse_args()
    llmgw = arguments.binary.resolve()
    folder = arguments.folder.resolve()
    if folder.exists():
        parser.error(f"{folder} exists, and a release's fixtures never change")
    os.environ["LLMGW_ADMIN_TOKEN"] = "token-of-the-recording"
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        record(llmgw, folder)


if __name__ == "__main__":
    main()
