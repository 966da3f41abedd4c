PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed
INTEGRATION_READY := $(VENV)/.installed-integration
JOBS ?= 2
FUZZ_SECONDS ?= 60
FUZZ_SEED ?= $(shell date +%s)000
# Or each of the tests' many processes would compile phi and the tests anew.
unexport PYTHONDONTWRITEBYTECODE
# OpenMP's idle threads would spin on the cores that the other workers need.
pytest_under = OMP_WAIT_POLICY=passive $(1) $(BIN)/python -m pytest -q -n $(JOBS) --dist worksteal
PYTEST := $(call pytest_under)
# Its backtraces on the host keep tensors alive, and launches that nobody waits for take its memory.
SANITIZER := compute-sanitizer --error-exitcode 1 --launch-timeout 100 --show-backtrace device \
	--force-synchronization-limit 500

.PHONY: demo test test-slow fuzz test-gpu sanitize check integration lint docs bench install-check

demo: $(READY)  ## Train one model with and without phi, and compare time, memory and loss
	$(BIN)/python examples/demo.py $(ARGS)

test: $(READY)  ## The quick tests, then the GPU kernels again in Triton's interpreter
	$(PYTEST) -m "not slow"
	FLAGS_emulate_gpu=1 $(PYTEST) -m "not slow"

test-slow: $(INTEGRATION_READY)  ## Other instruction sets, long sweeps, and whole programs such as the docs and the benchmark
	$(PYTEST) -m slow
	FLAGS_emulate_gpu=1 $(PYTEST) -m slow

fuzz: $(READY)  ## Random ops, row functions, rules and state formats for FUZZ_SECONDS, from FUZZ_SEED on. Each worker takes seeds of its own
	FUZZ_SEED=$(FUZZ_SEED) FUZZ_SECONDS=$(FUZZ_SECONDS) $(PYTEST) --dist each tests/properties $(ARGS)

test-gpu: $(READY)  ## The tests that run on a real GPU
	$(PYTEST) -m "gpu or cuda"

sanitize: test-gpu  ## The same under NVIDIA's memcheck, once their kernels are compiled
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 $(call pytest_under,$(SANITIZER)) -m "gpu and not cuda and not no_sanitizer"
	$(call pytest_under,$(SANITIZER)) -m "cuda and not no_sanitizer"

check: $(READY)  ## `phi check` on every kernel that this machine can run
	$(BIN)/phi check

integration: $(INTEGRATION_READY)  ## The patch and the optimizers under other tools, `phi check`'s processes, and the page in Chromium
	$(PYTEST) tests/integration

lint: $(INTEGRATION_READY)  ## ruff, mypy and import-linter. mypy reads what the examples import
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)  ## Pin new public names, and rewrite the generated pages of docs/reference from the code
	$(BIN)/python -m tests.public_api
	$(BIN)/python -m tools.reference

bench: $(INTEGRATION_READY)  ## Time phi against torch on this machine
	$(BIN)/python -m tools.bench $(ARGS)

install-check: $(READY)  ## Install phi and the example plugin, and use them outside the checkout
	$(BIN)/python -m tools.check_install

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

$(INTEGRATION_READY): $(READY)
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[integration]"
	touch $@
