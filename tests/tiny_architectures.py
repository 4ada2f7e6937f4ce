"""A tiny model of each text-generating architecture that transformers can build from a config alone."""

import contextlib
import copy
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from support import DEVICE

SIZES = {
    131: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_seq_len",
    48: "intermediate_size ffn_dim n_inner d_ff dff ffn_hidden_size encoder_ffn_dim decoder_ffn_dim "
    "intermediate_size_mlp dense_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size kv_lora_rank "
    "q_lora_rank expert_ffn_hidden_size",
    8: "head_dim d_kv v_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim hidden_size_per_layer_input "
    "mamba_d_state mamba_chunk_size chunk_size state_size linear_key_head_dim linear_value_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads "
    "num_experts num_local_experts n_routed_experts moe_num_experts sliding_window attention_chunk_size "
    "rotary_dim mamba_n_heads linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id decoder_start_token_id "
    "n_shared_experts depth",
    0: "pad_token_id num_kv_shared_layers",
}
SMALL = {key: size for size, keys in SIZES.items() for key in keys.split()}
# Tried in turn, since one architecture's constraints are another's errors.
VARIANTS = (
    {},
    {"num_key_value_heads": 4},
    {"num_hidden_layers": 4, "num_key_value_heads": 4},
    {"num_hidden_layers": 8, "num_key_value_heads": 4},
    {"head_dim": 16, "num_experts_per_tok": 1},
    {"attn_layer_indices": [1]},
    {"layer_types": ["linear_attention", "full_attention"], "num_key_value_heads": 4},
    {"layer_types": ["conv", "full_attention"]},
    {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}},
)
MOST_PARAMETERS = 60_000_000
ARCHITECTURES = sorted(
    {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
        *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
    }
)


def _shrunk(config, sizes):
    """Arguments for a config of this one's class."""
    own = vars(config)
    small = {
        key: copy.deepcopy(size)
        for key, size in sizes.items()
        if isinstance(own.get(key, ""), type(size) | None)
    }
    if "vocab_size" not in own:  # a vision tower has positions of its own
        small.pop("rope_parameters", None)
    parts = {
        key: own[key] for key in config.sub_configs if isinstance(own.get(key), transformers.PreTrainedConfig)
    }
    small |= {key: type(part)(**_shrunk(part, sizes)) for key, part in parts.items()}
    return small | {key: True for key in ("is_decoder",) if key in own and not config.is_encoder_decoder}


def build(name):
    """None if no variant builds small and generates."""
    for variant in VARIANTS:
        with contextlib.suppress(Exception):
            kind = getattr(transformers, name)
            config = kind.config_class(**_shrunk(kind.config_class(), SMALL | variant))
            with torch.device("meta"):
                if kind(config).num_parameters() > MOST_PARAMETERS:
                    continue
            model = kind(config).eval()
            for parameter in model.parameters():  # at the usual 0.02, attention hardly matters
                if parameter.dim() > 1:
                    parameter.data.normal_(std=0.15)
            model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
            model.generation_config.decoder_start_token_id = 1
            # Still on the CPU: a misfit's bad index would leave a GPU unusable for all later tests.
            model.generate(torch.full((1, 3), 5), max_new_tokens=2)
            return model.to(DEVICE)
    return None


def linear_layers(model):
    kinds = ("Linear", "Conv1D", "FalconLinear")
    layers = {name: each for name, each in model.named_modules() if type(each).__name__ in kinds}
    # PEFT refuses a state-space layer's out_proj.
    return [
        name
        for name in layers
        if layers[name] is not model.get_output_embeddings() and "out_proj" not in name
    ]


def has_experts(name):
    """By its folder's source, since importing every architecture would slow each collection of tests."""
    module = transformers._class_to_module.get(name, "")
    folder = Path(transformers.__file__).parent.joinpath(*module.split(".")[:2])
    return any("@use_experts_implementation" in path.read_text() for path in folder.glob("modeling_*.py"))
