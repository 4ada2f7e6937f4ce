"""A user's model and adapters, from folders or the Hub, and a batch for them."""

import argparse
import importlib.util
import json
import os
import re
import sys
import warnings
from dataclasses import dataclass
from typing import Any

import peft
import torch
import transformers
from transformers.utils import find_adapter_config_file

from .console import CommandError, failing_as, working_on
from .stand_ins import add_random_adapters

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CLASSES = {
    "CAUSAL_LM": "AutoModelForCausalLM",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
    "SEQ_CLS": "AutoModelForSequenceClassification",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "FEATURE_EXTRACTION": "AutoModel",
}
_SAVED_TWICE = re.compile(r"\.(modules_to_save|original_module)\.")  # PEFT writes these, and skips them
_CLASSIFIER = re.compile(r"\.(score|classifier|out_proj)\.weight$")


@dataclass
class Subject:
    model: Any
    inputs: dict[str, Any]
    routing: dict[str, Any]  # `adapter_names`, where there are several adapters
    description: str


@dataclass
class _Adapter:
    source: str
    config: Any
    shapes: dict[str, torch.Size]


def device_and_dtype(dtype: str | None = None) -> tuple[str, torch.dtype]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return device, getattr(torch, dtype or ("bfloat16" if device == "cuda" else "float32"))


def _located(source: str, kind: str, needs: str) -> str:
    """How a failure to load it begins. The libraries would take a mistyped folder to the Hub."""
    if os.path.isdir(source):
        if not any(os.path.isfile(os.path.join(source, name)) for name in (needs, "adapter_config.json")):
            raise CommandError(f"the {kind} folder {source!r} has no {needs}")
        return f"cannot load the {kind} {source!r}"
    if os.path.exists(source):
        raise CommandError(f"the {kind} {source!r} is a file; give its folder")
    if not _HUB_ID.fullmatch(source):
        raise CommandError(f"the {kind} folder {source!r} does not exist")
    return f"the {kind} {source!r} is no folder, and does not load from the Hub"


def _read_config(source: str) -> Any:
    """PEFT reads it, so that we accept what the user's program would."""
    try:
        config = peft.PeftConfig.from_pretrained(source)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"expected JSON in UTF-8, with no comments or byte order mark: {error}") from error
    except KeyError as error:
        raise ValueError(f"peft_type: expected a kind such as 'LORA', got {error}") from error
    for key, kind in (("r", int), ("lora_alpha", int | float), ("lora_dropout", int | float)):
        if not isinstance(value := getattr(config, key, 0), kind):
            raise ValueError(f"{key}: expected {'an integer' if kind is int else 'a number'}, got {value!r}")
    return config


def _read_adapter(source: str) -> _Adapter:
    what = _located(source, "adapter", "adapter_config.json")
    with failing_as(f"{what}: adapter_config.json"):
        config = _read_config(source)
    files = ("adapter_model.safetensors", "adapter_model.bin")
    if os.path.isdir(source) and not any(os.path.isfile(os.path.join(source, name)) for name in files):
        raise CommandError(f"the adapter folder {source!r} has no {files[0]}")
    with failing_as(f"{what}: its weights"):
        shapes = {name: tensor.shape for name, tensor in peft.load_peft_weights(source, device="cpu").items()}
    return _Adapter(source, config, shapes)


def _model_class(config: Any, task: str | None) -> Any:
    if task in _CLASSES:
        return getattr(transformers, _CLASSES[task])
    if own := [name for name in getattr(config, "auto_map", ()) if name.startswith("AutoModel")]:
        return getattr(transformers, max(own, key=len))  # one with a head, if there is one
    named = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(named, type) and issubclass(named, transformers.PreTrainedModel)
    return named if is_model else transformers.AutoModel


def _in_4_bits(device: str, dtype: torch.dtype) -> dict[str, Any]:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise CommandError("--load-in-4bit needs bitsandbytes: pip install bitsandbytes")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
    )
    return {"quantization_config": config, "device_map": device}


