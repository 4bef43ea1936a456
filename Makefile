GTSRB ?= gtsrb
BIN := .venv/bin
# uv finds the interpreter that .python-version names. If uv is not on the PATH, it is installed into .uv.
UV := $(or $(shell command -v uv),.uv/bin/uv)
INSTALL := $(UV) --system-certs pip install --quiet --python $(BIN)/python

.PHONY: demo test lint docs bench

demo: .venv/product
	$(BIN)/doorjamb run demo --out runs/demo

test: .venv/development
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

lint: .venv/development
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/development
	$(BIN)/zensical build --clean --strict

# GTSRB is the directory of the traffic signs, downloaded by default. IBAU adds two third-party classifiers.
bench: .venv/development
	$(INSTALL) --no-deps adv-lib adversarial-robustness-toolbox
	$(INSTALL) opencv-python-headless tqdm six
	$(BIN)/python benchmarks/training.py
	$(BIN)/python benchmarks/commands.py $(GTSRB)
	$(BIN)/python benchmarks/perturbation.py $(GTSRB) $(if $(IBAU),--ibau $(IBAU))

# The `cd` keeps pyenv from applying .python-version to python3, whose version does not matter here.
.uv/bin/uv:
	cd / && python3 -m venv "$(CURDIR)/.uv"
	.uv/bin/pip install --quiet uv

.venv/interpreter: .python-version | $(filter .uv/%,$(UV))
	$(UV) --system-certs venv --quiet --clear .venv
	touch $@

.venv/product: pyproject.toml .venv/interpreter
	$(INSTALL) --editable .
	touch $@

.venv/development: .venv/product
	$(INSTALL) --editable ".[mujoco,onnx,ray,sb3,tensorboard]" --group dev
	touch $@
