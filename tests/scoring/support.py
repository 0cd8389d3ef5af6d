from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from tests.families import build_tiny_model


def build_pool_rows(teacher, questions=range(4)):
    rows = []
    for number in questions:
        steps = [
            f"Add {teacher + step} to get {number + step}." for step in range(1 + (3 * number + teacher) % 8)
        ]
        response = "\n".join([*steps, f"The answer is {number}."])
        rows.append(
            {"question": f"What is left of {number} sacks?", "response": response, "topic": number % 2}
        )
    return rows


def save_small_vocabulary_model(directory):
    """Save a tiny Llama with a tokenizer of about 300 entries, so that its LM head costs almost nothing."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["</s>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    tokenizer.train_from_iterator([row["question"] + row["response"] for row in build_pool_rows(0)], trainer)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(directory)
    build_tiny_model("llama", vocab_size=tokenizer.get_vocab_size(), eos_token_id=0).save_pretrained(
        directory
    )
    return directory
