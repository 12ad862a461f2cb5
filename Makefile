PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: report test lint bench

# Run the shipped suites, and write reports/index.html and reports/report.json.
report: $(INSTALLED)
	$(BIN)/pytest suites -n 2 --dist worksteal --parity-report reports $(ARGS)

test: lint
	$(BIN)/pytest tests -n 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.verdicts $(ARGS)

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	# The suites use only their layers, and their own pins would replace torch and transformers.
	$(BIN)/pip install -c constraints.txt --no-deps specforge megatron-core
	touch $@
