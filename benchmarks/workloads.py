"""The models that are timed: their shapes, their adapters and their inputs."""

import copy
import itertools
import random
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import nn
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    LlamaConfig,
    Qwen3Config,
    Qwen3MoeConfig,
    TorchAoConfig,
)

from lora_fused._cli.stand_ins import add_random_adapters, sharing_weights

SHAPES = {
    "cuda": {  # a quarter of Llama-3-8B
        "num_hidden_layers": 8, "hidden_size": 4096, "intermediate_size": 14336,
        "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 32064,
    },
    "cpu": {  # SmolLM2-135M
        "num_hidden_layers": 30, "hidden_size": 576, "intermediate_size": 1536,
        "num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152, "tie_word_embeddings": True,
    },
}  # fmt: skip
WHOLE_LLAMA = {"num_hidden_layers": 32, "vocab_size": 128256}
MIXTURE = {  # 4 of Qwen3-30B-A3B's 48 layers
    "num_hidden_layers": 4, "hidden_size": 2048, "num_experts": 128, "moe_intermediate_size": 768,
    "num_experts_per_tok": 8, "norm_topk_prob": True,
    "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 12672,
}  # fmt: skip
SMALL = {  # Qwen3-0.6B
    "num_hidden_layers": 28, "hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16,
    "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151936, "tie_word_embeddings": True,
}  # fmt: skip
NF4, INT8, TORCHAO = "NF4", "8-bit", "torchao"  # NF4 has nested scales
SHORTEST, LONGEST = 20, 2000  # of the sequences in a packed row


class Workload(NamedTuple):
    rows: int
    row_length: int  # 1 is decode
    adapters: int  # in use
    device: str = "cuda"
    tuned: bool = False
    prepared: bool = False  # and then the mix changes on every step
    bf16_adapters: int = 0  # so many, and the others are float32
    max_rank: int | None = None
    unused_adapters: int = 0
    whole: bool = False
    dropout: float = 0.0
    dora: bool = False
    trainable_tokens: int = 0  # of each adapter; the head is then tied
    rank: int = 16
    experts: bool = False
    packed: bool = False  # one row holds many sequences
    small: bool = False
    quantised: str = ""

    def __str__(self) -> str:
        kind = f"decode, rows {self.rows}"
        if self.row_length > 1:
            kind = f"prefill, {self.rows} x {self.row_length}"
        kind += f" packed from {len(self.lengths())}" * self.packed
        model = "CPU, " * (self.device == "cpu") + "Llama-3-8B, " * self.whole + "experts, " * self.experts
        model += "Qwen3-0.6B, " * self.small + f"{self.quantised}, " * bool(self.quantised)
        adapters = f"adapters {self.adapters}" + f" of {self.loaded}" * bool(self.unused_adapters)
        adapters += ", trainable tokens" * bool(self.trainable_tokens)
        adapters += f", rank {self.rank}" * (self.rank != 16)
        how = "prepared" if self.prepared else "stock"
        is_all_bf16 = self.bf16_adapters == self.loaded
        adapters += f", {self.bf16_adapters} in bf16" * bool(self.bf16_adapters and not is_all_bf16)
        adapters += f", max_rank {self.max_rank}" * bool(self.max_rank)
        sort = "bf16 " * is_all_bf16 + "DoRA " * self.dora
        return f"{model}{how} {kind}, {sort}{adapters}{', tuned' * self.tuned}"

    @property
    def loaded(self) -> int:
        return self.adapters + self.unused_adapters

    @property
    def on_graphs(self) -> bool:
        return self.device == "cuda" and self.row_length == 1

    def options(self) -> dict[str, bool]:
        """What "reduce-overhead" sets for decode, and what "max-autotune" adds that matters."""
        return {"triton.cudagraphs": self.on_graphs, "coordinate_descent_tuning": self.tuned}

    def lengths(self) -> list[int]:
        """Of the sequences. Packed ones include both extremes, and are mostly short, as real ones are."""
        if not self.packed:
            return [self.row_length] * self.rows
        lengths, draw = [SHORTEST, LONGEST], random.Random(0)
        while (left := self.row_length - sum(lengths)) > 0:
            length = round(SHORTEST * (LONGEST / SHORTEST) ** draw.random())
            lengths.append(length if left - length >= SHORTEST else left)
        draw.shuffle(lengths)
        return lengths

    def packing(self) -> dict[str, torch.Tensor]:
        """The model's arguments that tell where the sequences start."""
        if not self.packed:
            return {}
        return {"position_ids": torch.cat([torch.arange(n) for n in self.lengths()])[None].to(self.device)}

    def mix(self, shuffled: bool = False) -> list[str]:
        """Each adapter in use has as many sequences as the others."""
        count = len(self.lengths())
        rows = torch.randperm(count).tolist() if shuffled else range(count)
        return [f"task{row % self.adapters * (self.loaded // self.adapters)}" for row in rows]

    def tolerance(self) -> float:
        """Of the logits' relative error. Rounding to bf16 gives 2e-2 to 5e-2, and a wrong mix about 1."""
        return 1e-4 if self.device == "cpu" else 0.15 if self.whole or self.small else 0.08


