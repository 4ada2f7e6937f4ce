PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

.PHONY: demo test test-slow lint bench peers

demo: $(INSTALLED)
	$(BIN)/lora-fused demo

test: $(INSTALLED)
	$(BIN)/pytest -n 2 --dist worksteal

test-slow: $(INSTALLED)
	$(BIN)/pytest -n 2 -m slow

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks

# Only the kernel files: installing these packages would replace torch.
peers: $(INSTALLED)
	$(BIN)/pip download --no-deps --only-binary :all: --dest .peers \
		vllm==0.35.0 flashinfer-python==0.7.8 flag_gems==5.0.2
	unzip -qo .peers/vllm-*.whl "vllm/lora/ops/*" "vllm/v1/attention/ops/*merge_attn*" -d .peers
	unzip -qo .peers/flashinfer*.whl "flashinfer/triton/*" -d .peers
	unzip -qo .peers/flag_gems-*.whl "flag_gems/ops/embedding.py" "flag_gems/utils/triton_lang_ext*" -d .peers
	rm .peers/*.whl

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
