PYTHON ?= python3
BIN := .venv/bin
FRAMEWORKS ?= mindspore chainer dragon singa opencv caffe
BENCHMARKS := average small_tensors stall bookkeeping trainer host_loop goodput compression patches encryption linking scale foreign deepspeed_zero ranks bucket planning

.PHONY: demo test test-ranks test-ecosystem test-gpu bench-gpu lint test-frameworks framework-envs test-packaging test-oldest tools fuzz faults bench bench-all

demo: .venv/demo
	$(BIN)/python examples/demo.py

# Three workers keep two cores busy, since many tests wait for a lease, a slow link or a lost rank.
test: .venv/dev
	$(BIN)/pytest -n 3 --dist loadgroup

# Jobs of several processes. Those with MPI need `make tools`.
test-ranks: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile tests/distributed

# The libraries that people train with: Transformers, Accelerate, PEFT and more. Some tests download distilgpt2.
test-ecosystem: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile tests/ecosystem

# These two skip where there is no GPU.
test-gpu: .venv/dev
	$(BIN)/pytest tests/gpu

bench-gpu: .venv/dev
	$(BIN)/python benchmarks/gpu.py

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# These five need micromamba.
tools: .tools/ready

framework-envs:
	tests/real_frameworks/build.sh $(FRAMEWORKS)

test-frameworks: .venv/dev framework-envs
	FRAMEWORKS="$(FRAMEWORKS)" $(BIN)/pytest -n 2 tests/real_frameworks

test-packaging: .venv/dev
	tests/packaging/run.sh

test-oldest: .envs/oldest/.ready
	.envs/oldest/bin/python -m pytest -q -n 3 tests/distributed/test_torch_ranks.py tests/distributed/test_jax_processes.py \
		tests/run tests/integrations tests/adapters tests/formats/test_writing.py -k "not test_programs and not test_retention_machine"

fuzz: .venv/dev
	echo 0 100000 100000 100000 | PYTHONPATH=tests xargs -n 2 -P 2 $(BIN)/python tests/support/fuzz.py
	PYTHONPATH=tests $(BIN)/python -m support.programs 0 20000 --jobs 2
	PYTHONPATH=tests $(BIN)/python -m support.layouts 0 1000

faults: .venv/dev
	$(BIN)/python benchmarks/faults.py

bench: .venv/dev
	$(BIN)/python benchmarks/save_restore.py --chart docs/performance.svg

bench-all: bench
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

.venv/demo: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e . $$(grep '^torch==' requirements-dev.txt)
	touch $@

.venv/dev: .venv/demo requirements-dev.txt
	$(BIN)/pip install -q -e '.[hdf5,buckets,encryption,fast,tensorflow,orbax]' -r requirements-dev.txt
	touch $@

# PyTorch comes from conda-forge, which has a build of it without CUDA's gigabytes.
.envs/oldest/.ready: tests/oldest/requirements.txt pyproject.toml
	rm -rf .envs/oldest
	micromamba create -q -y -p "$(CURDIR)/.envs/oldest" -c conda-forge python=3.10 pip numpy=2.2.6 'pytorch=2.6.0=cpu_generic*'
	.envs/oldest/bin/python -m pip install -q --no-compile -e '.[hdf5,encryption]' -r $<
	touch $@

# mpi4py stays out of .venv, where Lightning would start MPI in every process.
# Raise the number when the list changes, so that an older .tools is built again.
.tools/ready: Makefile | .venv/demo
	rm -rf .tools
	micromamba create -q -y -p "$(CURDIR)/.tools" -c conda-forge minio-server mpich nodejs rclone
	PATH="$(CURDIR)/.tools/bin:$$PATH" npm install --silent --no-audit --no-fund --prefix .tools/azurite azurite@3.35.0
	$(BIN)/pip install -q --target .tools/python 'mpi4py~=4.1'
	touch $@
