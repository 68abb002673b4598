.DEFAULT_GOAL := help
.PHONY: help html html-noplot notebooks test quick lint quick-tests pytest nbval test-exhaustive test-torch scan-matrix page-variations linkcheck colab-check vllm-check bench calibrate gpu-check lab serve clean

# USE_PYTHON=/path/to/python uses that environment as it is, and installs nothing.
ifdef USE_PYTHON
PY := $(USE_PYTHON)
ENV :=
else
PY := .venv/bin/python
ENV := .venv/.installed
endif
PORT ?= 8000
# Hundreds of processes would each compile the library again.
unexport PYTHONDONTWRITEBYTECODE
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
# Pages run in scratch folders, where a relative path would point nowhere.
ifdef PERFRECIPES_DATA
override PERFRECIPES_DATA := $(shell cd "$(PERFRECIPES_DATA)" 2>/dev/null && pwd || echo "$(PERFRECIPES_DATA)")
export PERFRECIPES_DATA
endif

SPHINX = $(PY) -m sphinx -b html -W -d _build/doctrees . _build/html
SITE = import sysconfig; print(sysconfig.get_path("purelib"))
# One thread each, since the tests already take every core.
PYTEST = OMP_NUM_THREADS=1 $(PY) -m pytest --numprocesses $(or $(RECIPES_JOBS),logical) --maxprocesses 8 --dist worksteal

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-12s %s\n", $$1, $$2}' Makefile
	@echo "  Add USE_PYTHON=/path/to/python to use an existing environment in place of .venv."

.venv/.installed: requirements.txt pyproject.toml
	python3 -c 'import sys; sys.exit("Python 3.11 or newer is needed" if sys.version_info < (3, 11) else 0)'
	python3 -m venv .venv
	$(PY) -m pip install --quiet -r requirements.txt -e .
	$(PY) -m pip install --quiet --no-deps torchrec==1.8.0
	touch $@

html: $(ENV) ## Run the pages that changed and build _build/html (PAGE=name runs just that one)
	RECIPES_RUN="$(or $(PAGE),all)" $(SPHINX)

html-noplot: $(ENV) ## Build _build/html without running any page
	RECIPES_RUN=none $(SPHINX)

notebooks: $(ENV) ## Execute the pages into notebooks/ (PAGE=name for one, FORCE=1 to renew timings)
	$(PY) -m tools.notebooks $(if $(FORCE),--force) $(PAGE)

test: lint pytest nbval ## Run ruff, mypy, pytest and nbval

quick: $(ENV) ## Check lint, types and the library's faster tests, with no site
	@$(MAKE) --no-print-directory --jobs 2 lint quick-tests

quick-tests:
	$(PYTEST) --quiet -m "not slow" --ignore tests/site --ignore tests/browser

lint: $(ENV) ## Run ruff on all code, and mypy and import-linter on the source
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy
	$(PY) -c 'from importlinter.cli import lint_imports_command as lint; lint()' --no-cache --no-logo

pytest: html ## Run the tests, some of which open the built site
	$(PYTEST)

nbval: $(ENV) ## Run notebooks/ again and compare the outputs (PAGE=name for one)
	$(PY) -m tools.validate $(PAGE)

test-exhaustive: $(ENV) ## Run the cells of the tests' matrices that make test only samples
	PERFRECIPES_EXHAUSTIVE=1 $(PYTEST) --quiet -m exhaustive

# The pins that belong to one torch are left to pip. Triton 3.6's interpreter needs an older NumPy.
test-torch: ## Run every page and the tests on another torch (TORCH=2.11.0, or TORCH=latest)
	@test -n "$(TORCH)" || { echo "Name a version, as in: make test-torch TORCH=2.11.0"; exit 2; }
	python3 -m venv .venv-torch-$(TORCH)
	grep -vE '^(torch|triton|numpy|fbgemm-gpu-cpu)==' requirements.txt > .venv-torch-$(TORCH)/wanted.txt
	.venv-torch-$(TORCH)/bin/python -m pip install --quiet -r .venv-torch-$(TORCH)/wanted.txt -e . \
	  $(if $(filter latest,$(TORCH)),--upgrade torch,torch==$(TORCH)) $(if $(filter 2.11.%,$(TORCH)),'numpy<2.4')
	$(MAKE) pytest USE_PYTHON="$(CURDIR)/.venv-torch-$(TORCH)/bin/python"

