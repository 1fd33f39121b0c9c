"""Installs llmgw outside the checkout as a user would, and has each installation answer a request."""

import argparse
import contextlib
import json
import os
import shutil
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import dist
import launch
import tools
import version

STOP_TIMEOUT_S = 30
MANIFEST = """\
apiVersion: llmgw.dev/v1alpha1
kind: Model
metadata: {{name: sim}}
spec:
  endpoints: [{{url: "http://{engine}", engine: sim}}]
"""


def from_archive(release: str, directory: Path) -> Path:
    name = dist.archive_name(release)
    dist.output("tar", "--extract", "--file", dist.DIST / f"{name}.tar.gz", "--directory", directory)
    return directory / name / "llmgw"


def from_git(_release: str, directory: Path) -> Path:
    """Builds the last commit, which shows a file that was never added."""
    # In the checkout's target directory, cargo would take the checkout's build for this one's and compile nothing.
    target = directory / "target"
    source = ["--git", version.ROOT.as_uri(), "llmgw"]
    dist.output("cargo", "install", "--locked", *source, "--root", directory, "--target-dir", target)
    return directory / "bin/llmgw"


INSTALLERS = {"archive": from_archive, "git": from_git}


@contextlib.contextmanager
def serving(llmgw: Path, home: Path, role: str, *arguments: str) -> Iterator[str]:
    """Yields the role's address. Afterwards, SIGTERM must end it with status 0."""
    log = home / f"{role}.log"
    # Nothing of the developer's environment may help it, and nothing may be left in their home.
    clean = ["env", "-i", "-C", str(home), f"HOME={home}", f"PATH={os.defpath}"]
    command = [*clean, str(llmgw), role, "--listen", "127.0.0.1:0", *arguments]

    def address() -> str:
        lines = (line for line in log.read_text().split("\n")[:-1] if '"message":"listening"' in line)
        return next((str(json.loads(line)["listen"]) for line in lines), "")

    with log.open("wb") as file, launch.running(command, file) as process:
        try:
            launch.wait_until(process, lambda: bool(address()), f"llmgw {role} did not start.")
            yield address()
            process.terminate()
            if process.wait(STOP_TIMEOUT_S) != 0:
                sys.exit(f"llmgw {role} ended with status {process.returncode}.")
        except BaseException:
            print(log.read_text(), end="", file=sys.stderr)
            raise


def check_chat(gateway: str) -> None:
    body = {"model": "sim", "max_tokens": 8, "messages": [{"role": "user", "content": "Hello"}]}
    headers = {"content-type": "application/json"}
    request = urllib.request.Request(f"http://{gateway}/v1/chat/completions", json.dumps(body).encode(), headers)
    with launch.DIRECT.open(request, timeout=30) as response:
        answer = json.load(response)
    if not answer["choices"][0]["message"]["content"]:
        sys.exit(f"The answer is empty: {answer}")


def is_running(program: str) -> bool:
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "exe").samefile(program):
                return True
    return False


def check_serving(llmgw: Path, home: Path) -> None:
    with serving(llmgw, home, "sim-engine") as engine:
        (home / "models.yaml").write_text(MANIFEST.format(engine=engine))
        # A copy can be told from any other Envoy on this machine.
        envoy = str(shutil.copy(tools.ENVOY, home))
        with serving(llmgw, home, "up", "-f", "models.yaml", "--envoy", envoy, "--admin-listen", "127.0.0.1:0") as up:
            check_chat(up)
        if is_running(envoy):
            sys.exit("Envoy has outlived llmgw up.")


def check_chart(release: str) -> None:
    rendered = dist.output(
        dist.helm(), "template", "llmgw", dist.DIST / f"llmgw-{release}.tgz", "--kube-version=1.30.0"
    )
    for wanted in ("kind: CustomResourceDefinition", "kind: Deployment", f"llmgw:{release}"):
        if wanted not in rendered:
            sys.exit(f"The packaged chart renders without `{wanted}`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", choices=INSTALLERS, help="install only from this")
    only, release = parser.parse_args().source, version.agreed()
    launch.fetch(["envoy"])
    dist.output("env", "-C", dist.DIST, "sha256sum", "--check", "--strict", dist.CHECKSUMS)
    check_chart(release)
    print("ok: the checksums hold, and the packaged chart renders", flush=True)
    for source in [only] if only else INSTALLERS:
        with tempfile.TemporaryDirectory(prefix="llmgw-install-") as name:
            llmgw = INSTALLERS[source](release, Path(name))
            dist.require_release(llmgw, release)
            check_serving(llmgw, Path(name))
        print(f"ok: installed from {source}, llmgw answers a chat request and stops cleanly", flush=True)


if __name__ == "__main__":
    main()
