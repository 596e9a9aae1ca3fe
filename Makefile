# Every target sets up what it needs in $(VENV).
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
# If set, it is installed first, to choose the build: make demo TORCH="torch --index-url ..."
TORCH ?=

BIN = $(VENV)/bin
UV_INSTALL = $(BIN)/uv pip install --quiet
INSTALL = $(UV_INSTALL) --python $(VENV)
# More workers than cores, since the tests on a SuperLink often wait. Each file runs in one worker,
# so that its fixtures run once, and tests/conftest.py orders the files.
PYTEST = pytest -m "not ray" --numprocesses 4 --dist loadfile --no-loadscope-reorder
# Ray fails unless it starts within a fixed 30 s, so its tests never run beside the others.
PYTEST_RAY = pytest -m ray $(shell grep -rl --include='*.py' 'mark.ray' tests)
PYTEST_ENV = OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/.ci/startup"
TESTED = sim,dicom,pretrained,xgboost

# uv compiles nothing in advance, so each of the tests' processes would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test setup lint pytest ray-tests other-tests package lowest browser

demo: setup
	@$(BIN)/flower-sim demo

# The two targets that start Ray run first. `lint` runs beside the other tests, which often wait.
test:
	$(MAKE) --jobs 2 $(VENV)/.dev browser
	$(MAKE) --jobs 2 ray-tests package
	$(MAKE) --jobs 2 other-tests lint

setup: $(VENV)/.setup

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: ray-tests
	$(MAKE) other-tests

ray-tests: $(VENV)/.dev
	$(PYTEST_ENV) $(BIN)/$(PYTEST_RAY)

other-tests: $(VENV)/.dev browser
	$(PYTEST_ENV) $(BIN)/$(PYTEST)

# FROM can also be sdist or git.
package: $(VENV)/.dev
	TORCH="$(TORCH)" .ci/check-package $(BIN)/python $(or $(FROM),wheel)

# The tests again, on the lowest versions that pyproject.toml allows. It downloads several GB.
LOWEST = $(VENV)/lowest
lowest: $(VENV)/.setup browser
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(UV_INSTALL) --python $(LOWEST) --resolution lowest-direct --editable ".[$(TESTED)]"
	$(UV_INSTALL) --python $(LOWEST) hypothesis opacus playwright pytest pytest-xdist
	$(PYTEST_ENV) $(LOWEST)/bin/$(PYTEST_RAY)
	$(PYTEST_ENV) $(LOWEST)/bin/$(PYTEST)

browser:
	@command -v chromium >/dev/null \
		|| { apt-get update -qq && apt-get install -qq -y --no-install-recommends chromium fonts-liberation; } \
		|| echo "Install Chromium, or the report's browser tests are skipped."

$(VENV)/.setup: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv
	$(if $(TORCH),$(INSTALL) $(TORCH))
	$(INSTALL) --upgrade-package flwr --editable ".[sim]"
	@# Otherwise every `flwr run` downloads all dependencies again, and reports its use.
	@grep -q FLWR_ $(BIN)/activate || echo 'export FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION=1' \
		'FLWR_TELEMETRY_ENABLED=0 FLWR_DISABLE_UPDATE_CHECK=1 RAY_USAGE_STATS_ENABLED=0' >> $(BIN)/activate
	@# Or it talks to its own SuperLink through any proxy that the environment names.
	@grep -q no_proxy $(BIN)/activate || \
		echo 'export no_proxy="localhost,127.0.0.1,$${no_proxy:-$${NO_PROXY:-}}"' >> $(BIN)/activate
	@touch $@

$(VENV)/.dev: $(VENV)/.setup
	$(INSTALL) --editable ".[dev,$(TESTED)]"
	@touch $@
