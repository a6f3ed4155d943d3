"""Follows the guide of a prompt with the library that each engine uses."""

import json
from functools import cache
from types import SimpleNamespace

import pytest

from tests.support.formats import ids_of_text
from tritok import Processor
from tritok.preprocessing.guides.plan import GuidePlanner

# The transformers backend; TensorRT-LLM with structural tags; and TensorRT-LLM without them.
ENGINES = ("llguidance", "tags", "ebnf")


@cache
def processor_for(folder, engine):
    if engine == "llguidance":
        return Processor.from_pretrained(folder, backend="transformers")
    processor = Processor.from_pretrained(folder, backend="echo")
    own = processor.preprocessor
    own.guides = GuidePlanner(own.reply_format, own.tokenizer, own.settings, structural_tags=engine == "tags")
    return processor


@cache
def _llguidance(processor):
    pytest.importorskip("llguidance")
    pytest.importorskip("torch")
    from tritok.engines.hf.logits import Guides

    own = processor.preprocessor
    return Guides(own.checkpoint.folder.path, own.tokenizer.size, trust_remote_code=False)


@cache
def _xgrammar(processor):
    """As on TensorRT-LLM, a special token has no text."""
    xgrammar = pytest.importorskip("xgrammar")
    checkpoint = processor.preprocessor.checkpoint
    table = checkpoint.tokenizer.detokenizer
    pieces = [b"" if token in table.special else table[token] for token in range(checkpoint.tokenizer.size)]
    return xgrammar.GrammarCompiler(
        xgrammar.TokenizerInfo(pieces, stop_token_ids=[checkpoint.ids.end.value]), max_threads=1
    )


def _acceptor(processor, prompt):
    """A function that takes the next token if the guide allows it, and says whether it does."""
    if processor.preprocessor.settings.backend == "transformers":
        job = SimpleNamespace(options=prompt.options, beam_width=1, end_id=prompt.end_id)
        matcher = _llguidance(processor).matcher(job)
        return lambda token: bool(matcher.compute_logit_bias()[token]) and matcher.consume_token(token)
    compiler = _xgrammar(processor)
    import xgrammar

    kind, guide = prompt.options["guided_decoding_guide_type"], prompt.options.get("guided_decoding_guide")
    if kind == "json":
        kind, guide = "json_schema", json.dumps({"type": "object", "additionalProperties": True})
    compiled = getattr(compiler, "compile_" + kind.removeprefix("ebnf_"))(guide)
    return xgrammar.GrammarMatcher(compiled).accept_token


def followed(processor, prompt, text):
    """The ids of as much of `text` as the guide allows, and then the end id if it allows that."""
    accepts, ids = _acceptor(processor, prompt), []
    for token in ids_of_text(processor, text):
        if token in prompt.stop_ids or not accepts(token):
            break
        ids.append(token)
    if accepts(prompt.end_id):
        ids.append(prompt.end_id)
    return ids


def allows(processor, prompt, text):
    return followed(processor, prompt, text) == [*ids_of_text(processor, text), prompt.end_id]
