"""Tiny diffusers pipelines, and LoRA files for them."""

import copy

import diffusers
import tokenizers
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict, inject_adapter_in_model

from support import DEVICE

ATTENTION = ("to_q", "to_k", "to_v", "to_out.0")
PROMPTS = ["1 2 3", "4 5"]


def _tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(20)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", model_max_length=6)


def _embeddings(*shape):
    return torch.randn(2, *shape, generator=torch.Generator().manual_seed(len(shape))).to(DEVICE)


def flux():
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2,
        joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=[4, 4, 8],
    )  # fmt: skip
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), latent_channels=1, norm_num_groups=1)
    pipe = diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, *[None] * 4, transformer)
    return pipe, {"prompt_embeds": _embeddings(6, 32), "pooled_prompt_embeds": _embeddings(32)}


def sdxl():
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(8, 16), layers_per_block=1, norm_num_groups=1, attention_head_dim=2,
        down_block_types=("DownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=32, use_linear_projection=True, addition_embed_type="text_time",
        addition_time_embed_dim=4, projection_class_embeddings_input_dim=40, sample_size=8,
    )  # fmt: skip
    text = transformers.CLIPTextConfig(
        vocab_size=20, hidden_size=16, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2,
        projection_dim=16, bos_token_id=1, eos_token_id=2, pad_token_id=0,
    )  # fmt: skip
    encoders = transformers.CLIPTextModel(text), transformers.CLIPTextModelWithProjection(text)
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=1)
    scheduler = diffusers.DDIMScheduler(clip_sample=False, steps_offset=1)
    pipe = diffusers.StableDiffusionXLPipeline(vae, *encoders, _tokenizer(), _tokenizer(), unet, scheduler)
    return pipe, {
        "prompt": PROMPTS,
        "negative_prompt": "7",
        "num_images_per_prompt": 2,
        "guidance_scale": 3.0,
    }


def wan():
    transformer = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=12, in_channels=4, out_channels=4, text_dim=32, freq_dim=16,
        ffn_dim=32, num_layers=1, rope_max_seq_len=32,
    )  # fmt: skip
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=transformer
    )
    texts = {"prompt_embeds": _embeddings(6, 32), "negative_prompt_embeds": -_embeddings(6, 32)}
    return pipe, {**texts, "num_frames": 5, "height": 32, "width": 32}


class Tiny:
    def __init__(self, build):
        self.stock, self._inputs = build()
        self.stock.to(DEVICE).set_progress_bar_config(disable=True)
        self._bare = {
            name: copy.deepcopy(part.eval().requires_grad_(False))
            for name, part in self.stock.components.items()
            if isinstance(part, torch.nn.Module)
        }
        self.denoiser = "unet" if "unet" in self._bare else "transformer"

    def run(self, pipe, **more):
        inputs = {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "latent", **self._inputs}
        return pipe(**inputs | more, generator=torch.Generator().manual_seed(0))[0]

    def lora(self, rank, targets=ATTENTION, with_text=False):
        file, parts = {}, {self.denoiser: list(targets)}
        if with_text and "text_encoder" in self._bare:
            parts["text_encoder"] = ["q_proj", "v_proj"]
        for name, own in parts.items():
            config = LoraConfig(r=rank, lora_alpha=rank, target_modules=own, init_lora_weights=False)
            part = inject_adapter_in_model(config, copy.deepcopy(self._bare[name]))
            file |= {f"{name}.{key}": 2 * value for key, value in get_peft_model_state_dict(part).items()}
        return file
