"""Small checkpoints with seeded weights, in the form in which Hugging Face publishes them.

Heads have their real sizes. Windows and Phi-4's switch of rotary tables come early enough for a
sequence of a hundred tokens to cross them. Settings are spelt as in the published files, which
transformers 4 and 5 both read.
"""

import itertools
import math
import re
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 320
SPECIAL_TOKENS = ["<|pad|>", "<|start|>", "<|end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)

Settings = dict[str, Any]

TOKENS: Settings = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
DECODER: Settings = TOKENS | {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
}
WIDE_HEADS: Settings = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
TIED: Settings = {"tie_word_embeddings": True}
WINDOWED: Settings = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}


def long_rope(pairs: int) -> Settings:
    return {
        "original_max_position_embeddings": 80,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1 + pair / 64 for pair in range(pairs)],
            "long_factor": [1.5 + pair / 2 for pair in range(pairs)],
        },
    }


LLAMA_ROPE: Settings = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN: Settings = {
    "rope_type": "yarn",
    "factor": 2.0,
    "beta_fast": 32.0,
    "beta_slow": 1.0,
    "truncate": False,
    "original_max_position_embeddings": 256,
}
EXPERTS: Settings = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
QWEN3_5: Settings = DECODER | {
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [6, 5, 5],
    },
}

ARCHITECTURES: dict[str, tuple[str, Settings]] = {
    "llama": (
        "LlamaForCausalLM",
        DECODER | WIDE_HEADS | {"rope_scaling": LLAMA_ROPE, "max_position_embeddings": 640},
    ),
    "qwen3": ("Qwen3ForCausalLM", DECODER | TIED | {"head_dim": 128}),
    "gemma3": (
        "Gemma3ForCausalLM",
        DECODER | TIED | WINDOWED | {"head_dim": 256, "query_pre_attn_scalar": 256},
    ),
    "phi4": ("Phi3ForCausalLM", DECODER | long_rope(32)),
    "phi4_mini": (
        "Phi3ForCausalLM",
        DECODER | TIED | long_rope(24) | {"partial_rotary_factor": 0.75, "sliding_window": 4096},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        DECODER | WIDE_HEADS | WINDOWED | EXPERTS | {"rope_scaling": YARN, "swiglu_limit": 7.0},
    ),
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": QWEN3_5,
            "vision_config": {
                "depth": 1,
                "hidden_size": 16,
                "num_heads": 1,
                "out_hidden_size": 128,
            },
        },
    ),
    "lfm2": (
        "Lfm2ForCausalLM",
        DECODER
        | TIED
        | {
            "num_hidden_layers": 3,
            "layer_types": ["conv", "full_attention", "conv"],
            "block_auto_adjust_ff_dim": False,
        },
    ),
    "gpt2": (
        "GPT2LMHeadModel",
        TOKENS | {"n_embd": 128, "n_inner": 192, "n_layer": 2, "n_head": 2, "n_positions": 512},
    ),
    "bloom": ("BloomForCausalLM", TOKENS | {"hidden_size": 128, "n_layer": 2, "n_head": 2}),
    "t5": (
        "T5ForConditionalGeneration",
        TOKENS
        | {"d_model": 64, "d_ff": 96, "d_kv": 64, "num_layers": 2, "num_heads": 2}
        | {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}
        | {"tie_word_embeddings": False},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        TOKENS
        | {f"{part}_layers": 2 for part in ("encoder", "decoder")}
        | {f"{part}_attention_heads": 2 for part in ("encoder", "decoder")}
        | {f"{part}_ffn_dim": 128 for part in ("encoder", "decoder")}
        | {"d_model": 128, "decoder_start_token_id": 1, "begin_suppress_tokens": None},
    ),
}


def seeded(name: str, like: torch.Tensor, architecture: str) -> torch.Tensor:
    """Weights with which the next token depends on the last one, on the context and on position.

    They have few significant bits, so that they are the same in every float type.
    """
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = (torch.randn(like.shape, generator=generator) * 8).round() / 8
    if like.dim() == 1 and name.endswith("weight"):
        scales = 1 + noise / 4
        # With tied embeddings, a last norm whose scales had one sign would repeat the last token.
        if not re.search(r"\.\d+\.|embeddings_layernorm", name):
            scales[::2] *= -1
        return scales - 1 if architecture in ("gemma3", "qwen3_5") else scales
    if like.dim() == 1 or name.endswith("_bias"):
        return noise / 8
    if re.search("embed|shared|wte|wpe|attention_bias", name):
        return noise / (32 if architecture == "gemma3" else 2)
    inputs = like[0].numel() if "conv" in name else like.shape[1]
    # T5 leaves the scaling of its attention to the weights.
    inputs *= 64 if name.endswith("Attention.q.weight") else 1
    # Where rounding swaps a token's last expert for another, a sharp router gives it little weight.
    inputs //= 16 if "router" in name else 1
    return noise / (1 << math.ceil(math.log2(inputs) / 2))


def add_mxfp4_experts(file: Path) -> None:
    """The builder quantises gpt-oss's experts only from MXFP4, in which they are published."""
    tensors = load_file(file)
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    exponent = -5
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        blocks = tensors[name].mT.unflatten(-1, (-1, 32)) / 2**exponent
        codes = ((blocks.abs()[..., None] - levels).abs().argmin(-1) + 8 * (blocks < 0)).byte()
        tensors[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).contiguous()
        tensors[f"{name}_scales"] = torch.full(blocks.shape[:-1], 127 + exponent).byte()
    save_file(tensors, file, {"format": "pt"})


def save_tokenizer(folder: Path) -> None:
    """Byte-level BPE, whose merges are pairs of common letters."""
    tokens = SPECIAL_TOKENS + sorted(pre_tokenizers.ByteLevel.alphabet())
    merges = list(itertools.product("Ġthnsrdl", "eaoitnsr"))[: VOCABULARY - len(tokens)]
    tokens += map("".join, merges)
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **roles
    ).save_pretrained(folder)


def save(architecture: str, folder: Path) -> None:
    class_name, settings = ARCHITECTURES[architecture]
    kind = getattr(transformers, class_name)
    network = kind(kind.config_class(**settings))
    for name, parameter in network.named_parameters():
        parameter.data = seeded(name, parameter, architecture)
    network.save_pretrained(folder)
    if architecture == "gpt_oss":
        add_mxfp4_experts(folder / "model.safetensors")
    save_tokenizer(folder)
    if architecture == "whisper":
        transformers.WhisperFeatureExtractor().save_pretrained(folder)