scan-matrix: $(ENV) ## Compare scan.run with a loop in every cell (hours; STRENGTH=2 takes minutes)
	SCAN_STRENGTH=$(or $(STRENGTH),7) $(PYTEST) --quiet tests/scan

page-variations: $(ENV) ## Run each page at other sizes, and with its "Try this" (PAGE=name)
	$(PY) -m tools.variations $(PAGE)

linkcheck: $(ENV) ## Follow the links to other hosts
	RECIPES_RUN=none $(PY) -m sphinx -b linkcheck . _build/linkcheck

colab-check: $(ENV) ## Download and run each notebook in an environment like Colab's (PAGE=name)
	$(or $(COLAB_PYTHON),python3) -m venv .venv-colab
	PYTHONPATH= .venv-colab/bin/python -m pip install --quiet torch==2.11.0 numpy==2.1.3 'ipykernel==6.17.*' nbconvert matplotlib
	$(PY) -m tools.colab_check .venv-colab/bin/python $(PAGE)

# It borrows torch and transformers from the project's environment, and changes nothing there.
.venv-vllm/.installed: tools/vllm_check/requirements.txt | $(ENV)
	$(PY) -m venv --clear .venv-vllm
	$(PY) -c '$(SITE)' > "$$(.venv-vllm/bin/python -c '$(SITE)')/project.pth"
	.venv-vllm/bin/python -m pip install --quiet --no-compile -r $<
	.venv-vllm/bin/python -m pip install --quiet --no-compile --no-deps --only-binary vllm vllm==0.36.0
	touch $@

vllm-check: .venv-vllm/.installed ## Load FP8 checkpoints with vLLM's own code, on a CPU
	rm -rf _build/vllm
	PYTHONPATH="$$PYTHONPATH:tests" $(PY) -m tools.vllm_check.write _build/vllm/models
	VLLM_TARGET_DEVICE=cpu VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 \
	  VLLM_CACHE_ROOT=_build/vllm/cache .venv-vllm/bin/python -m tools.vllm_check.read _build/vllm/models

bench: $(ENV) ## Measure the speed and memory targets (TOPIC=comm for one topic)
	@status=0; for script in benchmarks/cpu_$(or $(TOPIC),*).py; do \
	  PYTHONPATH="$$PYTHONPATH:.:tests" $(PY) $$script || status=1; echo; \
	done; exit $$status

# In a folder of their own: PyPI's torchvision beside a CPU build of torch breaks transformers.
_build/calibrate/packages: | $(ENV)
	$(PY) -m pip install --quiet --no-deps --no-compile --target $@ timm==1.0.32 torchvision==0.29.1

calibrate: _build/calibrate/packages ## Fit the constants of forecasts again, and measure their error
	OMP_NUM_THREADS=1 PYTHONPATH="$$PYTHONPATH:tests" $(PY) -m tools.calibrate

# No dependency on .venv: a GPU machine may have no network to fill it from.
gpu-check: ## Run GPU tests, pages and benchmarks, into gpu-check.json (PART=trace for one part)
	$(or $(USE_PYTHON),$(if $(wildcard $(ENV)),$(PY),python3)) -m tools.gpu_check $(or $(RESULTS),gpu-check.json) $(PART)

# Its root is the repository, since the notebooks link to the manual's files.
lab: $(ENV) ## Open the notebooks in JupyterLab
	$(PY) -m jupyterlab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks

serve: ## Serve _build/html on 127.0.0.1 (PORT=8000)
	@test -f _build/html/index.html || { echo "No site yet: run make html first."; exit 1; }
	python3 -m http.server $(PORT) --bind 127.0.0.1 --directory _build/html

clean: ## Remove the built site and the cached page runs
	rm -rf _build/html _build/colab _build/backreferences _build/doctrees beginner recipes
