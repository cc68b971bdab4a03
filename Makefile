PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
TENSORRT_HEADERS := .cache/tensorrt/include
OLDEST_TRITON := .cache/triton-3.6

.PHONY: demo test test-slow lint clean

demo: $(INSTALLED)
	rm -rf out/demo
	$(BIN)/grpedge data synth out/demo/bearings --count 10 --seed 7
	$(BIN)/grpedge detect out/demo/bearings --model bearing-demo --save out/demo/found

test: lint $(TENSORRT_HEADERS) $(OLDEST_TRITON)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m "not slow"

test-slow: $(INSTALLED) $(TENSORRT_HEADERS)
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 2 --dist worksteal -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(INSTALLED): pyproject.toml setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable ".[train,gpu,dev]"
	touch $@

$(OLDEST_TRITON): | $(INSTALLED)
	$(BIN)/pip install --no-deps --target $@ triton==3.6.0

$(TENSORRT_HEADERS): | $(INSTALLED)
	$(BIN)/python tests/csrc/fetch_tensorrt_headers.py

clean:
	rm -rf build dist .cache
