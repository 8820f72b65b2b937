PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/plimsoll_proto/*.proto)
KERNELS := CMakeLists.txt $(wildcard shard/csrc/*)

.PHONY: setup serve test soak lint format stubs check-stubs docs

setup: .venv/installed

.venv/dependencies: requirements.txt
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Plimsoll needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --requirement requirements.txt
	touch $@

.venv/installed: .venv/dependencies pyproject.toml $(KERNELS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --no-deps --no-build-isolation --config-settings build-dir=build --editable .
	touch $@

serve: setup
	@exec $(BIN)/plimsoll serve

test: setup
	$(BIN)/pytest

soak: setup
	$(BIN)/pytest -m soak -s

lint: setup check-stubs
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: setup
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

docs: setup
	$(BIN)/python -m plimsoll_launcher.manual > docs/configuration.md

# $(call generate,FOLDER)
generate = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(1) \
	--grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) $(PROTOS)

stubs: setup
	$(call generate,proto)

check-stubs: setup
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate,$$fresh) && \
	for stub in "$$fresh"/plimsoll_proto/*; do \
	  cmp "$$stub" "proto/plimsoll_proto/$${stub##*/}" || { echo 'Run `make stubs`.'; exit 1; }; \
	done
