"""Tiny models with the real chat templates that the installed trl package ships."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig, LlamaConfig, PreTrainedTokenizerFast

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATE_NAMES = sorted(
    path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja") if not path.stem.endswith("_training")
)
CHATML = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_SPECIAL_TOKEN = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|\[/?[A-Z][A-Z_]{3,}\]|<(?:start|end)_of_\w+>|</assistant>"
)
_ORDINARY_TOKENS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
# Tokens that the generation configs of GLM, gpt-oss and Gemma 4 list beside the end-of-sequence token.
_FURTHER_STOP_TOKENS = ["<|user|>", "<|observation|>", "<|call|>", "<|tool_response>"]


def read_template(name):
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")


def save_byte_tokenizer(directory, template, eos_token="</s>"):
    """Save a tokenizer with one token per byte and the template's special tokens, and a tiny Llama's config."""
    vocabulary = {
        character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))
    }
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    special_tokens = ["<s>", "</s>", *sorted(set(_SPECIAL_TOKEN.findall(template)))]
    backend.add_special_tokens(special_tokens)
    backend.add_tokens([AddedToken(token, normalized=False) for token in _ORDINARY_TOKENS])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=eos_token,
        pad_token=eos_token,
        chat_template=template,
    )
    tokenizer.save_pretrained(directory)
    stop_tokens = [eos_token, *(token for token in _FURTHER_STOP_TOKENS if token in special_tokens)]
    GenerationConfig(eos_token_id=tokenizer.convert_tokens_to_ids(stop_tokens)).save_pretrained(directory)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=8192,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=True,
        initializer_range=0.1,
    )
    config.save_pretrained(directory)
    return config


def save_byte_model(directory, template, eos_token="</s>", **config_changes):
    """Save `save_byte_tokenizer`'s files and random weights, which load and train in milliseconds."""
    import torch
    from transformers import LlamaForCausalLM

    config = LlamaConfig(**save_byte_tokenizer(directory, template, eos_token).to_dict() | config_changes)
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    model.generation_config = GenerationConfig.from_pretrained(directory)
    model.save_pretrained(directory)
    return directory
