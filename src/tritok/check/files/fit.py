"""Whether a tokenizer is the one that an engine was built for. Standard library only."""

from __future__ import annotations

import re
from collections.abc import Iterator

from tritok.check.findings import Finding, warning
from tritok.checkpoint.files import Folder
from tritok.checkpoint.locate import locate
from tritok.errors import TritokError
from tritok.repository.engine import Engine

# An engine's vocabulary is often padded, but not by this much.
_LEAST_SHARE = 0.75
# Rounding a checkpoint's own vocab_size up for the GPUs adds no more than this.
_MOST_PADDING = 1024
# Engines of these architectures wrap a model of any family.
_WRAPPERS = ("medusa", "eagle", "redrafter", "decoder", "encoder", "gpt")


def check_tokenizer_fits(engine: Engine, model: str, size: int) -> Iterator[Finding]:
    found = f"The tokenizer in {model} has {size} ids, and the vocabulary of {engine.path} has {engine.vocab_size}."
    fix = "Give the checkpoint that the engine was built from."
    if size > engine.vocab_size:
        fix += " If tokens were added to it, resize its embeddings and build the engine again."
        yield Finding("vocabulary-too-large", found, f"token ids below {engine.vocab_size}.", fix)
    elif architecture := _other_architecture(engine, model, size):
        found += f" The checkpoint is a {architecture}, and the engine a {engine.architecture}."
        yield Finding("wrong-tokenizer", found, "the engine's own tokenizer, or every id means other text.", fix)
    elif size < _LEAST_SHARE * engine.vocab_size:
        yield warning(
            "vocabulary-much-smaller", found, "the engine's own tokenizer, which this is unlikely to be.", fix
        )


def _other_architecture(engine: Engine, model: str, size: int) -> str:
    """The checkpoint's, if both that and its size differ from the engine's.

    Neither tells alone: Mistral is built as Llama, and fine-tunes grow their vocabularies.
    """
    if engine.vocab_size - size <= _MOST_PADDING:
        return ""
    try:
        folder = Folder(locate(model))
        rows = folder.model_value("padded_vocab_size", "vocab_size")
    except (ImportError, TritokError):
        return ""
    if isinstance(rows, int) and abs(engine.vocab_size - rows) <= _MOST_PADDING:
        return ""
    # A model that also takes images names its language model in a part of its own.
    parts = [folder.config, folder.config.get("text_config"), folder.config.get("llm_config")]
    names = []
    for part in parts:
        if isinstance(part, dict):
            if isinstance(part.get("architectures"), list):
                names += part["architectures"]
            names.append(part.get("model_type"))
    families = {_family(name): name for name in reversed(names) if isinstance(name, str) and _family(name)}
    built = _family(engine.architecture)
    if not families or not built or built in _WRAPPERS:
        return ""
    if any(family in built or built in family for family in families):
        return ""
    return str(next(name for name in names if name in families.values()))


def _family(architecture: str) -> str:
    """Qwen2ForCausalLM, QWenLMHeadModel and qwen2_vl are all qwen."""
    return re.split(r"For[A-Z]|LMHead|Model|[^A-Za-z]", architecture)[0].lower()
