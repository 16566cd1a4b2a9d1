PYTHON ?= python3
BIN := .venv/bin
HOSTS := $(patsubst tests/hosts/%/requirements.txt,%,$(wildcard tests/hosts/*/requirements.txt))
PROJECT := pyproject.toml setup.py

# Python compiles only the modules that get imported, and once: pip would compile them all.
INSTALL := -m pip install -q --no-compile
export PYTHONDONTWRITEBYTECODE :=

.PHONY: run test test-long test-hosts environments lint check-install bench bench-cuda bench-quality bench-tensorflow bench-mlx sweep-models formulas gpu gpu-kit gpu-rehearsal record clean
.SECONDARY:

run: .venv/ready  ## train one network on NumPy, PyTorch and JAX, then run conformance
	$(BIN)/python examples/digits.py --plot out/digits.png
	$(BIN)/python -m xpoptim conformance --backend numpy torch jax --path fused jit \
		--dtype float32 --check recordings agreement --html out/conformance.html

# The tests compile thousands of tiny programs, which XLA does fastest in one piece, with its older
# emitters and without optimising. Tests of rounding ask for `optimizing_xla`, and the conformance
# run undoes the last two.
test test-long test-host-oldest: export JAX_DISABLE_MOST_OPTIMIZATIONS = 1
ONE_MODULE := --xla_cpu_parallel_codegen_split_count=1
test test-long: export XLA_FLAGS = $(ONE_MODULE) --xla_cpu_use_fusion_emitters=false
test-host-oldest: export XLA_FLAGS = $(ONE_MODULE)
test: .venv/ready  ## the test suite
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder \
		-m "not long"

test-long: .venv/ready  ## every rule on every backend, and distributed runs
	$(BIN)/python -m pytest -q -m long

# The slowest come first, so that parallel jobs end together.
test-hosts: test-host-libraries test-host-cuda test-host-oldest $(HOSTS:%=test-host-%)  ## other frameworks and versions, each on its own

environments: .venv-oldest/ready $(HOSTS:%=.venv-%/ready)

# The backends that are left out have the same versions there as in .venv.
# Only this Python can read the bytecode in a release's cloudpickles.
# conda-forge's torch looks for its headers under CONDA_PREFIX, as in an activated environment.
test-host-oldest: export CONDA_PREFIX = $(abspath .venv-oldest)
test-host-oldest: .venv-oldest/ready
	.venv-oldest/bin/python -m pytest -q -m "not long" tests/core tests/adapters \
		--without-backends numpy strict dask
	.venv-oldest/bin/python -m pytest -q tests/released -k "goes_on and cloudpickle"

test-host-%: .venv-%/ready
	.venv-$*/bin/python -m pytest -q --confcutdir tests/hosts/$* -o addopts= -p thrift tests/hosts/$*

lint: .venv/ready  ## ruff on everything, mypy on the source
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python tools/typecheck.py

check-install: .venv/ready  ## every way to install, in clean environments outside the checkout
	tools/check_install.sh

bench: .venv/bench-ready  ## the benchmarks; SUITES="adamw rules" picks some
	$(BIN)/python -m benchmarks $(SUITES)
	$(if $(SUITES),,for part in foreach traffic launch ranks; do $(BIN)/python -m benchmarks.$$part || exit; done)

bench-quality: .venv-trainers/ready  ## what 8-bit state and stochastic rounding do to training
	.venv-trainers/bin/python -m pip install -q -c requirements/bench.txt -c requirements/dev.txt \
		bitsandbytes matplotlib
	for part in encodings "quality scratch" "quality distilgpt2" "quality muon" "quality soap"; do \
		.venv-trainers/bin/python -m benchmarks.$$part || exit; done

bench-cuda: .venv-cuda/ready  ## the CUDA kernels' registers, loads and launches, without a GPU
	.venv-cuda/bin/python -m pip install -q nvidia-cuda-nvdisasm==13.5.37
	.venv-cuda/bin/python -m benchmarks.cuda_code

bench-tensorflow: .venv-libraries/ready  ## apply_gradients in tf.function against Keras
	.venv-libraries/bin/python -m benchmarks.in_tensorflow

bench-mlx: .venv-libraries/ready  ## the MLX adapter against mlx.optimizers
	.venv-libraries/bin/python -m benchmarks.in_mlx

sweep-models: .venv-zoo/ready  ## for_model on the language models of transformers, and some of timm
	.venv-zoo/bin/python -m benchmarks.models causal
	.venv-zoo/bin/python -m benchmarks.models vision

formulas: .venv-zoo/ready .venv-libraries/ready  ## docs/formulas.md: which rule other libraries' optimizers are
	.venv-zoo/bin/python -m pip install -q --no-deps -r requirements/bench.txt
	.venv-zoo/bin/python tools/formulas.py timm pytorch-optimizer bitsandbytes
	.venv-libraries/bin/python tools/formulas.py mlx paddlepaddle

gpu-kit:  ## build/gpu.pyz, one file that checks and times xpoptim on an offline GPU machine
	$(PYTHON) tools/gpu_kit.py build/gpu.pyz

gpu: gpu-kit  ## run it here, with the libraries that $(PYTHON) has; ARGS="--only kernel" goes to it
	$(PYTHON) build/gpu.pyz --out out/gpu $(ARGS)

gpu-rehearsal: .venv/ready  ## run it on the CPU, in an environment that has no xpoptim
	$(BIN)/python tools/gpu_kit.py build/gpu.pyz
	$(BIN)/python tools/rehearse_gpu_kit.py build/gpu.pyz

record:  ## record conformance/recordings again from the real frameworks
	$(PYTHON) conformance/recorders $(ARGS)

clean:
	rm -rf .venv .venv-* build dist out

.venv/ready: requirements/dev.txt $(PROJECT)
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python $(INSTALL) -r $< -e .
	touch $@

.venv/bench-ready: requirements/bench.txt .venv/ready
	$(BIN)/python -m pip install -q --no-deps -r $<
	touch $@

.venv-zoo/ready: requirements/zoo.txt $(PROJECT)
	$(PYTHON) -m venv --clear .venv-zoo
	.venv-zoo/bin/python $(INSTALL) -r $< -e .
	touch $@

.venv-oldest/created: tests/hosts/oldest/environment.yml
	micromamba create -qy -p $(abspath $(@D)) -f $<
	touch $@

.venv-oldest/ready: .venv-oldest/created $(PROJECT)
	$(@D)/bin/python $(INSTALL) -e .
	touch $@

.venv-%/ready: tests/hosts/%/requirements.txt $(PROJECT)
	$(PYTHON) -m venv --clear .venv-$*
	.venv-$*/bin/python $(INSTALL) -r $< -e .
	touch $@
