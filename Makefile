PYTHON ?= python3
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
BIN := .venv/bin
READY := .venv/.ready
OPEN_MPI := .venv/openmpi
ONECCL := oneccl>=2022.1.2,<2022.2; sys_platform == 'linux' and platform_machine == 'x86_64'
# Threads that spin would take the cores from the other test processes, and without cached bytecode
# each of those would compile torch anew. The files keep the order that conftest.py gives them.
PYTEST := OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= $(BIN)/pytest \
	--numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: setup openmpi demo lint doctor test test-all release

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".[dev]"
	@# Apart, since oneCCL brings Intel's MPI, whose files have the names of MPICH's.
	$(BIN)/pip install --quiet --no-warn-script-location --prefix .venv/ccl "$(ONECCL)"
	touch $@

# For the tests on two hosts. In a folder of its own, it needs no root and leaves MPICH alone.
openmpi: $(OPEN_MPI)/bin/mpiexec

$(OPEN_MPI)/bin/mpiexec: | $(READY)
	$(if $(CONDA),,$(error Open MPI comes from conda-forge. Install micromamba, or set CONDA))
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/$(OPEN_MPI)" \
		--override-channels --channel conda-forge "openmpi=5"

demo: setup
	$(BIN)/python examples/vqe.py --compare
	$(BIN)/python examples/quantum_classifier.py
	$(BIN)/python examples/noisy_vqe.py
	$(BIN)/python examples/faster_transformer.py
	$(BIN)/python examples/private_ranking.py
	$(BIN)/python examples/sealed_auction.py
	$(BIN)/mpiexec.gforker -n 2 $(BIN)/python examples/complex_training.py

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

doctor: setup
	PYTHONDONTWRITEBYTECODE= $(BIN)/inspan doctor --devices cpu

test: setup
	@# The doctor compiles the CPU's kernels, on the core that mypy leaves idle. Otherwise each rank
	@# of the first jobs would.
	$(MAKE) -j2 lint doctor
	$(PYTEST) -m "not slow"

test-all: test
	@# Without Open MPI, its tests skip.
	-$(if $(CONDA),$(MAKE) openmpi)
	$(PYTEST) -m slow

release: setup
	OMP_WAIT_POLICY=passive $(BIN)/python -m tests.release
