"""Builds this machine's release archive, the packaged chart and their checksums into dist/."""

import argparse
import hashlib
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import launch
import notices
import tools
import version

DIST = version.ROOT / "dist"
CHECKSUMS = DIST / "SHA256SUMS"
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# They keep their paths, so that the manual's links hold.
CONTENTS = [
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "LICENSE",
    "README.md",
    "docs",
    "manifests",
    "charts/llmgw/values.yaml",
    "charts/llmgw/files/alerts.yaml",
    "charts/llmgw/files/dashboard.json",
]
COMPLETIONS = {"bash": "llmgw.bash", "fish": "llmgw.fish", "zsh": "_llmgw"}


def archive_name(release: str) -> str:
    return f"llmgw-{release}-linux-{ARCHITECTURES.get(platform.machine(), platform.machine())}"


def helm() -> str:
    if found := shutil.which("helm"):
        return found
    launch.fetch(["helm"])
    return str(tools.HELM)


def output(*command: str | Path) -> str:
    try:
        return subprocess.check_output(command, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))


def require_release(binary: Path, release: str) -> None:
    stated = output(binary, "--version").strip()
    if stated != f"llmgw {release}":
        sys.exit(f"{binary} should be llmgw {release}, but says: {stated}")


def normalised(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    """Root's tar restores owners and modes, and the builder's mean nothing on another machine."""
    entry.mode = 0o755 if entry.mode & 0o100 else 0o644
    entry.uid = entry.gid = 0
    entry.uname = entry.gname = "root"
    return entry


def write_archive(binary: Path, name: str) -> None:
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(DIST / f"{name}.tar.gz", "w:gz", dereference=True) as archive,
    ):
        completions, licences = Path(scratch, "completions"), Path(scratch, "THIRD-PARTY-LICENSES")
        completions.mkdir()
        for shell, file in COMPLETIONS.items():
            (completions / file).write_text(output(binary, "completions", shell))
        licences.write_text(notices.text())
        made = {"llmgw": binary, completions.name: completions, licences.name: licences}
        sources = made | {path: version.ROOT / path for path in CONTENTS}
        for path, source in sources.items():
            archive.add(source, f"{name}/{path}", filter=normalised)


def write_checksums() -> None:
    lines = [f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in sorted(DIST.iterdir())]
    CHECKSUMS.write_text("".join(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="pack this llmgw instead of building one")
    prebuilt = parser.parse_args().binary
    release, packager = version.agreed(), helm()
    binary = Path(prebuilt or launch.build_llmgw("--profile", "dist")).resolve()
    require_release(binary, release)
    shutil.rmtree(DIST, ignore_errors=True)
    DIST.mkdir()
    write_archive(binary, archive_name(release))
    output(packager, "package", version.CHART, "--destination", DIST)
    write_checksums()
    print(*sorted(DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    main()