def _add_like_the_first(model: Any, names: list[str]) -> None:
    """More random adapters. `add_adapter` walks all those before it, which takes minutes for 128."""
    first = model.active_adapter
    model.peft_config.update({name: copy.copy(model.peft_config[first]) for name in names})
    for layer in [module for module in model.modules() if isinstance(module, LoraLayer)]:
        tables = [getattr(layer, key) for key in (*layer.adapter_layer_names, *layer.other_param_names)]
        for table, name in itertools.product([table for table in tables if first in table], names):
            table[name] = copy.deepcopy(table[first])
            if isinstance(table[name], nn.Linear):
                table[name].reset_parameters()


def with_adapters(base: Any, workload: Workload) -> Any:
    """A PEFT model on the same weights."""
    settings: dict[str, Any] = {"lora_alpha": 2 * workload.rank, "task_type": "CAUSAL_LM"}
    settings |= {"lora_dropout": workload.dropout, "use_dora": workload.dora}
    names = [f"task{i}" for i in range(workload.loaded)]
    if workload.experts:
        settings["target_modules"] = [f"{each}_proj" for each in "qkvo"]
        settings["target_parameters"] = [f"experts.{each}_proj" for each in ("gate_up", "down")]
    if workload.trainable_tokens:
        settings["trainable_token_indices"] = list(range(0, 1000, 1000 // workload.trainable_tokens))[
            : workload.trainable_tokens
        ]
    added = len(names) if workload.trainable_tokens or workload.dora else 1
    ranks = dict.fromkeys(names[:added], workload.rank)
    with torch.device(workload.device):
        adapted = add_random_adapters(sharing_weights(base), ranks, **settings)
    _add_like_the_first(adapted, names[added:])
    in_bf16 = set(names[: workload.bf16_adapters])
    for name, parameter in adapted.named_parameters():
        if "lora_" in name and in_bf16.intersection(name.split(".")):
            parameter.data = parameter.data.bfloat16()
        if "lora_magnitude_vector" in name:
            parameter.data *= 1 + torch.randn_like(parameter) / 10
        if "trainable_tokens_delta" in name:
            parameter.data.normal_(std=0.05)
    return adapted


def _quantised(model: Any, how: str) -> Any:
    """By transformers, as if it loaded a checkpoint."""
    if how == TORCHAO:
        from torchao.quantization import Int8WeightOnlyConfig

        config: Any = TorchAoConfig(Int8WeightOnlyConfig())
    else:
        four_bits = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": model.dtype}
        four_bits = {f"bnb_4bit_{key}": value for key, value in four_bits.items()}
        config = BitsAndBytesConfig(load_in_8bit=how == INT8, load_in_4bit=how == NF4, **four_bits)
    return type(model).from_pretrained(
        None, config=model.config, state_dict=model.state_dict(), quantization_config=config,
        dtype=model.dtype, device_map=model.device,
    )  # fmt: skip


def random_models(workload: Workload) -> tuple[Any, Any]:
    """The base model, and a PEFT model on the same weights."""
    torch.manual_seed(0)
    if workload.device == "cpu":
        torch.set_num_threads(1)
    dtype = torch.bfloat16 if workload.device == "cuda" else torch.float32
    shape = SHAPES[workload.device] | (WHOLE_LLAMA if workload.whole else {})
    config = LlamaConfig(**shape | ({"tie_word_embeddings": True} if workload.trainable_tokens else {}))
    if workload.experts:
        config = Qwen3MoeConfig(**MIXTURE, experts_implementation="grouped_mm")
    if workload.small:
        config = Qwen3Config(**SMALL)
    with torch.device(workload.device):
        base = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    if workload.quantised:
        base = _quantised(base, workload.quantised)
    return base, with_adapters(base, workload)