def _load_base(source: str, adapters: list[_Adapter], arguments: argparse.Namespace) -> Any:
    """With the head and the vocabulary that the adapters were trained with."""
    trust = {"trust_remote_code": arguments.trust_remote_code}
    shapes = {name: shape for adapter in adapters for name, shape in adapter.shapes.items()}
    task = next((adapter.config.task_type for adapter in adapters if adapter.config.task_type), None)
    with failing_as(_located(source, "model", "config.json")):
        try:
            config = transformers.AutoConfig.from_pretrained(source, **trust)
        except ValueError as error:
            if "trust_remote_code" in str(error):
                raise CommandError(f"{source!r} has code of its own; --trust-remote-code runs it") from error
            raise
        labels = [shape[0] for name, shape in shapes.items() if _CLASSIFIER.search(name)]
        if labels and task in ("SEQ_CLS", "TOKEN_CLS"):
            config.num_labels = labels[-1]
        device, dtype = device_and_dtype(arguments.dtype)
        settings = trust | (_in_4_bits(device, dtype) if arguments.load_in_4bit else {})
        model = _model_class(config, task).from_pretrained(
            source, config=config, dtype=dtype, ignore_mismatched_sizes=bool(labels), **settings
        )
        if model.main_input_name != "input_ids":
            raise CommandError(
                f"{source!r} takes {model.main_input_name}, not text; use lora_fused.explain()"
            )
        table = model.get_input_embeddings()
        path = next(name for name, module in model.named_modules() if module is table)
        saved = re.compile(rf"\.{re.escape(path)}(\.\w+)*\.weight$")
        sizes = {shape[0] for name, shape in shapes.items() if saved.search(name)} - {len(table.weight)}
        if sizes:
            model.resize_token_embeddings(max(sizes), mean_resizing=False)
        return model.to(device)


def _attach(model: Any, adapter: _Adapter, name: str, base: str) -> Any:
    origin = adapter.config.base_model_name_or_path
    what = f"the adapter {adapter.source!r} does not fit {base!r}"
    what += f" (it was made for {origin!r})" if origin and origin != base else ""
    with failing_as(what):
        try:
            if not isinstance(model, peft.PeftModel):
                model = peft.PeftModel.from_pretrained(model, adapter.source, adapter_name=name)
            # Only this call tells which weights found no place.
            result = model.load_adapter(adapter.source, adapter_name=name)
        except RuntimeError as error:
            if found := re.search(r"size mismatch for (\S+):.*?(\[.*?\]).*?(\[.*?\])", str(error)):
                key = found[1].replace(f".{name}", "")
                raise CommandError(f"{what}: {key} is {found[2]}, not {found[3]}") from error
            raise
    strays = [key for key in result.unexpected_keys if not _SAVED_TWICE.search(key)]
    for keys, fault in ((strays, "has no place for"), (result.missing_keys, "also needs")):
        if keys:
            raise CommandError(f"{what}: the model {fault} {keys[0].replace(f'.{name}', '')}")
    return model


def load(arguments: argparse.Namespace) -> Subject:
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    source = arguments.model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Found missing adapter keys")  # we raise instead
        with failing_as(_located(source, "model", "config.json")):
            is_adapter = find_adapter_config_file(source) is not None
        adapters = [_read_adapter(each) for each in [source] * is_adapter + arguments.adapter]
        if is_adapter and not (source := adapters[0].config.base_model_name_or_path):
            raise CommandError(f"{arguments.model!r} is an adapter that names no model; pass it as --adapter")
        with working_on(f"Loading {source}"):
            model = _load_base(source, adapters, arguments)
            vocabulary, device, dtype = len(model.get_input_embeddings().weight), model.device, model.dtype
            names = [f"adapter_{i}" for i in range(len(adapters))]
            for adapter, name in zip(adapters, names, strict=True):
                model = _attach(model, adapter, name, source)
            if not adapters:
                with failing_as(f"cannot add an adapter to {source!r}"):
                    model = add_random_adapters(model, {"random": 16})

    rows = max(arguments.rows, len(names))
    inputs = _batch(model.config, torch.randint(vocabulary, (rows, arguments.tokens), device=device))
    routing = {"adapter_names": [names[row % len(names)] for row in range(rows)]} if len(names) > 1 else {}
    used = ", ".join(adapter.source for adapter in adapters) or "a random adapter of rank 16"
    precision = "NF4 and " * arguments.load_in_4bit + str(dtype).removeprefix("torch.")
    description = (
        f"{source} with {used}{' in one batch' * bool(routing)}: "
        f"{rows} x {arguments.tokens} random tokens, {precision} on {device.type}"
    )
    return Subject(model.eval(), inputs, routing, description)


def _batch(config: Any, tokens: torch.Tensor) -> dict[str, Any]:
    inputs: dict[str, Any] = {"input_ids": tokens}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    if getattr(config, "use_cache", False):
        config.use_cache = False
    if getattr(config, "pad_token_id", 0) is None:
        config.pad_token_id = 0  # a classifier refuses a batch without one
    return inputs
