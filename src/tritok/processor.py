"""The text side of a deployment, with no server: fields to a prompt, and ids to a reply."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tritok.contract.prompt import Prompt
from tritok.plugins import load_plugins
from tritok.postprocessing.reader import Postprocessor, Reader
from tritok.preprocessing.pipeline import Preprocessor
from tritok.preprocessing.request import known_fields
from tritok.repository.flags import settings_from_flags
from tritok.serving.offload.preparer import GuideChecker
from tritok.settings import Settings


class Processor:
    """Makes the prompts and reads the replies that a tritok server would, for an engine of your own.

    It needs neither Triton nor torch. `from_pretrained`, `prepare`, `reader` and `resume` are public; the rest is how
    tritok's own models and gateway reach the two halves.

    >>> processor = Processor.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    >>> prompt = processor.prepare(messages=[{"role": "user", "content": "Name a river."}])
    >>> reader = processor.reader(prompt)
    >>> reader.feed([504, 16642, 30, prompt.end_id]).text
    'The Nile.'
    """

    def __init__(self, settings: Settings, repository: Path | None = None, may_stay_idle: bool = False) -> None:
        self.plugins = load_plugins(settings.plugin)
        self.preprocessor = Preprocessor(settings, self.plugins, repository, may_stay_idle=may_stay_idle)
        self.postprocessor = Postprocessor(self.preprocessor.tokenizer.detokenizer, self.plugins)
        self.guide_checker = GuideChecker(self.preprocessor.checkpoint, settings)

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], **flags: Any) -> Processor:
        """Loads a checkpoint folder or a Hugging Face id, without its weights.

        `flags` are those of `tritok serve`, spelt as Python names. `plugin` may be one or a list, and
        `request_defaults` a dict. Raises `CheckpointError`, or `TritokError` for a flag or a plugin.

        >>> short = Processor.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", max_input_tokens=2)
        >>> short.prepare(text_input="one two three")
        Traceback (most recent call last):
        tritok.errors.RequestError: The prompt in text_input is too long: 3 tokens, over the limit of 2. ...
        """
        return cls(settings_from_flags({**flags, "model": model}))

    def prepare(self, **fields: Any) -> Prompt:
        """The prompt for one request. It takes any field of `/generate`, and the JSON ones as objects or strings.

        Raises `RequestError` where a server would answer 400.

        >>> processor = Processor.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> prompt = processor.prepare(text_input="The tide is")
        >>> prompt.input_ids
        array([[  504, 17662,   314]], dtype=int32)
        >>> prompt.end_id, prompt.pad_id, prompt.stop_ids
        (2, 2, [2])
        """
        row = {name: _as_python(value) for name, value in known_fields(fields).items()}
        [prompt] = self.preprocessor.prepare([row])
        self.guide_checker.check(prompt)
        return prompt

    def reader(self, prompt: Prompt) -> Reader:
        """A reader for one reply to `prompt`. It holds back what might become a stop string or half a character.

        >>> processor = Processor.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
        >>> reader = processor.reader(processor.prepare(text_input="Count:", stop_words=[" two three"]))
        >>> [reader.feed([token]).text for token in (582, 827, 1296)], reader.ended
        ([' one', '', ''], True)
        >>> reader.finish().finish_reason, reader.reply.text, reader.reply.tool_calls
        ('stop', ' one', [])
        """
        return self.postprocessor.reader(prompt.reply)

    def resume(self, prompt: Prompt, reader: Reader) -> Prompt | None:
        """The prompt for the rest of a reply that has ended at its `thinking_token_budget`. None for any other reply.

        `prompt` is the one from `prepare`. The new one adds the reasoning and its closing marker. Run the engine on
        it, and feed the same reader. A reply that is not resumed ends with the finish reason `length`.
        """
        if not reader.is_at_budget:
            return None
        reader.resume()
        return prompt.continued(reader.ids)


def _as_python(value: Any) -> Any:
    """A numpy or torch value as a number or a list."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return value
