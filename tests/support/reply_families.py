"""The checks behind the table in docs/tools.md. To write it: python -m tests.support.reply_families"""

import json
from dataclasses import replace
from functools import cache

from tests.support.data import ROOT, checkpoint
from tests.support.formats import ids_of_text, public_processor, public_replies, read
from tritok import Processor
from tritok.checkpoint.reply_format import find_format
from tritok.preprocessing.pipeline import ReplyPlanner

PAGE = ROOT / "docs/tools.md"
# A public template for each way of writing replies.
FAMILIES = {
    "Cohere Command R7B": "CohereForAI-c4ai-command-r7b-12-2024-tool_use",
    "DeepSeek V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek V4": "deepseek-ai-DeepSeek-V4-Flash-0731",
    "Devstral": "unsloth-mistral-Devstral-Small-2507",
    "Functionary 3.1": "meetkai-functionary-medium-v3.1",
    "Functionary 3.2": "meetkai-functionary-medium-v3.2",
    "Gemma 4": "google-gemma-4-31B-it",
    "GLM-4.6": "GLM-4.6",
    "GLM-4.7": "GLM-4.7-Flash",
    "gpt-oss": "openai-gpt-oss-120b",
    "Granite 3 (vLLM's template)": "vllm_granite",
    "Granite 4": "hf_granite-4.0-350m",
    "Inkling": "thinkingmachines-Inkling",
    "Kimi K2": "moonshotai-Kimi-K2",
    "Kimi K3": "Kimi-K3",
    "LFM2.5": "LFM2.5-8B-A1B",
    "Llama 3.1": "meta-llama-Llama-3.1-8B-Instruct",
    "Llama 4 (vLLM's JSON template)": "vllm_llama4_json",
    "Llama 4 (vLLM's Python template)": "vllm_llama4_pythonic",
    "MiniMax-M2": "MiniMax-M2",
    "MiniMax-M3": "MiniMax-M3",
    "Ministral 3 Reasoning": "mistralai-Ministral-3-14B-Reasoning-2512",
    "Mistral Nemo": "mistralai-Mistral-Nemo-Instruct-2407",
    "Mistral Small 3.2": "Mistral-Small-3.2-24B-Instruct-2506",
    "Muse": "muse-spark",
    "Nemotron 3": "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "Nemotron Nano 2": "NVIDIA-Nemotron-Nano-v2",
    "Phi-4 mini (vLLM's template)": "vllm_phi4_mini",
    "Qwen2.5": "Qwen-Qwen2.5-7B-Instruct",
    "Qwen3": "Qwen-Qwen3-0.6B",
    "Qwen3-Coder": "Qwen3-Coder",
    "Qwen3.5": "Qwen3.5-4B",
    "Seed-OSS": "ByteDance-Seed-OSS",
    "SmolLM3": "hf_SmolLM3-3B",
    "Solar Open": "upstage-Solar-Open-100B",
    "xLAM (vLLM's template)": "vllm_xlam_qwen",
}
REAL_VOCABULARIES = {"Qwen2.5": "qwen2.5-instruct", "Qwen3": "qwen3"}


@cache
def processor_of(family):
    if family in REAL_VOCABULARIES:
        return Processor.from_pretrained(checkpoint(REAL_VOCABULARIES[family]))
    return public_processor(FAMILIES[family])


def exchanges(family):
    """Each reply's prompt, its ids, and its right reading."""
    processor = processor_of(family)
    for row in public_replies()[FAMILIES[family]]:
        fields = {key: row[key] for key in ("messages", "tools", "chat_template_kwargs") if row[key]}
        calls = [(call["name"], call["arguments"]) for call in row["calls"]]
        ids = ids_of_text(processor, row["output"] + row["end"])
        yield processor.prepare(**fields), ids, (row["content"], row["reasoning"], calls)


def reads_right(processor, prompt, ids, right, step=0):
    answer, reasoning, calls = read(processor, prompt, ids, step)
    return json.dumps([answer.strip(), reasoning.strip(), calls], sort_keys=True) == json.dumps(right, sort_keys=True)


def is_derived(family):
    """Whether all its replies are still read right when tritok knows no format of calls."""
    processor = processor_of(family)
    own = processor.preprocessor
    derived = find_format(own.checkpoint, own.settings, known={})
    planner, own.replies = own.replies, ReplyPlanner(derived, own.tokenizer, own.settings)
    try:
        return all(reads_right(processor, *exchange) for exchange in exchanges(family))
    finally:
        own.replies = planner


def cut_readings(processor, prompt, ids, step):
    """The calls that are read where the reply stops early: at the token limit, and with no reason given."""
    for length in range(1, len(ids) - 1, step):
        yield read(processor, prompt, ids[:length])[2]
        yield read(processor, replace(prompt, reply=replace(prompt.reply, max_tokens=length)), ids)[2]


def table():
    lines = [
        "| Family | Calls | Arguments | Reasoning | Read right | With no known format | Vocabulary |",
        "|---|---|---|---|---|---|---|",
    ]
    for family in FAMILIES:
        processor = processor_of(family)
        found = processor.preprocessor.reply_format
        results = [reads_right(processor, *exchange) for exchange in exchanges(family)]
        opener = "".join(f"`{text}`".replace("|", r"\|") for text in found.format.reasoning_open[:1])
        cells = (
            family,
            f"`{found.call_format}`",
            found.format.calls[0].syntax,
            opener,
            f"{sum(results)} of {len(results)}",
            "all" if is_derived(family) else "not all",
            "its own" if family in REAL_VOCABULARIES else "bytes",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def page():
    return PAGE.read_text(encoding="utf-8").partition("| Family | Calls |")[0] + table()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
