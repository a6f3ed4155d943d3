"""Families that take the generic path, against their transformers processors."""

import inspect
import os
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib.util import find_spec

import numpy as np
import pytest
import transformers as hf

from tests.media import generic_checks as checks
from tests.media.families import _without_video, assert_same
from tests.media.generic_checks import PROMPTS, A, B, reference
from tests.media.generic_families import BUILDERS, without_weights
from tests.media.samples import asking, noise
from tests.media.test_families import served
from tests.support.data import (
    ROOT,
    checkpoint,
    edited,
    ids_of,
    make_folder,
    prepare,
    preprocessor,
    shared,
    user,
    wheel_file,
)
from tritok import RequestError
from tritok.contract.media_tensor import is_media_name
from tritok.preprocessing.media.processor import join_items
from tritok.repository.deployment import resolve
from tritok.settings import Settings

every_family = pytest.mark.parametrize("name", BUILDERS)
CLIP = {"image_processor_type": "CLIPImageProcessor", "size": {"shortest_edge": 56}, "crop_size": 56}


@pytest.fixture(scope="module")
def generic(tmp_path_factory):
    return cache(lambda name: BUILDERS[name](tmp_path_factory.mktemp(name)))


@every_family
def test_prompts_and_replies_equal_transformers(generic, name):
    checks.check_prompts(generic(name))
    checks.check_reply(generic(name))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4", "llava_next"])
def test_a_batch_and_its_labels(generic, name):
    checks.check_batch(generic(name))


def test_mistral3_and_llama4_with_torchvision(tmp_path):
    """In a process of its own, since transformers looks for torchvision once."""
    # That process reads these, and cannot skip the test.
    shared("corpus/templates")
    paths = [*sys.path]
    if not find_spec("torchvision"):
        # PyPI's build is for CUDA, so its compiled operators cannot be registered. Processors use none of them.
        folder = tmp_path / "site"
        shutil.unpack_archive(wheel_file("torchvision==0.28.0"), folder, "zip")
        (folder / "torchvision/_meta_registrations.py").write_text("")
        paths.append(str(folder))
    command = [sys.executable, "-m", "tests.media.generic_checks", tmp_path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout.split()) == (0, ["mistral3", "llama4"]), result.stderr


def test_gemma3s_line_breaks_merge_with_the_templates(generic):
    model = generic("gemma3")
    inputs = served(model.folder, A, B, "x")
    pieces = model.processor.tokenizer.convert_ids_to_tokens(inputs["input_ids"][0])
    assert [piece for piece in pieces if "\n" in piece][:3] == ["\n" * 3, "\n" * 4, "\n" * 2]
    assert inputs["token_type_ids"][0].tolist() == [piece == "<image_soft_token>" for piece in pieces]


def test_qwen3_vl_takes_processor_options(generic):
    model, options = generic("qwen3_vl"), {"size": {"shortest_edge": 1024, "longest_edge": 4096}}
    found = served(model.folder, *PROMPTS[0], mm_processor_kwargs=options)
    assert_same(found, reference(model.processor, PROMPTS[0], **options))
    assert found["input_ids"].shape != served(model.folder, *PROMPTS[0])["input_ids"].shape


def assert_as_its_processor(folder, *prompts):
    processor = hf.AutoProcessor.from_pretrained(folder)
    for items in prompts:
        assert_same(served(folder, *items), reference(processor, items))


def test_a_family_that_has_no_row(tmp_path):
    folder = without_weights(tmp_path, "llava", "LlavaProcessor", CLIP, ["<image>"], patch_size=14)
    assert_as_its_processor(folder, *PROMPTS, ["a", noise(50, 3)])


def test_the_template_names_a_placeholder_that_no_config_does(tmp_path):
    """Aya Vision's config.json has the token that the placeholder expands to."""
    pixels = {"image_processor_type": "GotOcr2ImageProcessor", "size": {"height": 56, "width": 56}}
    specials = ["<|IMG_PATCH|>", "<image>", "<|START_OF_IMG|>", "<|END_OF_IMG|>"]
    folder = without_weights(tmp_path, "aya_vision", "AyaVisionProcessor", pixels, specials, "<image>", img_size=56)
    assert_as_its_processor(folder, *PROMPTS)


def test_a_processor_that_looks_for_the_tokens_round_its_placeholder(tmp_path):
    named = {f"image{role}_token": f"<|image{role}|>" for role in ("", "_start", "_end")}
    pixels = {"image_processor_type": "HunYuanVLImageProcessor", "min_pixels": 32 * 32, "max_pixels": 64 * 64}
    image = "<|image_start|><|image|><|image_end|>"
    folder = without_weights(tmp_path, "hunyuan_vl", "HunYuanVLProcessor", pixels, [*named.values()], image)
    make_folder(folder, edited(folder, "tokenizer_config.json", extra_special_tokens=named))
    assert_as_its_processor(folder, *PROMPTS)


