PYTHON ?= python3
BIN := .venv/bin
INSTALL_STAMP := .venv/.installed

.PHONY: reproduce test test-slow lint check-export export lab docs cerebras

reproduce: $(INSTALL_STAMP)  ## rebuild the demo tables in figures/demo/; ARGS="table1 --preset laptop" for others
	$(BIN)/wvit reproduce $(ARGS)

# Tests run in two processes, with one thread each.
test test-slow: export OMP_NUM_THREADS = 1
test test-slow: export MPLBACKEND = Agg

test: $(INSTALL_STAMP)  ## the notebooks' assertions and the fast tests
	$(BIN)/nbdev-test --n-workers 2 --do-print
	$(BIN)/pytest -n 2 --dist loadfile -m 'not slow'

test-slow: $(INSTALL_STAMP)  ## the end-to-end tests
	$(BIN)/pytest -n 2 --dist loadfile -m slow

lint: $(INSTALL_STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy wvit

export: $(INSTALL_STAMP)  ## after editing a notebook: format and clean it, and regenerate wvit/
	$(BIN)/ruff format --quiet nbs
	$(BIN)/nbdev-clean
	rm -rf wvit
	$(BIN)/nbdev-export

check-export: $(INSTALL_STAMP)  ## fail unless wvit/ is exactly what the notebooks export
	@copy=$$(mktemp -d) && trap 'rm -rf "$$copy"' EXIT && cp -R pyproject.toml nbs "$$copy" \
	&& (cd "$$copy" && "$(CURDIR)/$(BIN)/nbdev-export") && diff -r -x __pycache__ "$$copy/wvit" wvit

lab: $(INSTALL_STAMP)
	$(BIN)/jupyter lab --ServerApp.root_dir=. nbs/index.ipynb

docs: $(INSTALL_STAMP)  ## build the site in _docs/; needs Quarto
	$(BIN)/python -m website.build

# Cerebras's package pins an old torch, so it gets a separate environment (6 GB).
CEREBRAS := .venv-cerebras

cerebras: $(CEREBRAS)/.installed  ## train on Cerebras's CPU backend, and compare with plain PyTorch
	for method in baseline evidential wasserstein; do \
		$(CEREBRAS)/bin/wvit cerebras --method $$method --backend CPU --compare || exit; \
	done

$(CEREBRAS)/.installed:
	@$(PYTHON) -c 'import sys; sys.version_info[:2] == (3, 11) or sys.exit("Cerebras has a wheel for Python 3.11 only. Set PYTHON=python3.11")'
	$(PYTHON) -m venv $(CEREBRAS)
	$(CEREBRAS)/bin/pip install cerebras-pytorch==2.10.0 torchvision==0.19.0 'timm>=1.0.32,<1.1' \
		'pydantic>=2.9,<3' 'pyarrow<21' safetensors scikit-learn
	$(CEREBRAS)/bin/pip install --no-deps --ignore-requires-python --editable .
	touch $@

$(INSTALL_STAMP): pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 14) or sys.exit("wvit needs Python 3.14 or later. Set PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[dev]'
	touch $@
