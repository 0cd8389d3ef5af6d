"""Tiny random models of each supported family."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCABULARY_SIZE = 2500
_SHAPE = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_SLIDING = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [4.0] * 4,
    "original_max_position_embeddings": 64,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
_ROUTED_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
_LATENT_ATTENTION = {
    "kv_lora_rank": 8,
    "q_lora_rank": 16,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_key_value_heads": 4,
}
_VISION = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}

FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 24},
    "gemma": {},
    "gemma2": _SLIDING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0},
    "gemma3_text": _SLIDING,
    "phi": {},
    "phi3": {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64},
    "cohere": {"logit_scale": 0.25},
    "cohere2": _SLIDING,
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5, "residual_multiplier": 0.5},
    "gpt2": {},
    "gptj": {"rotary_dim": 4},
    "qwen3_5_text": _HYBRID,
}

MOE_FAMILIES = {
    "gpt_oss": _SLIDING | _EXPERTS,
    "glm4_moe": _ROUTED_EXPERTS,
    "deepseek_v3": _ROUTED_EXPERTS | _LATENT_ATTENTION,
}

# The text configuration and the vision configuration.
MULTIMODAL_FAMILIES = {
    "gemma3": (_SLIDING, _VISION | {"image_size": 224, "patch_size": 14}),
    "gemma4": (
        _SLIDING
        | {
            "global_head_dim": 16,
            "vocab_size_per_layer_input": VOCABULARY_SIZE,
            "hidden_size_per_layer_input": 8,
        },
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    ),
    "mistral3": ({"model_type": "ministral3"}, _VISION | {"head_dim": 8, "image_size": 28}),
    "llama4": (
        _EXPERTS | {"intermediate_size_mlp": 64, "attention_chunk_size": 32, "no_rope_layers": [1, 0]},
        _VISION
        | {
            "image_size": 28,
            "intermediate_size": 64,
            "vision_output_dim": 16,
            "projector_input_dim": 16,
            "projector_output_dim": 16,
        },
    ),
    "qwen3_5": (
        _HYBRID,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32},
    ),
}


def build_tiny_model(name, **changes):
    torch.manual_seed(0)
    if name in MULTIMODAL_FAMILIES:
        text_config, vision_config = MULTIMODAL_FAMILIES[name]
        config = AutoConfig.for_model(
            name, text_config=_SHAPE | text_config, vision_config={**vision_config}, **changes
        )
        model = AutoModelForImageTextToText.from_config(config)
    else:
        config = AutoConfig.for_model(name, **_SHAPE | (FAMILIES | MOE_FAMILIES).get(name, {}) | changes)
        model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Biases start at 0 and gains at 1, where omitting them would go undetected.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()
