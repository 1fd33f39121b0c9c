"""Runs a simulated fleet under simulated traffic until it is interrupted."""

import argparse
import collections
import contextlib
import http.client
import json
import random
import shutil
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import Any

import launch
import tools

DIRECTORY = tools.TOOLS / "demo"
MODELS = DIRECTORY / "models.yaml"
H100 = {"gpuName": "NVIDIA H100 80GB HBM3", "gpuMemory": "81559MiB", "hcas": 2}
A100 = {"gpuName": "NVIDIA A100-SXM4-80GB", "gpuMemory": "80GiB", "hcas": 2}
L40S = {"gpuName": "NVIDIA L40S", "gpuMemory": "46068MiB", "nvlink": 0}
NODES: dict[str, dict[str, Any]] = {
    "a1": {"simulate": H100, "labels": {"example.com/hall": "a"}},
    "a2": {"simulate": H100, "labels": {"example.com/hall": "a"}},
    "b1": {"simulate": H100, "labels": {"example.com/hall": "b"}},
    "b2": {"simulate": H100, "labels": {"example.com/hall": "b"}},
    "b3": {"simulate": A100, "fabrics": [{"name": "ib-b", "hcas": ["mlx5_0", "mlx5_1"]}]},
    "c1": {"simulate": L40S},
}
CLIENTS = 6
# Each team's limits.
TEAMS = {
    "search": ["--monthly-budget", "500", "--band", "platinum"],
    "support": ["--monthly-budget", "100", "--rpm", "600"],
    "research": ["--daily-budget", "200", "--band", "bronze"],
}
OPERATOR = "operator@example.com"
REPORT_INTERVAL_S = 10


def settings_file(name: str, settings: dict[str, Any]) -> str:
    path = DIRECTORY / f"{name}.settings.yaml"
    path.write_text(json.dumps(settings))
    return str(path)


def start(stack: contextlib.ExitStack, name: str, command: list[str]) -> subprocess.Popen[bytes]:
    return stack.enter_context(launch.running(command, stack.enter_context((DIRECTORY / f"{name}.log").open("wb"))))


def start_fleet(
    stack: contextlib.ExitStack, llmgw: str, admin: str, config: str, console: str
) -> tuple[subprocess.Popen[bytes], str, list[int]]:
    """Returns the controller, its address and the agents' process ids."""
    address = f"127.0.0.1:{launch.free_port()}"
    command = [llmgw, "controller", "-f", str(MODELS), "--config", config, "--listen", address]
    command += ["--console-listen", console]
    controller = start(stack, "controller", [*command, "--admin-listen", admin, "--state-dir", str(DIRECTORY)])
    failure = f"The controller did not start; see {DIRECTORY}/controller.log. {launch.PORTS_HINT}"
    launch.wait_until(controller, lambda: launch.is_ready(admin), failure)
    agents = []
    for index, (name, node) in enumerate(NODES.items()):
        ports = [20000 + 200 * index, 20199 + 200 * index]
        config = settings_file(name, {"agent": {"nodeName": name, "portRange": ports} | node})
        command = [llmgw, "agent", "--controller", address, "--config", config, "--state-dir", str(DIRECTORY / name)]
        agents.append(start(stack, name, [*command, "--admin-listen", "127.0.0.1:0", "--stop-engines-on-exit"]).pid)
    return controller, address, agents


def start_gateway(
    stack: contextlib.ExitStack, llmgw: str, controller: str, listen: str, config: str, console: str
) -> None:
    picker, admin = (f"127.0.0.1:{launch.free_port()}" for _ in range(2))
    command = [llmgw, "epp", "--config", config, "--controller", controller]
    start(stack, "picker", [*command, "--listen", picker, "--admin-listen", admin])
    bootstrap = DIRECTORY / "envoy.json"
    command = [llmgw, "envoy-config", "--config", config, "--listen", listen, "--picker", picker, "--console", console]
    bootstrap.write_bytes(subprocess.check_output(command))
    envoy = start(
        stack, "envoy", [str(tools.ENVOY), "-c", str(bootstrap), "--concurrency", "1", "--disable-hot-restart"]
    )
    failure = f"The gateway did not start; see the logs in {DIRECTORY}. {launch.PORTS_HINT}"
    launch.wait_until(envoy, lambda: launch.is_ready(admin), failure)


