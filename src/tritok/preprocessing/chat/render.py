"""A conversation -> ids, through the checkpoint's chat template."""

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from tritok.checkpoint.modality import Modality
from tritok.checkpoint.template.chat_template import ChatTemplate, Message
from tritok.checkpoint.template.probe import TemplateForms, probe_forms
from tritok.checkpoint.template.turn_tokens import find_turn_opener
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.control_mask import ControlMask, Seams
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.values import refuse
from tritok.errors import RequestError, show
from tritok.formats.spec import CallForm
from tritok.preprocessing.chat.drops import DropCheck
from tritok.preprocessing.chat.layouts import with_metadata_calls
from tritok.preprocessing.chat.messages import INSTRUCTING_ROLES, POSITION, REASONING_KEYS, Conversation, append_text
from tritok.preprocessing.chat.steps import apply_steps
from tritok.settings import Settings

_ROLES = frozenset(("system", "developer", "user", "assistant", "tool"))
_CUT = "40718293650192837465"
_MOST_FRAGMENTS = 16


@dataclass(frozen=True)
class Rendered:
    """A prompt's text. Control strings from users are masked in it, and only `mask` knows them."""

    text: str
    mask: ControlMask


class TemplateChat:
    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Tokenizer,
        settings: Settings,
        modality: Modality | None = None,
        own_tokens: Collection[str] = (),
        call_forms: Sequence[CallForm] = (),
    ) -> None:
        """`own_tokens` are the control tokens that a system or assistant message may hold: the reply's markers."""
        # GLM-4 and others write the role's token again before a call, but it would also open a turn.
        self._own_tokens = frozenset(own_tokens) - {find_turn_opener(template, tokenizer)}
        self._modality = modality
        self._media_part = _media_part(template, modality) if modality else {}
        self._template = template
        self._tokenizer = tokenizer
        self._settings = settings
        self._forms = {tools: _with_call_form(probe_forms(template, tools), call_forms) for tools in (False, True)}
        source = template.text() + template.text(True)
        quoted = re.findall(r"""role['"]?\]?\s*[!=]=\s*['"](\w+)['"]""", source)
        self._roles = _ROLES.union(quoted, ["observation"] * self._forms[False].metadata_calls)
        controls = [text for text in tokenizer.added if tokenizer.control.fullmatch(text)]
        self._seams = Seams(controls, source)
        self._clean_strings: set[str] = set()
        self._drops = DropCheck(" ".join([source, *sorted(_ROLES)]), self._run)

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation as the template needs it, which is how the other methods take it."""
        for n, message in enumerate(conversation.messages):
            if message["role"] not in self._roles:
                refuse(f"messages[{n}].role", message["role"], f"one of {', '.join(sorted(self._roles))}")
        return apply_steps(
            conversation, self._forms[bool(conversation.tools or conversation.shown_tools)], self._settings
        )

    def encode(self, conversation: Conversation) -> Ids:
        return self.ids_of(self.render(conversation))

    def ids_of(self, rendered: Rendered) -> Ids:
        ids, prefix = self._tokenizer.encode(rendered.text, rendered.mask), self._tokenizer.prefix
        # Unlike a tokenizer, a processor adds the BOS that its template leaves out.
        if self._modality and prefix and tuple(ids[: len(prefix)]) != prefix:
            return np.concatenate([prefix, ids], dtype=np.int32)
        return ids

    def render(self, conversation: Conversation, check: bool = True) -> Rendered:
        """Each image or clip becomes one anchor. With `check`, a template that drops something is an error."""
        rendered = self._render(conversation, check)
        if rendered.mask.fragments:
            return self._without_completed_controls(conversation, rendered)
        return rendered

    def _without_completed_controls(self, conversation: Conversation, whole: Rendered) -> Rendered:
        """Splits the fragments that the template has completed to control strings, and nothing that it depends on."""
        length = len(whole.mask.reveal(whole.text))

        def split(fragments: Collection[str]) -> Rendered | None:
            with contextlib.suppress(RequestError):
                rendered = self._render(conversation, False, fragments)
                if len(rendered.mask.reveal(rendered.text)) == length:
                    return rendered
            return None

        fragments = whole.mask.fragments
        safe = split(fragments)
        if safe is None:
            # Some are words that the template reads, such as the key `type`.
            if len(fragments) > _MOST_FRAGMENTS:
                raise RequestError(
                    f"{len(fragments)} names or texts in this request could be parts of control tokens, which is too "
                    f"many to keep as text. One is {show(next(reversed(fragments)))}. Change them.",
                    "template",
                )
            safe = split({fragment for fragment in fragments if split([fragment])})
        control = self._tokenizer.control
        if safe is None or control.findall(safe.text) == control.findall(whole.text):
            return whole
        return safe

    def _render(self, conversation: Conversation, check: bool, to_split: Collection[str] = ()) -> Rendered:
        mask = self._tokenizer.control_mask()
        mask.find_seam, mask.find_cuts, mask.to_split = self._seams.find, self._seams.find_cuts, to_split
        mask.clean = self._clean_strings
        forms = self._forms[bool(conversation.tools)]
        messages = conversation.messages
        if self._modality:
            messages = self._place_media(messages, forms)
        messages = [
            self._masked(message, forms, mask, conversation.continue_final and n == len(messages) - 1)
            for n, message in enumerate(messages)
        ]
        adapted = replace(
            conversation,
            messages=messages,
            tools=mask.hide_all(conversation.tools),
            variables=mask.hide_all(conversation.variables),
        )
        if conversation.continue_final:
            # The space shows whether the template trims a message's end.
            messages[-1] = {**messages[-1], "content": append_text(messages[-1]["content"], _CUT + " ")}
        text = self._run(adapted, forms)
        if check:
            self._drops.check(adapted, forms, text, [message[POSITION] for message in conversation.messages])
        if conversation.continue_final:
            text, found, after = text.rpartition(_CUT)
            if not found:
                raise RequestError(
                    "The chat template leaves out the last message, so it cannot be continued.", "template"
                )
            text = text if after.startswith(" ") else text.rstrip()
        return Rendered(text, mask)

    def _run(self, conversation: Conversation, forms: TemplateForms) -> str:
        messages = conversation.messages
        if forms.metadata_calls:
            # Only the older of these templates want the tools on a message.
            on_message = conversation.tools * (not forms.shows_tools)
            messages = with_metadata_calls(Conversation(messages, on_message))
        elif forms.empty_content is None:
            messages = [{**m, "content": m["content"] or None} if "tool_calls" in m else m for m in messages]
        return self._template.render(
            messages,
            conversation.tools or None,
            conversation.add_generation_prompt,
            conversation.variables,
            self._settings.max_template_bytes,
            self._settings.max_template_seconds,
        )

    def _place_media(self, messages: list[Message], forms: TemplateForms) -> list[Message]:
        """Swaps each source for the part that the template knows or, if it takes only strings, for a `marker`."""
        modality, numbers = self._modality, count(1)
        assert modality

        def place(part: Message) -> Message:
            if "source" not in part:
                return part
            if forms.part_content:
                return self._media_part
            return {"marker": modality.marker.format(anchor=modality.anchor, n=next(numbers))}

        return [m if isinstance(m["content"], str) else {**m, "content": [*map(place, m["content"])]} for m in messages]

    def _masked(self, message: Message, forms: TemplateForms, mask: ControlMask, is_continued: bool) -> Message:
        """Masks a message's control strings, so that it can neither open nor close a turn."""
        role, content = message["role"], message["content"]
        keep: Collection[str] = ()
        if role == "assistant" or role in INSTRUCTING_ROLES:
            keep = self._own_tokens
        if isinstance(content, str) and not forms.string_content:
            content = [{"type": "text", "text": content}]
        trusted = is_trusted(role, is_continued, self._settings)
        if not trusted:
            content = _masked_content(content, mask, keep)
        if isinstance(content, list) and not forms.part_content:
            content = "".join(part.get("marker") or part["text"] for part in content)
        masked = {"role": role, "content": content}
        for key, value in message.items():
            if key in ("role", "content", POSITION):
                continue
            if key not in REASONING_KEYS:
                value = mask.hide_all(value)
            elif not trusted:
                value = mask.hide(value, keep)
            masked[mask.hide_all(key)] = value
        return masked


