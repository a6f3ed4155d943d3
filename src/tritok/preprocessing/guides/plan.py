"""Fits a request's guide, forced call or strict tools to the model's format and to what the engine's guides can do."""

import contextlib
import json
from dataclasses import dataclass, field, replace

from tritok.checkpoint.reply_format import FoundFormat
from tritok.checkpoint.template.chat_template import Message
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.control_mask import any_of
from tritok.errors import RequestError
from tritok.formats.spec import PLAIN_JSON, CallForm, filled
from tritok.preprocessing.chat.messages import Conversation, text_of
from tritok.preprocessing.guides import shapes
from tritok.preprocessing.guides.calls import calls_shape, list_schema, object_schema, opener_of
from tritok.preprocessing.guides.ebnf import as_ebnf
from tritok.preprocessing.guides.requested import Guide, requested_guide
from tritok.preprocessing.guides.shapes import NoGrammarError, Schema, Shape
from tritok.preprocessing.guides.tool_choice import allowed_tools, forces_a_call, schemas_of, strict_schemas
from tritok.preprocessing.request import Request
from tritok.settings import Settings
from tritok.support.work_budget import before_slow_work

# What models write before a call.
_GAPS = ("", " ", "\n", "\n\n")


@dataclass(frozen=True)
class PromptEnd:
    # As `ReplyPlan.reasoning_start`.
    reasoning_start: str = ""
    # The prompt ends in the template's own opening of a turn.
    starts_turn: bool = False
    tail: str = ""

    def without_overlap(self, text: str) -> str:
        """What is left of `text`, where the prompt ends in a beginning of it."""
        return text[max(n for n in range(len(text) + 1) if self.tail.endswith(text[:n])) :]


def find_prompt_end(found: FoundFormat, conversation: Conversation | None, tail: str) -> PromptEnd:
    """`tail` is the text of the prompt's last ids."""
    starts_turn = conversation is not None and conversation.add_generation_prompt
    return PromptEnd(_reasoning_start(found, conversation, tail.rstrip()), starts_turn, tail)


def _reasoning_start(found: FoundFormat, conversation: Conversation | None, tail: str) -> str:
    written = found.format
    if not written.reasoning_open:
        return ""
    closers = tuple(closer.strip() for closer in written.reasoning_close)
    if conversation and conversation.continue_final:
        said = text_of(conversation.messages[-1]["content"])
        for opener in written.reasoning_open:
            _, opened, thought = said.rpartition(opener.strip())
            if opened and not any(closer in thought for closer in closers):
                if thought.strip():
                    return "midway"
                return "open"
    if written.opens_reasoning(tail):
        return "open"
    if found.before_answer.strip() and tail.endswith(found.before_answer.strip()):
        return ""
    for closer in closers:
        # Where reasoning is a message of its own, its closer may also be what comes before any turn.
        is_header = found.samples.header.rstrip().endswith(closer) and not closer.startswith(("</", "[/"))
        if tail.endswith(closer) and not is_header:
            return ""
    return "possible"


@dataclass(frozen=True)
class GuidePlan:
    guide: Guide = field(default_factory=Guide)
    # The guide holds all of the reply, but for any reasoning that it waits for.
    holds_reply: bool = False
    waits: bool = False
    # The form of the calls that it allows.
    form: CallForm | None = None
    # Text that the prompt writes for the model, and the end of that text which is the start of a call.
    prefill: str = ""
    opening: str = ""
    # Tool -> the schema that a call must fit, whether or not the guide sees to that.
    strict_schemas: dict[str, Schema] = field(default_factory=dict)


_UNGUIDED = GuidePlan()