def test_an_array_that_only_some_images_have():
    small, large = {"pixel_values": np.ones((1, 2))}, {"pixel_values": np.ones((1, 2)), "tiles": np.ones((4, 2))}
    arrays = join_items([[small, large], [large]], nested=False)
    assert {name: array.shape for name, array in arrays.items()} == {"pixel_values": (3, 2), "tiles": (8, 2)}


def test_a_family_that_is_right_only_for_one_image_takes_one(tmp_path):
    """LLaVA-OneVision tiles an image only when it is alone."""
    pixels = {
        "image_processor_type": "LlavaOnevisionImageProcessor",
        "size": {"height": 28, "width": 28},
        "image_grid_pinpoints": [[28, 56], [56, 56]],
    }
    names = ("llava_onevision", "LlavaOnevisionProcessor")
    folder = without_weights(tmp_path, *names, pixels, ["<image>", "<video>"], num_image_tokens=4)
    processor = _without_video(hf.LlavaOnevisionProcessor)(
        hf.AutoImageProcessor.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
        num_image_tokens=4,
        chat_template=(folder / "chat_template.jinja").read_text(),
    )
    assert_same(served(folder, *PROMPTS[0]), reference(processor, PROMPTS[0]))
    with pytest.raises(RequestError, match=r"2 images.*takes one"):
        prepare(folder, messages=asking(A, B))


@pytest.mark.parametrize(
    ("model_type", "name", "placeholder"), [("llama4", "Llama4", "<|image|>"), ("mistral3", "Pixtral", "[IMG]")]
)
def test_a_family_that_needs_torchvision_says_so(tmp_path, model_type, name, placeholder):
    if find_spec("torchvision"):
        pytest.skip("torchvision is installed")
    pixels = {"image_processor_type": f"{name}ImageProcessorFast"}
    folder = without_weights(tmp_path, model_type, f"{name}Processor", pixels, [placeholder])
    with pytest.raises(RequestError, match=r"checkpoint can take only text.*needs torchvision"):
        prepare(folder, messages=asking(A))
    assert ids_of(folder, messages=[user("Hi")])[0] == 1


def test_a_template_that_leaves_images_out_is_named(tmp_path):
    folder = without_weights(tmp_path, "llava", "LlavaProcessor", CLIP, ["<image>"], patch_size=14)
    with pytest.raises(RequestError, match=r"does not write one <image> for each image.*--chat-template"):
        prepare(folder, {"chat_template": "{{ messages[0].content[0].text }}"}, messages=asking("Hi", A))


def test_no_array_that_reaches_a_model_is_an_option_of_generate():
    options = [*hf.GenerationConfig().to_dict(), *inspect.signature(hf.GenerationMixin.generate).parameters]
    assert "max_new_tokens" in options and not list(filter(is_media_name, options))


def test_a_family_that_would_differ_is_refused(tmp_path):
    """Llama 3.2 Vision's mask says which image each later token sees, so no image alone can make it."""
    pixels = {"image_processor_type": "MllamaImageProcessor", "size": {"height": 28, "width": 28}}
    folder = without_weights(tmp_path, "mllama", "MllamaProcessor", pixels, ["<|image|>", "<|python_tag|>"])
    with pytest.raises(RequestError, match=r"mllama checkpoint can take only text.*cross_attention_mask.* differ"):
        prepare(folder, messages=asking(A))
    assert ids_of(folder, messages=[user("Hi")])[0] == 1


def test_a_language_model_beside_a_processors_files_takes_only_text(generic, tmp_path):
    folder = make_folder(tmp_path, {"config.json": {"model_type": "gemma3_text"}}, generic("gemma3").folder)
    with pytest.raises(RequestError, match="this model takes only text"):
        prepare(folder, messages=asking(A))


def test_qwen2_5_vls_first_name_for_its_image_processor(tmp_path):
    base = checkpoint("qwen2-vl")
    files = edited(base, "config.json", model_type="qwen2_5_vl")
    files |= edited(base, "preprocessor_config.json", image_processor_type="Qwen2_5_VLImageProcessor")
    found = served(make_folder(tmp_path, files, base), noise(56, 56))
    assert np.count_nonzero(found["input_ids"] == 151655) == 4
    expected = hf.AutoImageProcessor.from_pretrained(base)(noise(56, 56), return_tensors="np")
    assert_same({name: found[name] for name in expected}, dict(expected))


def test_a_processor_that_transformers_cannot_read_is_known_before_a_request(tmp_path):
    pixels = {"image_processor_type": "ForgottenImageProcessor"}
    folder = without_weights(tmp_path, "forgotten", "LlavaProcessor", pixels, ["<image>"])
    assert re.search("Unrecognized image processor.*config files", preprocessor(folder).encoder.media.refusal())


def test_a_refusal_is_a_warning_before_serving(tmp_path, caplog):
    folder = without_weights(tmp_path, "llava", "LlavaProcessor", CLIP, ["<image>"], "(image)", image_token="<lost>")
    resolve(Settings(model=str(folder), backend="echo"), serving=True)
    with pytest.raises(RequestError, match=r"only text.*tokenizer has no <lost>") as refusal:
        prepare(folder, messages=asking(A))
    assert f"warning: {refusal.value}" in caplog.messages
