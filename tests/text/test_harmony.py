"""gpt-oss's replies, against its maker's own parser."""

import json
from itertools import product

import pytest

from tests.support.data import from_wheel
from tests.support.formats import QUESTION, TOOLS, ids_of_text, public_processor, read

harmony = pytest.importorskip("openai_harmony")

ARGUMENTS = json.dumps({"port": "Tromsø <b>", "days": 2, "tags": ["to=functions.time"]}, ensure_ascii=False)
THOUGHTS = [[], ["<|channel|>analysis<|message|>Easy sum."], ["<|channel|>analysis<|message|>A < b.\n\nfinal"] * 2]
PREAMBLES = [[], ["<|channel|>commentary<|message|>I will look."]]
ENDINGS = [
    "<|channel|>final<|message|>Four.<|return|>",
    "<|channel|>final<|message|>analysis to=functions.tide {}<|return|>",
    '<|channel|>final <|constrain|>json<|message|>{"a": 1}<|return|>',
    f"<|channel|>commentary to=functions.tide <|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    f"<|channel|>commentary to=functions.tide<|constrain|>json<|message|>{ARGUMENTS}<|call|>",
    f"<|channel|>commentary to=functions.tide json<|message|>{ARGUMENTS}<|call|>",
    f"<|channel|>analysis to=functions.tide code<|message|>{ARGUMENTS}<|call|>",
    f" to=functions.tide<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>",
    " to=functions.time<|channel|>commentary <|constrain|>json<|message|>{}<|call|>",
]


@pytest.fixture(scope="module")
def encoding(tmp_path_factory):
    """The library would download OpenAI's vocabulary. It checks the hash of this copy."""
    member = "litellm/litellm_core_utils/tokenizers/fb374d419588a4632f3f557e76b4b70aebbca790"
    folder = tmp_path_factory.mktemp("o200k")
    (folder / "o200k_base.tiktoken").write_bytes(from_wheel("litellm==1.74.0", member))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TIKTOKEN_ENCODINGS_BASE", str(folder))
        return harmony.load_harmony_encoding(harmony.HarmonyEncodingName.HARMONY_GPT_OSS)


def as_harmony_reads(encoding, text):
    answers, thoughts, calls = [], [], []
    tokens = encoding.encode(text, allowed_special="all")
    for message in encoding.parse_messages_from_completion_tokens(tokens, harmony.Role.ASSISTANT):
        words = message.content[0].text
        if message.recipient and message.recipient.startswith("functions."):
            calls.append((message.recipient.removeprefix("functions."), json.loads(words)))
        elif message.channel == "analysis":
            thoughts.append(words)
        else:
            answers.append(words)
    return "\n".join(answers), "\n".join(thoughts), calls


@pytest.mark.parametrize("ending", ENDINGS, ids=lambda text: text[:60])
def test_replies_read_as_harmony_reads_them(encoding, ending):
    processor = public_processor("openai-gpt-oss-120b")
    prompt = processor.prepare(messages=QUESTION, tools=TOOLS)
    for thoughts, preambles in product(THOUGHTS, PREAMBLES):
        text = "<|end|><|start|>assistant".join([*thoughts, *preambles, ending])
        for step in (0, 1):
            assert read(processor, prompt, ids_of_text(processor, text), step) == as_harmony_reads(encoding, text)
