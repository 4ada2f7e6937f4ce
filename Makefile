PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
XLA := $(CURDIR)/.venv-xla
# Without the last two, start-up looks for a TPU and asks a cloud's metadata server.
ON_XLA := LD_LIBRARY_PATH="$(XLA)/lib" PJRT_DEVICE=CPU JAX_PLATFORMS=cpu TPU_SKIP_MDS_QUERY=1 "$(XLA)/bin/python"

.PHONY: demo test test-slow test-xla sanitize lint bench bench-xla peers

demo: $(INSTALLED)
	$(BIN)/lora-fused demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal -m slow

test-xla: .venv-xla/installed
	$(ON_XLA) -m pytest -n 2 --dist worksteal -m "" tests/xla $(ARGS)

# Without the caching allocator each tensor has bounds of its own, but CUDA graphs cannot be captured.
SANITIZE := PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --kernel-name kns=lora_fused
UNFIT := past_32_bits or on_the_device or graph_replay or model_sized or opcheck or decomposed
NO_LAUNCH := test_builds or test_limits or test_compiling or test_cpu_kernel
SMALL := $(BIN)/pytest -m "" -k "not ($(UNFIT) or $(NO_LAUNCH))" tests/kernels

# On Hopper, racecheck reports the GEMM's entry; docs/architecture.md says why that is no race.
sanitize: $(INSTALLED)
	$(SANITIZE) --tool memcheck $(SMALL)
	$(SANITIZE) --tool racecheck $(SMALL) -p matmuls_on_the_host

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

bench-xla: .venv-xla/installed
	$(ON_XLA) -m benchmarks xla

# Only the kernel files: installing these packages would replace torch.
peers: $(INSTALLED)
	$(BIN)/pip download --no-deps --only-binary :all: --dest .peers \
		vllm==0.35.0 flashinfer-python==0.7.8 flag_gems==5.0.2
	$(BIN)/pip download --no-deps --only-binary :all: --dest .peers \
		--python-version 3.12 --platform manylinux_2_34_x86_64 sglang==1.0.1 axolotl==0.21.0
	unzip -qo .peers/vllm-*.whl "vllm/lora/ops/*" "vllm/v1/attention/ops/*merge_attn*" \
		vllm/triton_utils/allocation.py -d .peers
	unzip -qo .peers/flashinfer*.whl "flashinfer/triton/*" -d .peers
	unzip -qo .peers/flag_gems-*.whl "flag_gems/ops/embedding.py" "flag_gems/utils/triton_lang_ext*" -d .peers
	unzip -qo .peers/sglang-*.whl "sglang/kernels/ops/lora/common/*" "sglang/srt/lora/dense/*" \
		sglang/srt/lora/utils.py sglang/srt/lora/workspace.py -d .peers
	unzip -qo .peers/axolotl-*.whl $(patsubst %,axolotl/kernels/%.py,lora swiglu utils op_registry) -d .peers
	rm .peers/*.whl

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# torch_xla needs an older torch. conda-forge's CPU build of it is a quarter of the size of PyPI's.
.venv-xla/installed: pyproject.toml constraints-xla.txt
	rm -rf .venv-xla
	if command -v micromamba >/dev/null; then \
		micromamba create --yes --quiet --prefix "$(XLA)" --override-channels --channel conda-forge \
			python=3.11 pip "pytorch=2.9.1=cpu_generic*"; \
	else $(PYTHON) -m venv .venv-xla; fi
	.venv-xla/bin/pip install --quiet --constraint constraints-xla.txt --editable ".[xla,bench]" pytest pytest-xdist
	touch $@
