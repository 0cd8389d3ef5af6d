"""The demo's base model: an untrained Llama of 0.4M parameters, which needs no download."""

from collections.abc import Iterable
from pathlib import Path

_VOCABULARY_SIZE = 900
_END_OF_TEXT = "</s>"


def write_student(texts: Iterable[str], model_directory: Path, seed: int = 0) -> None:
    """Save a randomly initialised model, with a byte-level BPE tokenizer trained on `texts`."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    from stepsift.modeling.loading import silence_transformers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY_SIZE,
        special_tokens=[_END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    config = LlamaConfig(
        vocab_size=tokenizer.get_vocab_size(),
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        tie_word_embeddings=True,
        initializer_range=0.04,
        bos_token_id=None,
        eos_token_id=0,
        pad_token_id=None,
    )
    silence_transformers()
    torch.manual_seed(seed)
    LlamaForCausalLM(config).save_pretrained(model_directory)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END_OF_TEXT).save_pretrained(
        model_directory
    )
