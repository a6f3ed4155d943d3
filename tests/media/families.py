"""For each family, a checkpoint with tiny random weights, and the transformers processor to compare with.

The Qwen families and SmolVLM have their real vocabularies. The others get small ones of the same construction.
"""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers as hf
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.support.data import checkpoint, from_hub

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_WORDS = ["What is this? Describe it, and compare them. caption fr", "A red square. User: Assistant: Picture 1 2 3"]
_LAYERS = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
# Large weights, so that a reply depends on its positions and its pixels.
_TEXT = _LAYERS | {"num_key_value_heads": 2, "initializer_range": 0.5}


@dataclass
class Family:
    folder: Path
    processor: Any
    model: Any

    def reference(self, *items, **options):
        """The processor's output for one user message of strings and images, or of strings and clips."""
        return self.batch([items], **options)

    def batch(self, prompts, **options):
        processor, texts = self.processor, []
        kind = "audio" if hasattr(processor, "feature_extractor") else "image"
        media = [[item for item in items if not isinstance(item, str)] for items in prompts]
        for items in prompts:
            if processor.chat_template:
                parts = [{"type": "text", "text": i} if isinstance(i, str) else {"type": kind} for i in items]
                messages = [{"role": "user", "content": parts}]
                texts.append(processor.apply_chat_template(messages, add_generation_prompt=True))
            else:
                texts.append("".join(item for item in items if isinstance(item, str)))
        if any(media) and kind == "audio":
            options |= {"audio": [clip for row in media for clip in row], "sampling_rate": 16_000}
        elif any(media):
            nested = isinstance(processor, (hf.Idefics3Processor, hf.PaliGemmaProcessor))
            options["images"] = media if nested else [image for row in media for image in row]
        output = processor(text=texts, padding=True, padding_side="left", return_tensors="pt", **options)
        return {name: value for name, value in output.items() if name != "labels"}

    def reply(self, inputs, tokens):
        with torch.inference_mode():
            ids = self.model.generate(**inputs, max_new_tokens=tokens, do_sample=False, eos_token_id=None)
        return ids[0, inputs["input_ids"].shape[1] :].tolist()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_array_equal(np.asarray(found[name]), np.asarray(array), err_msg=name, strict=True)


def _without_video(named):
    class Still(named):
        def check_argument_for_proper_class(self, *_):
            pass

    return Still


def _saved(folder, processor, model_class, config):
    torch.manual_seed(0)
    model = model_class(config).eval()
    model.save_pretrained(folder)
    return Family(folder, processor, model)


def _copy(source, folder):
    for file in source.iterdir():
        if file.suffix in (".json", ".txt") and file.name not in ("config.json", "generation_config.json"):
            shutil.copyfile(file, folder / file.name)


def _qwen_vl(folder, processor_class, model_class, vision):
    _copy(checkpoint("qwen2-vl"), folder)
    processor = _without_video(processor_class)(
        hf.AutoImageProcessor.from_pretrained(folder),
        hf.AutoTokenizer.from_pretrained(folder),
        chat_template=json.loads((folder / "chat_template.json").read_text())["chat_template"],
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = model_class.config_class(
        text_config=_TEXT | {"vocab_size": 151_936, "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 32, "initializer_range": 0.5} | vision,
    )
    return _saved(folder, processor, model_class, config)


def qwen2_vl(folder):
    return _qwen_vl(folder, hf.Qwen2VLProcessor, hf.Qwen2VLForConditionalGeneration, {"embed_dim": 32})


def qwen2_5_vl(folder):
    vision = {"out_hidden_size": 32, "intermediate_size": 32, "fullatt_block_indexes": [0]}
    return _qwen_vl(folder, hf.Qwen2_5_VLProcessor, hf.Qwen2_5_VLForConditionalGeneration, vision)


def qwen2_audio(folder):
    _copy(checkpoint("qwen2-audio"), folder)
    config = hf.Qwen2AudioConfig(
        text_config=_TEXT | {"model_type": "qwen2", "vocab_size": 156_032},
        audio_config={"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16},
    )
    return _saved(folder, hf.Qwen2AudioProcessor.from_pretrained(folder), hf.Qwen2AudioForConditionalGeneration, config)


def smolvlm(folder):
    _copy(from_hub(SMOLVLM), folder)
    settings = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"size": {"longest_edge": 1024}}))
    config = hf.Idefics3Config(
        text_config=_TEXT | {"model_type": "llama", "vocab_size": 49_280},
        vision_config=_LAYERS | {"image_size": 512, "patch_size": 16},
        scale_factor=4,
        image_token_id=49_190,
        pad_token_id=2,
    )
    return _saved(folder, hf.Idefics3Processor.from_pretrained(folder), hf.Idefics3ForConditionalGeneration, config)


def _byte_level(specials):
    core = tokenizers.Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(_WORDS, trainers.BpeTrainer(special_tokens=specials, initial_alphabet=alphabet))
    return core


def _paligemma(folder, text_model):
    core = _byte_level(["<pad>", "<eos>", "<bos>"])
    core.post_processor = processors.TemplateProcessing("<bos> $A", "<bos> $A $B:1", [("<bos>", 2)])
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, bos_token="<bos>", eos_token="<eos>", pad_token="<pad>")
    pixels = hf.SiglipImageProcessorPil(size={"height": 28, "width": 28})
    pixels.image_seq_length = 4
    processor = hf.PaliGemmaProcessor(pixels, tokenizer)
    processor.save_pretrained(folder)
    config = hf.PaliGemmaConfig(
        text_config=_TEXT | {"model_type": text_model, "vocab_size": len(tokenizer), "head_dim": 16},
        vision_config=_LAYERS | {"image_size": 28, "patch_size": 14},
        image_token_index=processor.image_token_id,
        projection_dim=32,
        hidden_size=32,
    )
    return _saved(folder, processor, hf.PaliGemmaForConditionalGeneration, config)


