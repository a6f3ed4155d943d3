"""Checkpoints of families that tritok knows only through their processors, with tiny random weights.

Qwen3-VL has its real vocabulary and files, and LLaVA-NeXT has Mistral 7B's vocabulary, as one of its releases does.
The others get a small vocabulary. All have public templates of their family.
"""

import json
import shutil

import tokenizers
import transformers as hf
from tokenizers import processors

from tests.media.families import _LAYERS, _TEXT, _byte_level, _copy, _saved, _template, _without_video
from tests.support.data import checkpoint, shared
from tests.support.vocabularies import small_tekken

_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
_QWEN_VISION = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32}


def _qwen3_processor(folder, template):
    return _without_video(hf.Qwen3VLProcessor)(
        hf.AutoImageProcessor.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder), chat_template=template
    )


def qwen3_vl(folder):
    _copy(checkpoint("qwen3-vl"), folder)
    processor = _qwen3_processor(folder, json.loads((folder / "chat_template.json").read_text())["chat_template"])
    config = hf.Qwen3VLConfig(
        text_config=_TEXT | {"vocab_size": 151_936, "head_dim": 16, "rope_parameters": _ROPE},
        vision_config=_QWEN_VISION | {"deepstack_visual_indexes": [0]},
    )
    return _saved(folder, processor, hf.Qwen3VLForConditionalGeneration, config)


def qwen3_5(folder):
    """For this `model_type`, AutoTokenizer finds no vocabulary in vocab.json and merges.txt."""
    markers = {f"{name}_token_id": f"<|{name}|>" for name in ("vision_start", "vision_end")}
    markers |= {f"{name}_token_id": f"<|{name}_pad|>" for name in ("image", "video")}
    core = _byte_level(["<|endoftext|>", "<|im_start|>", "<|im_end|>", *markers.values()])
    core.model.save(str(folder))
    added = {n: {"content": token.content, "special": True} for n, token in core.get_added_tokens_decoder().items()}
    declared = {"tokenizer_class": "Qwen2Tokenizer", "added_tokens_decoder": added}
    declared |= {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(declared))
    for name in ("chat_template.jinja", "preprocessor_config.json"):
        shutil.copyfile(shared(f"configs_only/qwen3.5/{name}"), folder / name)
    processor = _qwen3_processor(folder, (folder / "chat_template.jinja").read_text())
    text = {"head_dim": 64, "rope_parameters": _ROPE, "layer_types": ["full_attention"]}
    config = hf.Qwen3_5Config(
        text_config=_TEXT | text | {"vocab_size": core.get_vocab_size()},
        vision_config=_QWEN_VISION,
        **{key: core.token_to_id(token) for key, token in markers.items()},
    )
    return _saved(folder, processor, hf.Qwen3_5ForConditionalGeneration, config)


def _public_template(name):
    return shared(f"corpus/templates/{name}.jinja").read_text()


def _with_bos(core, bos):
    core.post_processor = processors.TemplateProcessing(f"{bos} $A", special_tokens=[(bos, core.token_to_id(bos))])
    return core


def _gemma_tokenizer(named, others):
    """As in the real vocabulary, runs of line breaks are tokens."""
    core = _with_bos(_byte_level(["<pad>", "<eos>", "<bos>", *others, *named.values()]), "<bos>")
    core.add_tokens([tokenizers.AddedToken("\n" * n, normalized=False) for n in range(1, 8)])
    ends = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"}
    return hf.TokenizersBackend(tokenizer_object=core, extra_special_tokens=named, **ends)


