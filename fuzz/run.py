"""Fuzzes our parsers with libFuzzer. An input that fails is saved in fuzz/cases, where `make test` replays it."""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "fuzz/cases"
BUILD = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve() / "fuzz"
COVERAGE = ["level=4", "inline-8bit-counters", "pc-table", "trace-compares"]
# Real engines' output, from which the fuzzer also starts.
RECORDINGS = {"stream": "epp/core/recordings", "metrics": "fleet/recordings"}


def build() -> Path:
    """With a target named, the flags are kept from build scripts, which have no fuzzer to report to."""
    host = subprocess.run(["rustc", "--print", "host-tuple"], capture_output=True, text=True, check=True).stdout.strip()
    flags = ["-Cpasses=sancov-module", *(f"-Cllvm-args=-sanitizer-coverage-{option}" for option in COVERAGE)]
    command = ["cargo", "build", "--locked", "--package", "llmgw-fuzz", "--features", "libfuzzer", "--target", host]
    environment = os.environ | {"RUSTFLAGS": " ".join([*flags, "-Copt-level=2", "-Cdebug-assertions"])}
    subprocess.run([*command, "--target-dir", BUILD], cwd=ROOT, env=environment, check=True)
    return BUILD / host / "debug/llmgw-fuzz"


def fuzz(program: Path, target: str, seconds: int) -> bool:
    corpus = BUILD / "corpus" / target
    corpus.mkdir(parents=True, exist_ok=True)
    seeds = [CASES / target, *([ROOT / RECORDINGS[target]] if target in RECORDINGS else [])]
    limits = [f"-max_total_time={seconds}", "-max_len=4096", "-timeout=10", "-rss_limit_mb=1024"]
    command: list[str | Path] = [program, *limits, f"-artifact_prefix={CASES / target}/", corpus, *seeds]
    environment = os.environ | {"LLMGW_FUZZ_TARGET": target}
    run = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    done = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", run.stderr)
    if run.returncode == 0 and done:
        print(f"{target}: no finding in {int(done[1]):,} inputs, which reached {done[2]} edges", flush=True)
        return True
    print(f"{target}: FAILED", *(line[:400] for line in run.stderr.splitlines()[-16:]), sep="\n", flush=True)
    return False


def main() -> None:
    known = sorted(folder.name for folder in CASES.iterdir())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--target", action="append", choices=known, help="may be repeated; all by default")
    arguments = parser.parse_args()
    program = build()
    passed = [fuzz(program, target, max(arguments.seconds, 1)) for target in arguments.target or known]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