def paligemma(folder):
    return _paligemma(folder, "gemma")


def paligemma2(folder):
    return _paligemma(folder, "gemma2")


def fuyu(folder):
    """As in the real vocabulary, the grid's tokens are ordinary pieces, and a `▁` goes before every text."""
    pieces = ["<unk>", "<s>", "|ENDOFTEXT|", "|SPEAKER|", "|NEWLINE|", "<0x04>", "▁", "▁What", "▁is", "▁red", "\n"]
    core = tokenizers.Tokenizer(models.Unigram([(p, -1.0) for p in [*pieces, *map(chr, range(33, 127))]], 0))
    core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    core.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    core.post_processor = processors.TemplateProcessing("|ENDOFTEXT| $A", special_tokens=[("|ENDOFTEXT|", 2)])
    ends = {"bos_token": "|ENDOFTEXT|", "eos_token": "|ENDOFTEXT|", "unk_token": "<unk>"}
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, **ends)
    processor = hf.FuyuProcessor(hf.FuyuImageProcessorPil(size={"height": 120, "width": 180}), tokenizer)
    processor.save_pretrained(folder)

    # Without torchvision, the processor's own cutting fails on the tensor that it is given. This is independent of it.
    def patches(image, patch_size):
        squares = image.unfold(2, 30, 30).unfold(3, 30, 30)
        return squares.permute(0, 2, 3, 4, 5, 1).reshape(1, -1, 3 * 30 * 30)

    processor.image_processor.patchify_image = patches
    shape = _LAYERS | {"vocab_size": len(tokenizer), "eos_token_id": 2}
    config = hf.FuyuConfig(text_config=shape | {"model_type": "persimmon"}, image_token_id=3, **shape)
    return _saved(folder, processor, hf.FuyuForCausalLM, config)


def _template(opening, image, turn_end):
    return (
        opening + "{% for m in messages %}{{ m.role | capitalize }}: {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for p in m.content %}{{ p.text if p.type == 'text' else '" + image + "' }}{% endfor %}{% endif %}"
        "{{ " + turn_end + " }}{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}"
    )


def emu3(folder):
    """As in the real checkpoint, neither the tokenizer nor the template writes BOS or closes a turn."""
    named = {
        "image_token": "<image>",
        "boi_token": "<|image start|>",
        "eoi_token": "<|image end|>",
        "image_wrapper_token": "<|image token|>",
        "eof_token": "<|extra_201|>",
    }
    visual = [f"<|visual token {n:06}|>" for n in range(8)]
    core = _byte_level(["<|endoftext|>", "<|extra_203|>", "<|extra_204|>", "<|extra_200|>", *named.values(), *visual])
    ends = {"pad_token": "<|endoftext|>", "bos_token": "<|extra_203|>", "eos_token": "<|extra_204|>"}
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, extra_special_tokens=named, **ends)
    pixels = hf.Emu3ImageProcessor(min_pixels=32 * 32, max_pixels=64 * 64)
    processor = hf.Emu3Processor(pixels, tokenizer, chat_template=_template("", "<image>", "' '"))
    processor.save_pretrained(folder)
    config = hf.Emu3Config(
        text_config=_TEXT | {"vocab_size": len(tokenizer), "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
        vq_config={"codebook_size": 8, "base_channels": 32, "channel_multiplier": [1] * 4, "num_res_blocks": 1}
        | {"hidden_size": 32, "attn_resolutions": []},
        vocabulary_map=tokenizer.get_vocab(),
    )
    return _saved(folder, processor, hf.Emu3ForConditionalGeneration, config)


def ernie(folder):
    named = {
        f"{kind}{role}_token": f"<|{kind.upper()}{role.upper() or '_PLACEHOLDER'}|>"
        for kind in ("image", "video")
        for role in ("", "_start", "_end")
    }
    core = _byte_level(["<unk>", "<|begin_of_sentence|>", "<|end_of_sentence|>", *named.values()])
    ends = {"pad_token": "<unk>", "eos_token": "<|end_of_sentence|>"}
    tokenizer = hf.TokenizersBackend(tokenizer_object=core, extra_special_tokens=named, **ends)
    template = _template(
        "<|begin_of_sentence|>",
        "<|IMAGE_START|><|IMAGE_PLACEHOLDER|><|IMAGE_END|>",
        "eos_token if m.role == 'assistant' else '\\n'",
    )
    pixels = hf.Ernie4_5_VLMoeImageProcessorPil()
    processor = _without_video(hf.Ernie4_5_VLMoeProcessor)(pixels, tokenizer, chat_template=template)
    pixels.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
    experts = {"moe_intermediate_size": [8, 8], "moe_num_experts": 2, "moe_k": 1, "mlp_layer_types": ["sparse"]}
    config = hf.Ernie4_5_VLMoeConfig(
        text_config=_TEXT | experts | {"vocab_size": len(tokenizer), "rope_parameters": rope},
        vision_config={"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in named.items()},
    )
    return _saved(folder, processor, hf.Ernie4_5_VLMoeForConditionalGeneration, config)


BUILDERS = {
    build.__name__: build
    for build in (qwen2_vl, qwen2_5_vl, qwen2_audio, smolvlm, paligemma, paligemma2, fuyu, emu3, ernie)
}
