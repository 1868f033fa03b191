PYTHON ?= python3
BIN := .venv/bin
# Used on Linux with no NVIDIA driver. Set it to nothing to get the CUDA build all the same.
TORCH_CPU_INDEX ?= https://download.pytorch.org/whl/cpu

.PHONY: run slides test test-gpu test-cluster lab lint bench install install-dev

run: install  ## Execute the lessons, and build the book in build/: make run LESSONS="03 04" ARGS="--jobs 1"
	$(BIN)/ddp-tutorial run $(ARGS) $(LESSONS)

slides: run  ## The decks hold real outputs, so the lessons run first.
	@echo "The decks are build/*.slides.html. Begin with build/opening.slides.html."

test: install-dev
	$(BIN)/pytest --numprocesses=2 --dist=worksteal $(ARGS)

# It installs nothing, so it works with no network, on a Python that has torch already.
# Without a GPU, add STAND_IN_GPUS=1 to simulate one.
test-gpu:  ## For a machine with a GPU. To run only some parts: make test-gpu PART="lessons-1 speed"
	PYTHONPATH="$(CURDIR)$(if $(STAND_IN_GPUS),:$(CURDIR)/tests/stand_in)$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(if $(wildcard .venv/.installed),$(BIN)/python,$(PYTHON)) tools/try_gpu.py $(PART)

test-cluster: install-dev  ## Real Slurm and Kubernetes, in namespaces of their own. Debian, as root.
	tests/cluster/run.sh $(CLUSTERS)

# The terminals need .venv on PATH. Unless told which shell to start, Jupyter may start a login
# shell, and on Debian that resets PATH. Containers often have no user but root.
lab: install  ## More flags for Jupyter: make lab ARGS="--no-browser --port=9999"
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter lab notebooks/00_setup.ipynb --allow-root \
		--ServerApp.root_dir=. --ServerApp.terminado_settings="shell_command=$${SHELL:-sh}" $(ARGS)

lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/ddp-tutorial export --check

bench: install
	$(BIN)/pip install --quiet -e '.[bench]'
	$(BIN)/python benchmarks/check_speed.py
	$(BIN)/python benchmarks/finetune_speed.py
	$(BIN)/python benchmarks/launch_speed.py
	$(BIN)/python benchmarks/lm_speed.py
	$(BIN)/python benchmarks/profile_speed.py
	$(BIN)/python benchmarks/stream_speed.py
	$(BIN)/python benchmarks/train_speed.py

install: .venv/.installed  ## What the lessons need.

install-dev: .venv/.installed-dev  ## Also pytest, the linters and the browser tools.

.venv/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: make PYTHON=python3.12")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python tools/install_cpu_torch.py '$(TORCH_CPU_INDEX)'
	$(BIN)/pip install -e '.[frameworks]'
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -e '.[dev]'
	touch $@