class GuidePlanner:
    def __init__(self, found: FoundFormat, tokenizer: Tokenizer, settings: Settings, structural_tags: bool) -> None:
        """`structural_tags` says whether the engine takes those. Any engine that has guides takes EBNF."""
        self._found, self._settings = found, settings
        self._is_full = is_full = settings.backend_row.has_full_guides
        self._structural_tags = structural_tags or is_full
        # The tokens that a guide cannot choose.
        self._barred = any_of(text for text, token in tokenizer.added.items() if token.special and not is_full)
        self._form = next(iter(found.format.calls), None)

    def plan(self, request: Request, tools: list[Message], end: PromptEnd) -> GuidePlan:
        asked = requested_guide(request, self._settings)
        if not asked and not tools and request.tool_choice is None:
            return _UNGUIDED
        strict = strict_schemas(tools)
        return replace(self._choose(request, tools, asked, end), strict_schemas=strict)

    def _choose(self, request: Request, tools: list[Message], asked: Guide, end: PromptEnd) -> GuidePlan:
        many = request.parallel_tool_calls
        is_forced = forces_a_call(request.tool_choice)
        if is_forced or (asked and tools):
            before_slow_work()
        if is_forced:
            # The reply has no answer, so a guide for one has nothing to hold.
            schemas = schemas_of(allowed_tools(request.tool_choice, tools))
            return self._forced(schemas, many and request.tool_choice == "required", end)
        if asked and tools:
            return self._call_or_answer(schemas_of(tools), many, asked, end)
        if asked:
            return self._answer(asked, end)
        if strict := schemas_of(tool for tool in tools if tool["function"].get("strict")):
            return self._strict(request, tools, strict)
        return _UNGUIDED

    def _answer(self, asked: Guide, end: PromptEnd) -> GuidePlan:
        before = self._found.before_answer
        if self._can_wait(end, before):
            shape = shapes.sequence(self._reasoning(end), shapes.text(before), _shape_of(asked))
            return GuidePlan(self._guide(shape), holds_reply=True, waits=True)
        return GuidePlan(asked, holds_reply=True, prefill=self._lead(end, before))

    def _forced(self, schemas: dict[str, Schema], many: bool, end: PromptEnd) -> GuidePlan:
        """The first of these that can hold the schemas: the model's whole calls, its JSON, and a plain JSON list."""
        form = self._form
        if form:
            as_json = form.syntax == "json" and (form.name_in_json or len(schemas) == 1)
            # The engine knows more of JSON Schema than tritok's EBNF does.
            if self._structural_tags or many or not as_json:
                with contextlib.suppress(NoGrammarError):
                    return self._forced_by_grammar(form, schemas, many, end)
            if as_json:
                return self._forced_by_schema(form, schemas, end)
        guide = _schema_guide(list_schema(PLAIN_JSON, schemas, many))
        return GuidePlan(guide, holds_reply=True, form=PLAIN_JSON, prefill=self._lead(end, self._found.before_answer))

    def _forced_by_grammar(self, form: CallForm, schemas: dict[str, Schema], many: bool, end: PromptEnd) -> GuidePlan:
        before = self._found.before_calls
        fixed = form.opening
        if len(schemas) == 1:
            fixed = filled(form.section_open) + opener_of(form, *schemas)
        opening = fixed[: max((token.end() for token in self._barred.finditer(fixed)), default=0)]
        calls = self._calls(form, schemas, many, opening)
        if not opening and self._can_wait(end, before):
            shape = shapes.sequence(self._reasoning(end), shapes.text(before), calls)
            return GuidePlan(self._guide(shape), holds_reply=True, waits=True, form=form)
        prefill = self._lead(end, before) + opening
        return GuidePlan(self._guide(calls), holds_reply=True, form=form, prefill=prefill, opening=opening)

    def _forced_by_schema(self, form: CallForm, schemas: dict[str, Schema], end: PromptEnd) -> GuidePlan:
        """The prompt writes one call up to its JSON. The reply ends after that, without the closing markers."""
        name, schema = next(iter(schemas.items()))
        if form.name_in_json:
            schema = object_schema(form, schemas)
        opening = filled(form.section_open) + opener_of(form, name)
        prefill = self._lead(end, self._found.before_calls) + opening
        return GuidePlan(_schema_guide(schema), holds_reply=True, form=form, prefill=prefill, opening=opening)

    def _call_or_answer(self, schemas: dict[str, Schema], many: bool, asked: Guide, end: PromptEnd) -> GuidePlan:
        found, form = self._found, self._form
        if form is None:
            raise _cannot_combine("this model's format of calls is not known (see --reply-format)")
        waits = self._can_wait(end, "")
        before_calls, before_answer = found.before_calls, found.before_answer
        if end.reasoning_start == "":
            before_calls, before_answer = end.without_overlap(before_calls), end.without_overlap(before_answer)
        token = self._barred.search(before_calls + form.opening + before_answer)
        if token:
            raise _cannot_combine(f"this engine's guides cannot let the model choose the special token {token[0]}")
        try:
            calls = shapes.sequence(shapes.text(before_calls), self._calls(form, schemas, many))
            shape = shapes.one_of([calls, shapes.sequence(shapes.text(before_answer), _shape_of(asked))])
            if waits:
                shape = shapes.sequence(self._reasoning(end), shape)
            guide = self._guide(shape)
        except NoGrammarError as error:
            raise _cannot_combine(f"a grammar for both cannot have {error}") from None
        if waits:
            return GuidePlan(guide, holds_reply=True, waits=True, form=form)
        return GuidePlan(guide, holds_reply=True, form=form, prefill=self._lead(end, ""))

    def _strict(self, request: Request, tools: list[Message], strict: dict[str, Schema]) -> GuidePlan:
        """The model chooses freely, and a guide takes over where a call opens. Without one, the reader still checks."""
        form = self._form
        if form is None:
            raise RequestError(
                "tools has a strict tool, but this model's format of calls is not known, so none can be held to its "
                "schema. Leave strict out, force the call with tool_choice, or serve with --reply-format.",
                fields=["tools"],
            )
        has_conflict = request.ignore_eos or request.beam_width > 1 or request.min_tokens or request.bad_words
        if has_conflict or not self._structural_tags or form.is_bare or not form.after_text:
            return _UNGUIDED
        if any(self._barred.search(marker) for marker in form.markers()):
            return _UNGUIDED
        if form.syntax != "json":
            # Such a grammar is written from the schemas, where one for JSON only quotes them.
            before_slow_work()
        trigger = form.trigger
        schemas = {tool["function"]["name"]: strict.get(tool["function"]["name"]) for tool in tools}
        # Free text may follow a call, and so may the next call, unless they share a section.
        many = bool(form.section_open and form.section_close) and request.parallel_tool_calls
        with contextlib.suppress(NoGrammarError):
            shape = shapes.free_text_with(trigger, calls_shape(form, schemas, many, trigger))
            return GuidePlan(self._guide(shape))
        return _UNGUIDED

    def _calls(self, form: CallForm, schemas: dict[str, Schema], many: bool, opening: str = "") -> Shape:
        """Where the engine cannot choose a marker's token, it is done without if it can be, and else spelt out."""
        barred = self._barred
        if not self._found.has_parallel_calls or barred.search(form.close + form.separator + form.open):
            many = False
        if form.syntax != "tags":
            if barred.search(form.close):
                form = replace(form, close=barred.split(form.close)[0], section_close="")
            form = replace(form, section_close=barred.split(form.section_close)[0])
        if barred.search(form.quote):
            form = replace(form, quote="")
        has_fixed_end = form.name_in_json or form.section_close or (form.close and "{name}" not in form.close)
        if self._structural_tags and not (self._is_full or has_fixed_end):
            # xgrammar's tags cannot repeat what has none.
            many = False
        calls = calls_shape(form, schemas, many, opening)
        if opening:
            return calls
        return shapes.sequence(shapes.one_of(map(shapes.text, _GAPS)), calls)

    def _can_wait(self, end: PromptEnd, before: str) -> bool:
        """Whether a guide can let the model reason, and then write `before`."""
        written = self._found.format
        if not (end.reasoning_start and self._structural_tags):
            return False
        markup = written.reasoning_close[0] + before
        if end.reasoning_start == "possible":
            markup += written.reasoning_open[0]
        return (end.starts_turn or end.reasoning_start != "possible") and not self._barred.search(markup)

    def _reasoning(self, end: PromptEnd) -> Shape:
        closer = filled(self._found.format.reasoning_close[0]).lstrip()
        tag = closer.rstrip()
        block = shapes.sequence(shapes.any_text_until(tag), shapes.text(closer.removeprefix(tag)))
        if end.reasoning_start != "possible":
            return block
        return shapes.optional(shapes.sequence(shapes.text(self._found.before_reasoning), block))

    def _lead(self, end: PromptEnd, before: str) -> str:
        """What takes the prompt past the reasoning, and on through `before`."""
        if end.reasoning_start in ("open", "midway"):
            return filled(self._found.format.reasoning_close[0]) + before
        if not end.starts_turn:
            return ""
        if end.reasoning_start == "possible":
            return self._found.no_reasoning + before
        return end.without_overlap(before)

    def _guide(self, shape: Shape) -> Guide:
        if self._structural_tags:
            return Guide("structural_tag", json.dumps({"type": "structural_tag", "format": shape}, ensure_ascii=False))
        return Guide("ebnf_grammar", as_ebnf(shape))


def _schema_guide(schema: Schema) -> Guide:
    return Guide("json_schema", json.dumps(schema, ensure_ascii=False))


def _shape_of(guide: Guide) -> Shape:
    if guide.kind == "json":
        return shapes.json_value({"type": "object", "additionalProperties": True})
    if guide.kind == "json_schema":
        return shapes.json_value(json.loads(guide.text))
    if guide.kind == "regex":
        return shapes.regex(guide.text)
    return shapes.ebnf(guide.text)


def _cannot_combine(why: str) -> RequestError:
    return RequestError(
        f"guided_decoding_guide cannot be used beside tools here: {why}. "
        "Leave one of the two out, or set tool_choice to none or required.",
        fields=["guided_decoding_guide"],
    )
