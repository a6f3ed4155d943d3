"""Decides what structure a reply has: tool calls, reasoning, or text held to a guide."""

from dataclasses import replace

from tritok.checkpoint.reply_format import FoundFormat
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.prompt import ReplyPlan
from tritok.formats.schemas import argument_types
from tritok.formats.spec import ID_WITH_NAME, ReplyFormat
from tritok.preprocessing.chat.messages import Conversation
from tritok.preprocessing.guides.plan import GuidePlan, PromptEnd, find_prompt_end
from tritok.preprocessing.request import Request
from tritok.settings import Settings

# How many of a prompt's last ids can hold a marker of reasoning and the white space after it.
_PROMPT_TAIL = 48
_IN_PLAIN_TEXT = PromptEnd()


class ReplyPlanner:
    def __init__(self, found: FoundFormat, tokenizer: Tokenizer, settings: Settings) -> None:
        self.found = found
        self._tokenizer = tokenizer
        # A `text_input` may be anything, so its reply is searched for reasoning only where the operator says so.
        self._reads_plain_prompts = settings.reasoning_parser != "auto"
        written = found.format
        without_calls = replace(written, calls=(), tokens=())
        self._with_tools = written.as_json()
        self._without_tools = self._as_json(without_calls)
        self._only_reasoning = self._as_json(replace(without_calls, answer_open=(), answer_close=()))

    def prompt_end(self, conversation: Conversation | None, ids: Ids) -> PromptEnd:
        if conversation is None and not self._reads_plain_prompts:
            return _IN_PLAIN_TEXT
        tail = ""
        if self.found.format.reasoning_open or self.found.before_answer:
            tail = self._tokenizer.decode(ids[-_PROMPT_TAIL:].tolist())
        return find_prompt_end(self.found, conversation, tail)

    def add_format(
        self, reply: ReplyPlan, request: Request, conversation: Conversation | None, end: PromptEnd, plan: GuidePlan
    ) -> None:
        reply.reasoning_start = end.reasoning_start
        reply.opening = plan.opening
        if plan.holds_reply:
            reply.format = self._guided_format(plan)
            if not plan.waits:
                reply.reasoning_start = ""
        elif conversation is None:
            if end.reasoning_start:
                reply.format = self._only_reasoning
        elif conversation.tools:
            reply.format = self._with_tools
        else:
            reply.format = self._without_tools
        if conversation and conversation.tools:
            self._add_tool_facts(reply, request, conversation, plan)

    def _guided_format(self, plan: GuidePlan) -> str:
        """Only the markup that the guide allows, since a guided answer may quote any other."""
        written = self.found.format
        guided = ReplyFormat()
        if plan.waits:
            guided = ReplyFormat(reasoning_open=written.reasoning_open, reasoning_close=written.reasoning_close)
        if plan.waits or plan.form:
            guided = replace(guided, answer_open=tuple(filter(str.strip, written.answer_open)))
        if plan.form:
            guided = replace(guided, calls=(replace(plan.form, after_text=False),))
            if self.found.before_calls.strip():
                guided = replace(guided, answer_close=written.answer_close)
        return self._as_json(guided)

    def _add_tool_facts(self, reply: ReplyPlan, request: Request, conversation: Conversation, plan: GuidePlan) -> None:
        functions = [tool["function"] for tool in conversation.tools]
        reply.tool_names = [function["name"] for function in functions]
        reply.parallel_tool_calls = request.parallel_tool_calls
        reply.strict_schemas = plan.strict_schemas
        forms = self.found.format.calls
        if any(form.syntax != "json" for form in forms):
            nested = any(form.nests for form in forms)
            reply.argument_types = {
                function["name"]: argument_types(function.get("parameters") or {}, nested) for function in functions
            }
        if self.found.name_in_id:
            reply.call_id = ID_WITH_NAME
            reply.first_call = sum(len(message.get("tool_calls", ())) for message in conversation.messages)

    def _as_json(self, written: ReplyFormat) -> str:
        return written.with_tokens(self._tokenizer.control).as_json()
