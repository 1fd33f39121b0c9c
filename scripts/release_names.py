"""Lists the names and the examples that this checkout's manual gives its users."""

import json
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import version

# The manual has these in prose and in shorthand, so they are spelled out here.
GATEWAY_ROUTES = """
    POST /v1/chat/completions, POST /v1/completions, POST /v1/responses, POST /v1/messages, POST /v1/embeddings,
    POST /v1/rerank, GET /v1/models, GET /v1/models/NAME, GET /me, GET /claim/TOKEN, POST /claim/TOKEN,
    GET /, GET /chat, GET /console/login
"""
HEALTH_ROUTES = "GET /healthz, GET /readyz, GET /metrics"
SHORTHAND_HEADERS = [
    f"x-ratelimit-{figure}-{unit}" for figure in ("limit", "remaining", "reset") for unit in ("requests", "tokens")
]
# Every map in the settings accepts this key.
ANY_KEY = "vllm"


def read(path: str) -> str:
    return (version.ROOT / path).read_text()


def pages() -> list[Path]:
    return [version.ROOT / "README.md", *sorted((version.ROOT / "docs").glob("*.md"))]


def commands() -> Iterator[str]:
    for section in read("docs/reference/commands.md").split("\n## ")[1:]:
        command, _, help_text = section.partition("\n")
        yield f"command {command}"
        for short, long in re.findall(r"^ +(?:(-\w), )?(--[\w-]+)", help_text, re.MULTILINE):
            yield from (f"flag {command} {flag}" for flag in (short, long) if flag not in ("", "-h", "--help"))
        for variable in re.findall(r"\[env: (\w+)", help_text):
            yield f"variable {command} {variable}"
        for choices in re.findall(r"\[possible values: ([^]]+)]", help_text):
            yield from (f"choice {command} {choice}" for choice in choices.split(", "))


def fields_of(llmgw: Path, section: str) -> list[str]:
    """The binary lists a section's fields when it refuses an unknown one."""
    document: Any = {"no-such-field": 0}
    for step in reversed(re.findall(r"\[]|[^.[]+", section)):
        document = [document] if step == "[]" else {step.replace("*", ANY_KEY): document}
    command = [str(llmgw), "check", "--config", "/dev/stdin"]
    refusal = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True, check=False).stderr
    _, _, expected = refusal.partition("unknown field `no-such-field`, expected ")
    return re.findall(r"\w+", expected.removeprefix("one of "))


def settings(llmgw: Path, section: str = "") -> Iterator[str]:
    for field in fields_of(llmgw, section):
        path = f"{section}.{field}".removeprefix(".")
        yield f"setting {path}"
        # The chart writes that section, and the manual does not list its fields.
        if path != "kubernetes":
            for below in (path, f"{path}.*", f"{path}[]"):
                yield from settings(llmgw, below)


def scorers() -> Iterator[str]:
    table = read("docs/routing.md").split("| Scorer |")[1].split("\n\n")[0]
    yield from (f"scorer {name}" for name in re.findall(r"^\| `([\w-]+)`", table, re.MULTILINE))


def resources() -> Iterator[str]:
    for section in read("docs/reference/resources.md").split("\n## ")[1:]:
        kind = section.partition("\n")[0]
        for path, type_name in re.findall(r"^\| `(\S+)` \| ([^|;]+?)[;|]", section, re.MULTILINE):
            yield f"field {kind}.{path}"
            if ", " in type_name:
                yield from (f"field {kind}.{path}={choice}" for choice in type_name.strip().split(", "))


def helm_values(schema: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in schema.get("properties", {}).items():
        yield f"value {prefix}{name}"
        yield from helm_values(value, f"{prefix}{name}.")


def routes() -> Iterator[str]:
    yield from (f"route {route.strip()}" for route in GATEWAY_ROUTES.split(","))
    yield from (f"admin-route {route.strip()}" for route in HEALTH_ROUTES.split(","))
    admin_api = json.loads((version.ROOT / "docs/reference/admin-api.json").read_text())
    for path, methods in admin_api["paths"].items():
        # Only the gateway serves the login.
        if path != "/admin/v1/login":
            yield from (f"admin-route {method.upper()} {path.replace('{name}', 'NAME')}" for method in methods)


def headers() -> Iterator[str]:
    named = re.findall(r"`(x-[a-z-]+)`", read("docs/api.md") + read("docs/inference-extension.md"))
    yield from (f"header {name}" for name in named + SHORTHAND_HEADERS)


def errors() -> Iterator[str]:
    """With its status, where a code always has the same one."""
    tables = read("epp/core/src/error/mod.rs") + read("envoy/src/local_reply.rs")
    statuses = {code: status for status, code in re.findall(r'(\d{3}), "(\w+)"', tables)}
    # This code can also carry the engine's own status.
    del statuses["engine_error"]
    section = read("docs/api.md").split("\n## Errors")[1].split("\n## ")[0]
    for code in re.findall(r"`([a-z_]+)`", section):
        if code in statuses:
            yield f"error {statuses[code]} {code}"
        elif code.startswith(("engine_", "context_")):
            yield f"error {code}"


def metrics(scraped: str) -> Iterator[str]:
    """With the labels of the series in `scraped`."""
    for name in re.findall(r"`(llmgw_\w+)`", read("docs/monitoring.md")):
        yield f"metric {name}"
        for labels in re.findall(rf"^{name}(?:_count)?{{(.*)}}", scraped, re.MULTILINE):
            yield from (f"label {name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))


def names(llmgw: Path, scraped_metrics: str) -> str:
    """Each line has a kind, a space and a name."""
    chart_schema = json.loads(read("charts/llmgw/values.schema.json"))
    lines = [
        *commands(),
        *settings(llmgw),
        *scorers(),
        *resources(),
        *helm_values(chart_schema),
        *routes(),
        *headers(),
        *errors(),
        *metrics(scraped_metrics),
    ]
    return "".join(f"{line}\n" for line in sorted(set(lines)))


def examples() -> Iterator[dict[str, str]]:
    for page in pages():
        # Resources may need the settings that stand above them.
        latest_settings = ""
        for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
            if "apiVersion" in block:
                yield {"page": page.name, "settings": latest_settings, "resources": block}
            else:
                latest_settings = block
                yield {"page": page.name, "settings": block}
