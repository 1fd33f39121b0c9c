"""Serves a small model behind the gateway until it is interrupted."""

import argparse
import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import tools

START_TIMEOUT_S = 120
MANIFEST = """\
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {{name: smol}}
spec:
  aliases: [default]
  endpoints:
    - {{url: "http://127.0.0.1:{port}", engine: {engine}}}
"""


def build_llmgw() -> str:
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics"]
    built = subprocess.run(command, cwd=tools.SCRIPTS.parent, stdout=subprocess.PIPE, text=True, check=False)
    if built.returncode != 0:
        sys.exit("llmgw could not be built.")
    messages = (json.loads(line) for line in built.stdout.splitlines())
    return str(next(message["executable"] for message in messages if message.get("executable")))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def running(command: list[str], log: IO[bytes] | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Each child has a process group of its own, so that the gateway drains before its engine stops."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(timeout=15)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            process.kill()
            process.wait()


def wait_until_ready(process: subprocess.Popen[bytes], url: str, failure: str) -> None:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if process.poll() is not None:
            break
        with contextlib.suppress(OSError), direct.open(url, timeout=2):
            return
    sys.exit(failure)


def fetch_tools(simulated: bool) -> None:
    try:
        tools.ensure("envoy")
    except tools.Unavailable as error:
        sys.exit(str(error))
    try:
        for tool in [] if simulated else ["llama", "model"]:
            tools.ensure(tool)
    except tools.Unavailable as error:
        sys.exit(f"{error}\n\nA real model cannot be served here. `make run-sim` serves a simulated one instead.")


def serve(listen: str, admin_listen: str, simulated: bool) -> int:
    fetch_tools(simulated)
    llmgw, port = build_llmgw(), free_port()
    manifest, engine_log = tools.TOOLS / "demo.yaml", tools.TOOLS / "demo-engine.log"
    manifest.write_text(MANIFEST.format(port=port, engine="sim" if simulated else "llamacpp"))
    if simulated:
        engine = [llmgw, "sim-engine", "--model", "smol", "--listen", f"127.0.0.1:{port}"]
    else:
        engine = [str(tools.LLAMA_SERVER), "--model", str(tools.MODEL), "--alias", "smol", "--host", "127.0.0.1"]
        engine += ["--port", str(port), "--metrics", "--parallel", "2", "--ctx-size", "8192", "--no-slots", "--no-ui"]
    gateway = [llmgw, "up", "-f", str(manifest), "--envoy", str(tools.ENVOY)]
    gateway += ["--listen", listen, "--admin-listen", admin_listen]

    with engine_log.open("wb") as log, running(engine, log) as engine_process:
        failure = f"The engine did not start; see {engine_log}. `make run-sim` serves a simulated model instead."
        wait_until_ready(engine_process, f"http://127.0.0.1:{port}/health", failure)
        with running(gateway) as gateway_process:
            failure = "The gateway did not start. To use other ports: make run LISTEN=... ADMIN_LISTEN=..."
            wait_until_ready(gateway_process, f"http://{admin_listen}/readyz", failure)
            print_greeting(listen, manifest, simulated)
            return gateway_process.wait()


def print_greeting(listen: str, manifest: Path, simulated: bool) -> None:
    what = "a SIMULATED model, whose answers are nonsense," if simulated else "SmolLM2-135M-Instruct on llama.cpp"
    body = json.dumps({"model": "smol", "stream": True, "messages": [{"role": "user", "content": "Say hello."}]})
    print(
        f"\nllmgw serves {what} as `smol` at http://{listen}/v1. Try:\n\n"
        f"  curl -N http://{listen}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'\n\n"
        f"Edits to {manifest} apply at once. Ctrl-C stops everything.\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--listen", default="127.0.0.1:8080")
    parser.add_argument("--admin-listen", default="127.0.0.1:9090")
    parser.add_argument("--simulated", action="store_true", help="use the simulated engine instead of llama.cpp")
    arguments = parser.parse_args()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(serve(arguments.listen, arguments.admin_listen, arguments.simulated))


if __name__ == "__main__":
    main()
