"""Vocabulary files in their makers' own formats."""

import json
from functools import cache
from importlib import resources

from tests.support.data import from_wheel

# The control tokens that Tekken files of version 11 and later list, at their ids. The rest are spare.
LATER_TEKKEN_SPECIALS = {
    **dict(enumerate(["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]"])),
    **dict(enumerate(["[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]"], 7)),
    **dict(enumerate(["[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"], 13)),
    19: "[TOOL_CONTENT]",
    **dict(enumerate(["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[MODEL_SETTINGS]", "[/MODEL_SETTINGS]"], 32)),
}


def real_tekken():
    """Version 3, as Mistral NeMo has it."""
    return resources.files("mistral_common").joinpath("data/tekken_240718.json").read_bytes()


@cache
def _first_tekken_ranks():
    whole = json.loads(real_tekken())
    return whole["config"], whole["vocab"][:3000]


def small_tekken(version):
    """The real file's first ranks, under another version and its control tokens."""
    config, vocab = _first_tekken_ranks()
    tekken = {"config": config | {"version": f"v{version}", "default_vocab_size": 3500}, "vocab": vocab}
    if version >= 11:
        names = [LATER_TEKKEN_SPECIALS.get(n, f"<SPECIAL_{n}>") for n in range(40)]
        tekken["special_tokens"] = [{"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(names)]
    if version >= 15:
        efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        tekken["model_settings_builder"] = {"reasoning_effort": efforts}
    return tekken


def llama_ranks(generation):
    return from_wheel("llama-models==0.3.0", f"llama_models/llama{generation}/tokenizer.model")
