PYTHON ?= python3
LISTEN ?= 127.0.0.1:8080
ADMIN_LISTEN ?= 127.0.0.1:9090
LLMGW_TOOLS ?= $(CURDIR)/.tools
export LLMGW_TOOLS

FETCH = $(PYTHON) scripts/tools.py
ADDRESSES = --listen $(LISTEN) --admin-listen $(ADMIN_LISTEN)
VENV = "$(LLMGW_TOOLS)/venv/bin"
# Named one by one, because rustfmt does not follow the modules that a macro declares.
RUST_FILES = $(shell find . -name target -prune -o -name '.?*' -prune -o -name '*.rs' -print)

.PHONY: run run-sim demo test test-cluster crds lint fmt bench prerequisites

run: prerequisites
	@exec $(PYTHON) scripts/serve_model.py $(ADDRESSES)

run-sim: prerequisites
	@exec $(PYTHON) scripts/serve_model.py $(ADDRESSES) --simulated

demo: prerequisites
	@exec $(PYTHON) scripts/serve_fleet.py $(ADDRESSES)

test: prerequisites
	@$(FETCH) envoy
	@$(FETCH) redis postgres prometheus clients llama model browser || echo "WARNING: the tests that need this will be SKIPPED." >&2
	cargo test --locked --workspace --no-fail-fast

test-cluster: prerequisites
	@[ -n "$$KUBECONFIG" ] && [ -n "$$REGISTRY" ] || \
		{ echo "Set KUBECONFIG to a cluster that can be thrown away, and REGISTRY; see docs/development.md." >&2; exit 1; }
	@$(FETCH) postgres
	cargo test --locked --workspace --test cluster -- --test-threads 1 $(TEST)

crds:
	cargo run --locked --quiet -- crds | tee charts/llmgw/files/crds.yaml >manifests/crds.yaml

lint: prerequisites
	@$(FETCH) lint
	@rustfmt --edition 2024 --check $(RUST_FILES)
	cargo clippy --locked --workspace --all-targets --test cluster -- -D warnings
	$(VENV)/shellcheck .ci/run .ci/cluster
	$(VENV)/ruff check
	$(VENV)/ruff format --check
	$(VENV)/mypy

fmt: prerequisites
	@$(FETCH) lint
	@rustfmt --edition 2024 $(RUST_FILES)
	$(VENV)/ruff format

bench: prerequisites
	@$(FETCH) envoy redis postgres
	@[ -z "$$LLMGW_TEST_DATA" ] || $(FETCH) peers || echo "WARNING: the comparison with them will be SKIPPED." >&2
	cargo bench --locked --bench gateway -- $(BENCH)

prerequisites:
	@command -v cargo >/dev/null || { echo "Rust 1.95 or later is needed, and cargo is not on PATH." >&2; exit 1; }
	@$(PYTHON) -c 'import sys, ensurepip; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || \
		{ echo "Python 3.11 or later is needed, with its venv module. Name it with PYTHON=..." >&2; exit 1; }
