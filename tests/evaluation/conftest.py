import pytest
import torch

from stepsift.demo.student import write_student
from stepsift.modeling.loading import load_model
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from tests.evaluation.support import RESPONSES, ROWS


@pytest.fixture(scope="session")
def trained_model(tmp_path_factory):
    """The directory of a 0.4M-parameter Llama that has memorised RESPONSES."""
    directory = tmp_path_factory.mktemp("trained-model")
    write_student([f"{row['question']} {row['answer']}" for row in ROWS], directory)
    prompts = [Prompt.from_question(row["question"]) for row in ROWS]
    sequences = [
        torch.tensor(encoded.tokens).long() for encoded in Encoder(directory).encode(prompts, RESPONSES)
    ]
    labels = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=-100)
    model = load_model(directory, torch.float32, torch.device("cpu"))
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for _ in range(60):
        model(labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory
