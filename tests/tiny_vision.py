"""Vision-language models with random weights, small enough for tests."""

import json

from stepsift.modeling.loading import resolve_model
from tests.support import SMOLLM, SMOLVLM

_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
}
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_QWEN_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_tiny_smolvlm(directory, seed=0):
    """Save a tiny SmolVLM. An image is up to four tiles and an overview, of 4 tokens each."""
    import torch
    from transformers import AutoProcessor, Idefics3Config, Idefics3ForConditionalGeneration

    processor = AutoProcessor.from_pretrained(resolve_model(SMOLVLM))
    processor.image_processor.size = {"longest_edge": 64}
    processor.image_processor.max_image_size = {"longest_edge": 32}
    processor.image_seq_len = 4
    tokenizer = processor.tokenizer
    config = Idefics3Config(
        text_config={
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            **_get_special_ids(tokenizer),
            **_TEXT,
        },
        vision_config={
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 32,
            "patch_size": 8,
            "initializer_range": 0.1,
        },
        image_token_id=processor.image_token_id,
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=2,
    )
    torch.manual_seed(seed)
    Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def save_tiny_qwen3_vl(directory, seed=0):
    """Save a Qwen3-VL with SmolLM2's vocabulary. An image is 4 to 16 tokens."""
    import torch
    from transformers import AutoTokenizer, Qwen3VLConfig, Qwen3VLForConditionalGeneration

    tokenizer = AutoTokenizer.from_pretrained(resolve_model(SMOLLM))
    tokenizer.add_tokens(_QWEN_TOKENS, special_tokens=True)
    tokenizer.chat_template = _QWEN_TEMPLATE
    start, end, image, video = tokenizer.convert_tokens_to_ids(_QWEN_TOKENS)
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [4, 2, 2],
        "mrope_interleaved": True,
    }
    patches = {"patch_size": 8, "temporal_patch_size": 2}
    config = Qwen3VLConfig(
        text_config={
            "vocab_size": len(tokenizer),
            "rope_parameters": rope,
            **_get_special_ids(tokenizer),
            **_TEXT,
        },
        vision_config={
            "depth": 2,
            "hidden_size": 16,
            "intermediate_size": 32,
            "num_heads": 2,
            "out_hidden_size": _TEXT["hidden_size"],
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [0],
            "spatial_merge_size": 2,
            "initializer_range": 0.1,
            **patches,
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
    )
    torch.manual_seed(seed)
    Qwen3VLForConditionalGeneration(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    image_processor = {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor",
        "size": {"shortest_edge": 32 * 32, "longest_edge": 64 * 64},
        "merge_size": 2,
        **patches,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(image_processor))
    return directory


def _get_special_ids(tokenizer):
    return {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