def make_teams(llmgw: str, admin: str) -> tuple[list[str], str]:
    """Returns a key of each team, and the operator's password."""

    def ctl(*words: str) -> str:
        done = subprocess.run([llmgw, "ctl", "--server", admin, *words], capture_output=True, text=True, check=False)
        if done.returncode != 0:
            sys.exit(done.stderr)
        return done.stdout.strip()

    for team, limits in TEAMS.items():
        ctl("teams", "create", "--parents", f"demo/{team}", *limits)
    keys = [ctl("keys", "create", "--parents", f"demo/{team}/app/traffic") for team in TEAMS]
    return keys, ctl("accounts", "create", OPERATOR, "--role", "operator", "--team", "demo/search")


def send_traffic(listen: str, key: str, seed: int, outcomes: collections.Counter[str], stop: threading.Event) -> None:
    rng = random.Random(seed)
    while not stop.wait(rng.uniform(0.1, 1.0)):
        prompt = f"topic {rng.randrange(8)} " * rng.randrange(20, 400)
        body = {"model": rng.choice(["large", "medium", "small"]), "prompt": prompt, "stream": True, "max_tokens": 100}
        headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
        request = urllib.request.Request(f"http://{listen}/v1/completions", json.dumps(body).encode(), headers)
        try:
            with launch.DIRECT.open(request, timeout=60) as answer:
                text = answer.read()
            outcomes["answered" if b"[DONE]" in text and b'"error"' not in text else "failed"] += 1
        except (OSError, http.client.HTTPException):
            outcomes["failed"] += 1


def serve(arguments: argparse.Namespace) -> int:
    launch.fetch(["envoy"])
    llmgw, admin = launch.build_llmgw(), arguments.admin_listen
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir(parents=True)
    shutil.copy(tools.SCRIPTS.parent / "manifests/examples/simulated-fleet.yaml", MODELS)
    settings = {
        "auth": {"enabled": True, "publicUrl": f"http://{arguments.listen}"},
        "console": {"enabled": True},
        "controller": {"startupGrace": "2s", "lostAfter": "10s"},
    }
    config, console = settings_file("gateway", settings), f"127.0.0.1:{launch.free_port()}"
    outcomes: collections.Counter[str] = collections.Counter()
    stop = threading.Event()

    def is_serving() -> bool:
        return {model["status"] for model in launch.models(llmgw, admin)} == {"Ready"}

    with contextlib.ExitStack() as stack:
        controller, address, agents = start_fleet(stack, llmgw, admin, config, console)
        keys, password = make_teams(llmgw, admin)
        start_gateway(stack, llmgw, address, arguments.listen, config, console)
        launch.wait_until(controller, is_serving, f"The models did not start; see the logs in {DIRECTORY}.")
        stack.callback(stop.set)
        for seed in range(CLIENTS):
            client = (arguments.listen, keys[seed % len(keys)], seed, outcomes, stop)
            threading.Thread(target=send_traffic, args=client, daemon=True).start()
        print_greeting(Path(llmgw), admin, arguments.listen, password, agents[1])
        while controller.poll() is None:
            time.sleep(REPORT_INTERVAL_S)
            models = ", ".join(f"{m['name']} {m['ready']}/{m['replicas']}" for m in launch.models(llmgw, admin))
            print(f"{outcomes['answered']} answered, {outcomes['failed']} failed; ready: {models}", flush=True)
        return controller.returncode


def print_greeting(llmgw: Path, server: str, listen: str, password: str, victim: int) -> None:
    for kind in ("nodes", "replicas"):
        print(flush=True)
        subprocess.run([llmgw, "ctl", "--server", server, "get", kind], check=False)
    print(
        f"\nA SIMULATED fleet serves `large`, `medium` and `small` at http://{listen}/v1.\n\n"
        f"Open http://{listen}/console/fleet and log in as {OPERATOR} with the password {password}\n\n"
        "In another shell, try:\n\n"
        f'  export PATH="{llmgw.parent}:$PATH" LLMGW_SERVER={server}\n'
        "  llmgw ctl explain-placement large\n"
        "  llmgw ctl top\n"
        "  llmgw ctl doctor\n"
        f"  kill -9 {victim}    # node a2 dies, and `large` moves to the other fabric\n\n"
        f"Edits to {MODELS} roll out at once. The logs are beside it. Ctrl-C stops everything.\n",
        flush=True,
    )


if __name__ == "__main__":
    launch.main(argparse.ArgumentParser(description=__doc__), serve)
