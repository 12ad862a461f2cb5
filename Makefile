PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
# Huge pages spare large tensors most of their page faults.
report test: export GLIBC_TUNABLES ?= glibc.malloc.hugetlb=1
# The tests start many processes, whose thread pools would fight over the cores.
test: export OMP_NUM_THREADS ?= 1

.PHONY: report test lint package browser bench gpu gpu-emulated

# Run the shipped suites, and write reports/index.html and reports/report.json.
# On a busy CPU without bfloat16 instructions, one backward pass of a pretrained model can take minutes.
report: $(INSTALLED)
	$(BIN)/pytest suites -n 2 --dist worksteal --parity-timeout 600 --parity-report reports $(ARGS)

# The tests of the HTML report skip without Chromium, which `make browser` installs, and some without Firefox.
test: lint
	$(BIN)/pytest tests -n 2 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Install from a wheel and from git into a new environment, and use that outside the checkout.
package: $(INSTALLED)
	$(BIN)/pytest --noconftest tests/test_packaging.py $(ARGS)

# On one GPU, with the torch that $(PYTHON) has and no network. It writes reports/gpu. docs/gpus.md has the details.
gpu:
	$(PYTHON) tests/gpu/run.py $(if $(WHEELS),--wheels $(WHEELS)) $(ARGS)

# The same on a stand-in for CUDA, which needs g++. It writes reports/gpu-emulated.
gpu-emulated: $(INSTALLED)
	$(BIN)/python tests/gpu/run.py --stand-in $(ARGS)

browser: $(INSTALLED)
	$(BIN)/playwright install chromium

# All of them take over an hour. Choose some, as in `make bench BENCHMARKS=speed`.
BENCHMARKS ?= speed commands sizes soak reports verdicts public_faults textbook operators layers pretrained gguf
bench: $(INSTALLED)
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(ARGS) || exit; done

$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	# The suites use only their layers, and their own pins would replace torch and transformers.
	$(BIN)/pip install -c constraints.txt --no-deps specforge megatron-core
	touch $@
