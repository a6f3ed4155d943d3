"""Checkpoints in which a chat template is all that matters: each byte is a token, and so is each control string."""

import json
import re
import tempfile
from functools import cache
from pathlib import Path

import tokenizers

from tests.support.data import make_folder, shared, user
from tritok import Processor
from tritok.checkpoint.tokenizer.token_bytes import byte_level_bytes

_SCRATCH = tempfile.TemporaryDirectory(prefix="tritok-formats-")
QUESTION = [user("How is the water?")]
VESSEL = {"type": "object", "properties": {"flag": {"type": "string"}, "draft": {"type": "number"}}}
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "code": {"type": "string"},
    "metric": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "opt": VESSEL,
}


def tool(name, properties, required=(), **more):
    described = {key: {"description": "A value.", **schema} for key, schema in properties.items()}
    parameters = {"type": "object", "properties": described, "required": list(required)}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters, **more}}


TOOLS = [tool("tide", PROPERTIES, ["port"]), tool("time", {})]


def make_byte_checkpoint(path, template, tokens, stops, **config):
    """`tokens` says of each control string whether it is special."""
    letters = {byte_level_bytes(letter)[0]: letter for letter in tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letters[byte]: byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_tokens([tokenizers.AddedToken(text, special=flag, normalized=False) for text, flag in tokens.items()])
    files = {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", **config},
        "generation_config.json": {"eos_token_id": [tokenizer.token_to_id(stop) for stop in stops]},
        "config.json": {"max_position_embeddings": 131072},
        "chat_template.jinja": template,
    }
    return make_folder(path, files)


def new_folder():
    return Path(tempfile.mkdtemp(dir=_SCRATCH.name))


@cache
def public_facts(name):
    return json.loads(shared(f"corpus/templates/{name}.json").read_text(encoding="utf-8"))


@cache
def public_checkpoint(name):
    """One of the public templates beside the checkout."""
    facts = public_facts(name)
    tokens = {token["content"]: token["special"] for token in facts["control_tokens"]}
    named = {key: facts[key] for key in ("bos_token", "eos_token") if facts[key]}
    template = shared(f"corpus/templates/{name}.jinja").read_bytes()
    return make_byte_checkpoint(new_folder(), template, tokens, facts["generation_eos"], **named)


@cache
def public_processor(name, **flags):
    return Processor.from_pretrained(public_checkpoint(name), **flags)


@cache
def public_replies():
    """Template -> what its model would write, each with the right reading."""
    replies = {}
    for row in map(json.loads, shared("corpus/replies.jsonl").read_text(encoding="utf-8").rstrip().split("\n")):
        replies.setdefault(row["template"], []).append(row)
    return replies


def chat_template(calls, thought="", answer="{{ m.content }}"):
    """A template in which `calls` writes the list `calls`, and `thought` writes `m.reasoning_content`."""
    return (
        "{% if tools %}<|turn|>system\n{{ tools | tojson }}<|over|>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}{{ '\\n' }}"
        "{% if m.role != 'assistant' %}{{ m.content }}{% else %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.content %}}{answer}{{% endif %}}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}"
        f"{calls}{{% endif %}}{{% endif %}}<|over|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant{{ '\\n' }}{% endif %}"
    ).replace("%}\n", "%}{{ '\\n' }}")


def own_checkpoint(template, **config):
    """Each `<|word|>` of the template is a special token."""
    tokens = dict.fromkeys(re.findall(r"<\|\w+\|>", template), True)
    return make_byte_checkpoint(new_folder(), template, tokens, ["<|over|>"], eos_token="<|over|>", **config)


def call_message(calls, content="", **more):
    made = [
        {"id": f"berth{n:04}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for n, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made, **more}


def text_of(processor, prompt):
    return processor.preprocessor.tokenizer.decode(prompt.input_ids[0].tolist())


def ids_of_text(processor, text):
    return processor.preprocessor.tokenizer.encode(text).tolist()


def written_turn(processor, message):
    """What the template writes for the assistant's message, with its stop token."""
    prompt = text_of(processor, processor.prepare(messages=QUESTION, tools=TOOLS))
    both = processor.prepare(messages=[*QUESTION, message], tools=TOOLS, add_generation_prompt=False)
    return text_of(processor, both).removeprefix(prompt)


def read(processor, prompt, ids, step=0):
    """The answer, the reasoning and the calls. `step` is how many ids are fed at a time."""
    reader = processor.reader(prompt)
    step = step or len(ids) or 1
    for start in range(0, len(ids), step):
        reader.feed(ids[start : start + step])
    reader.finish()
    reply = reader.reply
    calls = [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in reply.tool_calls]
    return reply.text, reply.reasoning, calls
