"""Builds llmgw and runs its roles, for the demos and releases."""

import argparse
import contextlib
import json
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from typing import IO, Any

import tools

START_TIMEOUT_S = 300
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
PORTS_HINT = "To use other ports, give make LISTEN=... and ADMIN_LISTEN=..."


def build_llmgw(*options: str) -> str:
    command = ["cargo", "build", "--locked", "--message-format=json-render-diagnostics", *options]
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
    """Each child has a process group of its own, so that a Ctrl-C stops them in order."""
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, process_group=0)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(timeout=30)
        except (subprocess.TimeoutExpired, KeyboardInterrupt):
            process.kill()
            process.wait()


def wait_until(process: subprocess.Popen[bytes], condition: Callable[[], bool], failure: str) -> None:
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        time.sleep(0.2)
        if process.poll() is not None:
            break
        if condition():
            return
    sys.exit(failure)


def is_ready(admin: str) -> bool:
    with contextlib.suppress(OSError), DIRECT.open(f"http://{admin}/readyz", timeout=2):
        return True
    return False


def models(llmgw: str, admin: str) -> list[dict[str, Any]]:
    command = [llmgw, "ctl", "--server", admin, "get", "models", "-o", "json"]
    answer = subprocess.run(command, capture_output=True, check=False)
    return list(json.loads(answer.stdout)["items"]) if answer.returncode == 0 else []


def fetch(names: list[str], hint: str = "") -> None:
    try:
        for name in names:
            tools.ensure(name)
    except tools.Unavailable as error:
        sys.exit(f"{error}{hint}")


def main(parser: argparse.ArgumentParser, serve: Callable[[argparse.Namespace], int]) -> None:
    parser.add_argument("--listen", default="127.0.0.1:8080")
    parser.add_argument("--admin-listen", default="127.0.0.1:9090")
    arguments = parser.parse_args()
    for stop in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        sys.exit(serve(arguments))
