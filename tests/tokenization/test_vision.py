import json
import shutil

import pytest
import torch
from PIL import ExifTags, Image
from transformers import AutoConfig, AutoProcessor

from stepsift.errors import StepsiftError
from stepsift.modeling.loading import resolve_model
from stepsift.prompt import Prompt
from stepsift.tokenization.encoder import Encoder
from stepsift.tokenization.vision import open_image
from tests.chat_templates import read_template, save_byte_tokenizer
from tests.support import SMOLVLM
from tests.tiny_vision import save_tiny_qwen3_vl, save_tiny_smolvlm

SIZES = [(32, 32), (50, 20), (20, 50), (200, 99), (200, 101), (33, 64), (7, 300), (640, 480)]


def build_prompt(*names, question="Colour?"):
    parts = [*({"type": "image", "image": name} for name in names), {"type": "text", "text": question}]
    return Prompt([{"role": "user", "content": parts}])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for width, height in [*SIZES, (1000, 2)]:
        Image.new("RGB", (width, height), "red").save(directory / f"{width}x{height}.png")
    rotated = Image.new("RGB", (50, 20), "red")
    rotated.paste("blue", (0, 0, 25, 20))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated.save(directory / "rotated.png", exif=exif)
    return directory


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return save_tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory, images):
    return Encoder(save_tiny_qwen3_vl(tmp_path_factory.mktemp("qwen")), images=images)


@pytest.mark.slow
@pytest.mark.parametrize(("splitting", "length"), [(False, 81), (True, 1141)])
def test_spans_follow_the_expanded_placeholder(images, tmp_path, splitting, length):
    shutil.copytree(
        resolve_model(SMOLVLM), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors")
    )
    config = tmp_path / "preprocessor_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"do_image_splitting": splitting}))
    encoder = Encoder(tmp_path, 1000, images)
    assert len(encoder.encode_prompt(build_prompt("32x32.png"))) == length - 4
    [encoded] = encoder.encode([build_prompt("32x32.png")], ["Red."])
    if splitting:
        assert (encoded.reason, encoded.detail) == ("too_long", "1,140 tokens; the limit is 1,000.")
        encoder.max_tokens = length
        [encoded] = encoder.encode([build_prompt("32x32.png")], ["Red."])
    # The model's input continues with a newline after the end-of-turn token.
    assert len(encoded.tokens) == length - 1
    assert encoder.tokenizer.decode(encoded.tokens[encoded.n_prompt :][: encoded.token_ends[-1]]) == " Red."


@pytest.mark.slow
def test_tokens_and_pixels_are_the_processors(smolvlm, images):
    encoder, processor = Encoder(smolvlm, images=images), AutoProcessor.from_pretrained(smolvlm)
    single_images = [[f"{width}x{height}.png"] for width, height in SIZES]
    for names in [*single_images, ["rotated.png"], ["50x20.png", "32x32.png"], []]:
        answer = {"role": "assistant", "content": [{"type": "text", "text": "Red."}]}
        text = processor.apply_chat_template([*build_prompt(*names).messages, answer], tokenize=False)
        opened_images = [[open_image(images / name) for name in names]] if names else None
        expected = processor(text=text, images=opened_images, return_tensors="pt")
        prompt = build_prompt(*names) if names else Prompt.from_question("Colour?")
        assert encoder.encode([prompt], ["Red."])[0].tokens.tolist() == expected["input_ids"][0, :-1].tolist()
        inputs = encoder.image_inputs(names)
        assert inputs.keys() == expected.keys() - {"input_ids", "attention_mask"}
        assert all(torch.equal(inputs[name], expected[name]) for name in inputs)


def test_qwen_has_a_token_for_every_four_patches(qwen):
    image_token = qwen.tokenizer.convert_tokens_to_ids("<|image_pad|>")
    for width, height in SIZES:
        names = [f"{width}x{height}.png", "rotated.png"]
        [encoded] = qwen.encode(
            [build_prompt(*names, question="Is <|image_pad|> red?")], ["<|image_pad|> is."]
        )
        assert (encoded.tokens == image_token).sum() * 4 == len(qwen.image_inputs(names)["pixel_values"])


def test_an_image_that_the_processor_refuses_rejects_its_trace(qwen):
    assert qwen.encode([build_prompt("1000x2.png")], ["Red."])[0].reason == "unusable_image"


def test_a_text_model_refuses_images(smollm, images):
    with pytest.raises(StepsiftError, match="reads only text"):
        Encoder(smollm, images=images).encode([build_prompt("32x32.png")], ["Red."])


def test_a_rotated_image_is_upright(images):
    image = open_image(images / "rotated.png")
    assert (image.size, image.getpixel((0, 0)), image.getpixel((0, 49))) == (
        (20, 50),
        (0, 0, 255),
        (255, 0, 0),
    )


@pytest.mark.parametrize(
    ("mode", "pixel", "options", "expected"),
    [
        ("L", 100, {}, 100),
        ("I;16", 100 * 257, {}, 100),
        ("RGBA", (0, 0, 0, 0), {}, 255),
        ("LA", (0, 155), {}, 100),
        ("P", 0, {"transparency": 0}, 255),
    ],
)
def test_grayscale_and_transparent_images_look_as_in_a_viewer(tmp_path, mode, pixel, options, expected):
    Image.new(mode, (2, 2), pixel).save(tmp_path / "a.png", **options)
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (expected,) * 3


def save_multimodal_files(directory, model_type, template, image_processor):
    save_byte_tokenizer(directory, read_template(template))
    AutoConfig.for_model(model_type, vision_config={} if model_type == "gemma4" else None).save_pretrained(
        directory
    )
    (directory / "processor_config.json").write_text(json.dumps({"image_processor": image_processor}))


@pytest.mark.parametrize(
    ("model_type", "template", "image_processor_type"),
    [
        ("gemma4", "gemma4", "Gemma4ImageProcessor"),
        ("mistral3", "mistral_medium_3_5", "PixtralImageProcessor"),
        ("llama4", "llama3_2", "Llama4ImageProcessor"),
    ],
)
def test_a_multimodal_model_encodes_text_without_its_processor(
    tmp_path, monkeypatch, model_type, template, image_processor_type
):
    save_multimodal_files(tmp_path, model_type, template, {"image_processor_type": image_processor_type})
    monkeypatch.delattr("stepsift.tokenization.encoder.load_processor")
    encoder = Encoder(tmp_path)
    [encoded] = encoder.encode([Prompt.from_question("Colour?")], ["Red."])
    assert encoder.tokenizer.decode(encoded.tokens[encoded.n_prompt : -1]) == "Red."


def test_gemma4_takes_images_without_its_video_and_audio_components(tmp_path, images):
    save_multimodal_files(tmp_path, "gemma4", "gemma4", {"image_processor_type": "Gemma4ImageProcessor"})
    config_path = tmp_path / "tokenizer_config.json"
    tokens = {
        "image_token": "<|image|>",
        "boi_token": "<|image>",
        "eoi_token": "<image|>",
        "audio_token": "<|audio|>",
        "boa_token": "<|audio>",
        "eoa_token": "<audio|>",
    }
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"extra_special_tokens": tokens}))
    encoder = Encoder(tmp_path, images=images)
    text = encoder.tokenizer.decode(encoder.encode_prompt(build_prompt("32x32.png")))
    assert "<|image><|image|><|image|>" in text
    assert encoder.image_inputs(["32x32.png"])["pixel_values"].numel() > 0
