"""The exports that are tested. A name is `EXPORTER_ARCHITECTURE_FORM`."""

import re
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Export:
    exporter: str
    architecture: str
    arguments: str
    """For the exporter's command line."""
    oracle: str | None = None
    """Where onnxruntime's CPU provider cannot run this form, or not accurately, the arguments of
    the nearest one that it can, with the same weights."""
    conversion: str = ""
    """What `conversions.py` then does to the file."""

    def accuracy(self) -> str:
        """As tests/src/models.rs defines it."""
        return "coarse" if re.search("16|int[48]", self.arguments) or self.conversion else "fine"


def builder(provider: str, precision: str, options: str = "") -> str:
    return f"-e {provider} -p {precision} --extra_options hf_token=false {options}"


def genai(
    architecture: str, provider: str, precision: str, options: str = "", oracle: str | None = None
) -> Export:
    arguments, changes = builder(provider, precision, options), ""
    if provider != "cpu" and architecture in ("qwen3", "gemma3", "lfm2"):
        changes += " fuse_qk_norm_gqa=false"
    if precision == "int4" and provider == "cuda" and architecture == "gpt_oss":
        changes += " qmoe_weights_prepacked=0"
    # These files allow 8-bit activations, with which onnxruntime is itself 2% off or more.
    if precision == "int4" and provider != "cuda" and architecture in ("gemma3", "gpt_oss"):
        changes += " accuracy_level=1"
    nearest = arguments + changes if changes else None
    return Export("genai", architecture, arguments, oracle or nearest)


def optimum(architecture: str, task: str = "text-generation", options: str = "") -> Export:
    return Export("optimum", architecture, f"--task {task}-with-past {options}")


FORMS = {
    "cpu_f32": ("cpu", "fp32"),
    "cpu_int4": ("cpu", "int4"),
    "cuda_f16": ("cuda", "fp16"),
    "cuda_int4": ("cuda", "int4"),
    "webgpu_int4": ("webgpu", "int4"),
}
BY_BOTH = ("llama", "qwen3", "gemma3", "phi4", "phi4_mini", "gpt_oss")

EXPORTS = {
    **{
        f"genai_{architecture}_{form}": genai(architecture, *FORMS[form])
        for architecture in (*BY_BOTH, "qwen3_5", "lfm2")
        for form in FORMS
    },
    "genai_llama_cpu_f16": genai("llama", "cpu", "fp16", oracle=builder("cpu", "fp32")),
    "genai_llama_cpu_int8": genai("llama", "cpu", "int8"),
    "genai_llama_webgpu_f16": genai("llama", "webgpu", "fp16"),
    "genai_llama_qdq": genai("llama", "cpu", "int4", "use_qdq=true"),
    "genai_llama_pruned": genai("llama", "cpu", "int4", "prune_lm_head=true fuse_qkv=false"),
    "genai_llama_mixed": genai("llama", "cpu", "int4", "algo_config=k_quant_mixed"),
    "genai_llama_asymmetric": genai(
        "llama",
        "cuda",
        "int4",
        "is_symmetric=false block_size=64 op_types_to_quantize=MatMul/Gather fuse_mlp_gate_up=true",
    ),
    "genai_llama_webgpu_graph": genai("llama", "webgpu", "int4", "enable_webgpu_graph=true"),
    "genai_qwen3_shared_int8": genai("qwen3", "cpu", "int4", "algo_config=k_quant_last"),
    "genai_qwen3_unshared": genai(
        "qwen3", "cpu", "int4", "shared_embeddings=false include_hidden_states=true"
    ),
    "genai_gemma3_cuda_bf16": genai("gemma3", "cuda", "bf16", oracle=builder("cpu", "fp32")),
    "genai_gemma3_cuda_int4_bf16": genai(
        "gemma3",
        "cuda",
        "int4",
        "use_cuda_bf16=true",
        oracle=builder("cpu", "int4", "accuracy_level=1"),
    ),
    "genai_gemma3_whole_cache": genai("gemma3", "cpu", "fp32", "windowed_kv_cache=false"),
    "genai_gpt_oss_int8_experts": genai("gpt_oss", "cpu", "int4", "moe_quant_type=int8"),
    "genai_gpt_oss_cuda_mxfp4": genai(
        "gpt_oss",
        "cuda",
        "int4",
        "moe_quant_type=mxfp4",
        oracle=builder("cpu", "int4", "accuracy_level=1 moe_quant_type=int8"),
    ),
    "genai_whisper_cpu_f32": genai("whisper", "cpu", "fp32"),
    "genai_whisper_cuda_f16": genai("whisper", "cuda", "fp16"),
    **{f"optimum_{name}": optimum(name) for name in (*BY_BOTH, "gpt2", "bloom")},
    "optimum_llama_half": optimum("llama", options="--dtype fp16"),
    "optimum_gpt2_fused": optimum("gpt2", options="--optimize O2"),
    "optimum_llama_fused": optimum("llama", options="--optimize O2"),
    **{
        f"optimum_llama_{conversion}": replace(optimum("llama"), conversion=conversion)
        for conversion in ("fp16", "int8", "q4", "q4f16", "bnb4")
    },
    "optimum_t5": optimum("t5", "text2text-generation"),
    "optimum_whisper": optimum("whisper", "automatic-speech-recognition"),
}
