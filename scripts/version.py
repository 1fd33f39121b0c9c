"""Prints llmgw's version, and fails if Cargo and the chart do not agree on it."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHART = ROOT / "charts/llmgw"


def agreed() -> str:
    version = str(tomllib.loads((ROOT / "Cargo.toml").read_text())["workspace"]["package"]["version"])
    chart = dict(re.findall(r"""^(\w+): *["']?([^\s"']+)""", (CHART / "Chart.yaml").read_text(), re.MULTILINE))
    for field in ("version", "appVersion"):
        if chart.get(field) != version:
            sys.exit(f"Cargo.toml has version {version}, but {CHART}/Chart.yaml has {field} {chart.get(field)}.")
    return version


if __name__ == "__main__":
    print(agreed())