def gemma3(folder):
    real = shared("configs_only/gemma-3")
    named = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    tokenizer = _gemma_tokenizer(named, ["<start_of_turn>", "<end_of_turn>"])
    tokenizer.save_pretrained(folder)
    shutil.copyfile(real / "chat_template.json", folder / "chat_template.json")
    for name, smaller in (
        ("preprocessor_config.json", {"size": {"height": 28, "width": 28}}),
        ("processor_config.json", {"image_seq_length": 4}),
    ):
        (folder / name).write_text(json.dumps(json.loads((real / name).read_text()) | smaller))
    config = hf.Gemma3Config(
        text_config=_TEXT | {"vocab_size": len(tokenizer), "head_dim": 16},
        vision_config=_LAYERS | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
        **{f"{name}_index": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    )
    return _saved(folder, hf.Gemma3Processor.from_pretrained(folder), hf.Gemma3ForConditionalGeneration, config)


def gemma4(folder):
    real = shared("configs_only/gemma-4")
    declared = json.loads((real / "tokenizer_config.json").read_text())
    keys = ("image_token", "boi_token", "eoi_token", "audio_token", "boa_token", "eoa_token")
    named = {key: declared[key] for key in keys}
    tokenizer = _gemma_tokenizer(named, ["<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|video|>"])
    tokenizer.save_pretrained(folder)
    shutil.copyfile(real / "chat_template.jinja", folder / "chat_template.jinja")
    settings = json.loads((real / "processor_config.json").read_text())
    settings["image_processor"]["max_soft_tokens"] = 70
    (folder / "processor_config.json").write_text(json.dumps(settings))
    processor = _without_video(hf.Gemma4Processor)(
        hf.AutoFeatureExtractor.from_pretrained(folder),
        hf.AutoImageProcessor.from_pretrained(folder),
        tokenizer,
        None,
        chat_template=(real / "chat_template.jinja").read_text(),
    )
    heads = {"num_key_value_heads": 2, "head_dim": 16}
    config = hf.Gemma4Config(
        text_config=_TEXT | heads | {"vocab_size": len(tokenizer), "hidden_size_per_layer_input": 0},
        vision_config=_LAYERS | heads,
        image_token_id=tokenizer.image_token_id,
    )
    return _saved(folder, processor, hf.Gemma4ForConditionalGeneration, config)


def llava_next(folder):
    """A `▁` goes before every text, and the template leaves BOS to the processor."""
    core = tokenizers.Tokenizer.from_file(str(checkpoint("mistral-7b-instruct-v0.2/tokenizer.json")))
    core.add_special_tokens(["<image>"])
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<unk>")
    grids = [[28, 56], [56, 28], [56, 56], [28, 84]]
    pixels = hf.LlavaNextImageProcessor(size={"shortest_edge": 28}, crop_size=28, image_grid_pinpoints=grids)
    template = _public_template("trl_llava_next")
    processor = hf.LlavaNextProcessor(pixels, tokenizer, 14, "default", template, num_additional_image_tokens=1)
    processor.save_pretrained(folder)
    config = hf.LlavaNextConfig(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": len(tokenizer)},
        vision_config=_LAYERS | {"model_type": "clip_vision_model", "image_size": 28, "patch_size": 14},
        image_token_index=processor.image_token_id,
        image_grid_pinpoints=grids,
        vision_feature_layer=-1,
    )
    return _saved(folder, processor, hf.LlavaNextForConditionalGeneration, config)


def _small_tokenizer(specials, bos="<s>", eos="</s>"):
    core = _with_bos(_byte_level(["<pad>", bos, eos, *specials]), bos)
    return hf.TokenizersBackend(tokenizer_object=core, bos_token=bos, eos_token=eos, pad_token="<pad>")


def mistral3(folder):
    """Its processor needs torchvision. The tekken.json beside tokenizer.json would lead AutoTokenizer astray."""
    tokenizer = _small_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]", "[INST]", "[/INST]"])
    (folder / "tekken.json").write_text(json.dumps(small_tekken(13)))
    pixels = hf.PixtralImageProcessor(size={"longest_edge": 112}, patch_size=14)
    template = _public_template("mistralai-Ministral-3-14B-Reasoning-2512")
    processor = hf.PixtralProcessor(pixels, tokenizer, patch_size=14, spatial_merge_size=2, chat_template=template)
    processor.save_pretrained(folder)
    config = hf.Mistral3Config(
        text_config=_TEXT | {"model_type": "mistral", "vocab_size": len(tokenizer), "head_dim": 16},
        vision_config=_LAYERS | {"model_type": "pixtral", "image_size": 112, "patch_size": 14, "head_dim": 16},
        image_token_index=processor.image_token_id,
    )
    return _saved(folder, processor, hf.Mistral3ForConditionalGeneration, config)


def llama4(folder):
    """Its processor needs torchvision."""
    names = ["header_start", "header_end", "image", "patch", "image_start", "image_end"]
    names += ["tile_x_separator", "tile_y_separator"]
    tokenizer = _small_tokenizer([f"<|{name}|>" for name in names], "<|begin_of_text|>", "<|eot|>")
    pixels = hf.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=4)
    processor = hf.Llama4Processor(pixels, tokenizer, chat_template=_public_template("vllm_llama4_pythonic"))
    processor.save_pretrained(folder)
    text = {"vocab_size": len(tokenizer), "head_dim": 16, "intermediate_size_mlp": 32, "num_local_experts": 2}
    widths = {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    config = hf.Llama4Config(
        text_config=_TEXT | text,
        vision_config=_LAYERS | widths | {"image_size": 56, "patch_size": 14},
        image_token_index=tokenizer.convert_tokens_to_ids("<|patch|>"),
    )
    built = _saved(folder, processor, hf.Llama4ForConditionalGeneration, config)
    # The processor's pixels are bfloat16, so the weights must be.
    built.model.bfloat16().save_pretrained(folder)
    built.model = hf.Llama4ForConditionalGeneration.from_pretrained(folder)
    return built


def without_weights(folder, model_type, processor_class, pixels, specials, image="", **settings):
    """A processor's files alone, written without running it.

    config.json names the first of `specials`. The template writes that for an image, unless it is to write `image`.
    """
    tokenizer = _small_tokenizer(specials)
    tokenizer.save_pretrained(folder)
    template = _template("{{ bos_token }}", image or specials[0], "eos_token if m.role == 'assistant' else ' '")
    (folder / "chat_template.jinja").write_text(template)
    for name, config in (
        ("config.json", {"model_type": model_type, "vision_config": {}, "image_token_index": 3}),
        ("preprocessor_config.json", pixels),
        ("processor_config.json", {"processor_class": processor_class, **settings}),
    ):
        (folder / name).write_text(json.dumps(config))
    return folder


BUILDERS = {build.__name__: build for build in (qwen3_vl, qwen3_5, gemma3, gemma4, llava_next)}