def _with_call_form(forms: TemplateForms, call_forms: Sequence[CallForm]) -> TemplateForms:
    """Some templates ask for calls in a form that they cannot write themselves."""
    if forms.shows_calls or forms.metadata_calls or not call_forms or call_forms[0].syntax not in ("json", "python"):
        return forms
    return replace(forms, calls_in_content=call_forms[0])


def is_trusted(role: str, is_continued: bool, settings: Settings) -> bool:
    """Whether the operator has chosen to read every control string in such a message as a token."""
    if role == "assistant":
        return settings.trust_assistant_turns or (is_continued and settings.trust_system_messages)
    return role in INSTRUCTING_ROLES and settings.trust_system_messages


def _masked_content(content: str | list[Message], mask: ControlMask, keep: Collection[str]) -> str | list[Message]:
    if isinstance(content, str):
        return mask.hide(content, keep)
    places = [(n, key) for n, part in enumerate(content) for key in ("text", "thinking", "name") if key in part]
    masked = list(content)
    for (n, key), text in zip(places, mask.hide_pieces([content[n][key] for n, key in places], keep), strict=True):
        masked[n] = masked[n] | {key: text}
    return masked


def _media_part(template: ChatTemplate, modality: Modality) -> Message:
    """Templates know media by the part's type or by one of its keys, in transformers' spelling or in OpenAI's."""
    kind = modality.kind
    parts = [
        {"type": name, kind: kind, f"{kind}_url": {"url": kind}} for name in (kind, f"{kind}_url", f"input_{kind}")
    ]
    for part in parts:
        with contextlib.suppress(RequestError):
            if modality.anchor in template.render([{"role": "user", "content": [part]}]):
                return part
    return parts[0]
