"""A request -> everything that the engine and postprocessing need: its ids, its options and the plan for its reply."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from tritok.checkpoint.files import digest_of
from tritok.checkpoint.modality import why_no_media
from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.reply_format import FoundFormat, find_format
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.checkpoint.tokenizer.fast import Ids
from tritok.contract.fields import Row
from tritok.contract.prompt import Prompt, ReplyPlan
from tritok.contract.values import refuse
from tritok.errors import RequestError, TritokError, blaming
from tritok.formats.schemas import argument_types
from tritok.formats.spec import ID_WITH_NAME, ReplyFormat
from tritok.plugins import Plugin
from tritok.preprocessing.chat.messages import AcceptedMedia, Conversation, read_conversation
from tritok.preprocessing.chat.template_options import TemplateOptions
from tritok.preprocessing.encode import Encoded, Encoder
from tritok.preprocessing.engine import EngineRules, engine_capacity
from tritok.preprocessing.guides.plan import GuidePlan, GuidePlanner, PromptEnd, find_prompt_end
from tritok.preprocessing.guides.requested import Guide, requested_guide
from tritok.preprocessing.length import Capacity
from tritok.preprocessing.media.expand import check_array_size
from tritok.preprocessing.media.parts import check_options
from tritok.preprocessing.options import Sampling, StopPlanner, bad_sequences, token_biases
from tritok.preprocessing.reasoning_budget import BudgetPlanner
from tritok.preprocessing.request import Request, check_options_together
from tritok.preprocessing.validate import Validator, with_size_limits
from tritok.settings import Settings

# How many of a prompt's last ids can hold a marker of reasoning and the white space after it.
_PROMPT_TAIL = 48
_IN_PLAIN_TEXT = PromptEnd()


class Preprocessor:
    def __init__(
        self,
        settings: Settings,
        plugins: Sequence[Plugin] = (),
        repository: Path | None = None,
        folder: Path | None = None,
        may_stay_idle: bool = False,
    ) -> None:
        """`repository` is the one that it is served from, where the engine's config says what the engine takes.

        `folder` has the checkpoint, where that has been found before. With `may_stay_idle`, the first request pays for
        building the encoder.
        """
        self.repository = repository
        self.checkpoint = Checkpoint.load(replace(settings, model=str(folder or settings.model)))
        self.tokenizer = self.checkpoint.tokenizer
        if may_stay_idle:
            self.tokenizer.accelerate_on_use()
        else:
            self.tokenizer.accelerate()
        self.capacity = Capacity.resolve(self.checkpoint, settings, engine_capacity(settings, repository))
        self.engine = EngineRules(settings, repository)
        self.settings = with_size_limits(settings, self.capacity.max_input)
        self.reply_format = find_format(self.checkpoint, settings)
        self.encoder = Encoder(
            self.checkpoint, self.capacity, self.settings, self.reply_format.own_tokens, self.reply_format.format.calls
        )
        reasons = bool(self.reply_format.format.reasoning_open)
        self._template_options = TemplateOptions(self.checkpoint.template, reasons)
        self.replies = ReplyPlanner(self.reply_format, self.tokenizer, settings)
        self.guides = GuidePlanner(self.reply_format, self.tokenizer, settings, self.engine.takes_structural_tags)
        self._budgets = BudgetPlanner(
            self.reply_format, self.tokenizer, self._engine_max_input(), self.replies.reads_plain_prompts
        )
        self._accepted = _accepted_media(self.checkpoint)
        self._sampling = Sampling(self.checkpoint, self.engine)
        self._stops = StopPlanner(
            self.checkpoint, self.capacity.vocab_size, settings.backend_row.replays_prompt, self.engine.is_ours
        )
        try:
            self.validator = Validator(self.settings, self._accepted, plugins)
            self._check_defaults()
        except RequestError as error:
            raise TritokError(f"--request-defaults cannot be used: {error}") from None

    @cached_property
    def fingerprint(self) -> str:
        """A text that is the same in two processes if they would prepare every request alike, plugins aside."""
        engine = (self.settings.backend_row.name, self.capacity, self.engine.missing_options)
        return ascii((self.settings, engine, digest_of(self.checkpoint.folder.path)))

    def prepare(self, rows: Sequence[Row], engine_window: int = 0) -> list[Prompt]:
        """Makes one prompt for each row of a request's fields. Raises `RequestError`.

        `engine_window` is the window that the engine has lowered itself to, if it has.
        """
        return self.make_prompts(self.validator.validate(rows), engine_window)

    def make_prompts(self, requests: Sequence[Request], engine_window: int = 0) -> list[Prompt]:
        """The steps of `prepare` that follow validation, and so run no plugin."""
        conversations = self.normalise(requests)
        prompts = []
        for request, conversation in zip(requests, conversations, strict=True):
            if conversation and self._template_options.only_lowers_effort(request):
                request = replace(request, thinking_token_budget=0)
            encoded = self.encoder.encode(request, conversation)
            end = self.replies.prompt_end(conversation, encoded.ids)
            plan_at = partial(self.guides.plan, request, conversation.tools if conversation else [])
            plan = plan_at(end)
            if plan.prefill:
                encoded = self.encoder.with_prefill(request, conversation, encoded, plan.prefill)
            # The engine's input is padded to the largest row.
            check_array_size(len(requests) * len(encoded.media))
            prompt = self._plan(request, conversation, encoded, plan.guide)
            self.replies.add_format(prompt.reply, request, conversation, end, plan)
            self._stops.add_stops(request, prompt)
            self.engine.apply(request, prompt, engine_window)
            self._budgets.add_budget(request, prompt, plan, plan_at)
            prompts.append(prompt)
        return prompts

    def normalise(self, requests: Sequence[Request]) -> list[Conversation | None]:
        """Each request's conversation, with its media loaded. A request without messages has none."""
        conversations = [self._conversation_of(request) for request in requests]
        if self.encoder.media:
            with blaming("messages"):
                self.encoder.load_media([conversation for conversation in conversations if conversation])
        return conversations

    def _engine_max_input(self) -> int | None:
        """The longest prompt, where TensorRT-LLM itself takes none that fills its window."""
        backend = self.settings.backend_row
        is_tensorrt_llm = backend.is_native or backend.uses_llm_api or self.settings.engine
        if is_tensorrt_llm and self.capacity.max_input < self.capacity.window - 1:
            return self.capacity.max_input
        return None

    def _conversation_of(self, request: Request) -> Conversation | None:
        if request.messages is None:
            return None
        if request.mm_processor_kwargs:
            with blaming("mm_processor_kwargs"):
                if not self.checkpoint.modality:
                    raise RequestError(f"mm_processor_kwargs is for media, but {self._accepted.otherwise}. Remove it.")
                check_options(request.mm_processor_kwargs, self.checkpoint.modality, self.settings)
        with blaming("messages"):
            conversation = read_conversation(request, self.settings, self._accepted)
            conversation = self._template_options.apply(request, conversation)
        if request.tool_choice == "none":
            # A model that is not shown the tools writes no call.
            return replace(conversation, tools=[])
        return conversation

    def _plan(self, request: Request, conversation: Conversation | None, encoded: Encoded, guide: Guide) -> Prompt:
        """Decides what the engine is told, apart from the stops."""
        if request.beam_width > self.capacity.max_beam_width:
            refuse("beam_width", request.beam_width, f"at most {self.capacity.max_beam_width}, as the engine was built")
        reply = self._plain_reply(request, conversation, encoded)
        options = self._sampling.engine_options(request)
        if guide:
            options |= guide.engine_options()
        options["request_output_len"] = reply.max_tokens
        prompt = Prompt(
            ids=encoded.engine_ids,
            options=options,
            reply=reply,
            vocab_size=self.capacity.vocab_size,
            window=self.capacity.window,
            stream=request.stream,
            extra_id=request.prompt_table_extra_id,
            decoder_ids=self.encoder.decoder_ids(request),
            media=encoded.media,
        )
        if request.bad_words:
            prompt.bad_words = bad_sequences(request.bad_words, self.tokenizer)
        if request.embedding_bias_words or request.logit_bias:
            biases = token_biases(request, self.tokenizer, self.capacity.vocab_size, self.settings)
            prompt.biases = list(biases.items())
        return prompt

    def _plain_reply(self, request: Request, conversation: Conversation | None, encoded: Encoded) -> ReplyPlan:
        """The plan for a reply that has no stops and no markup."""
        room = self.capacity.room(len(encoded.ids))
        reply = ReplyPlan(
            num_input_tokens=len(encoded.ids),
            max_tokens=min(request.max_tokens or room, room),
            include_stop_string=request.include_stop_str_in_output,
            skip_special_tokens=self.settings.skip_special_tokens,
            continues_text=not self.capacity.encoder_decoder,
        )
        if not request.return_num_input_tokens:
            reply.omit = ["num_input_tokens"]
        if not request.return_num_output_tokens:
            reply.omit = [*reply.omit, "num_output_tokens", "num_reasoning_tokens"]
        if request.return_token_ids:
            reply.returns_ids, reply.prompt_ids = True, encoded.ids.tolist()
        if request.min_tokens > reply.max_tokens:
            refuse("min_tokens", request.min_tokens, f"at most {reply.max_tokens}, the room left after the prompt")
        if request.skip_special_tokens is not None:
            reply.skip_special_tokens = request.skip_special_tokens
        if conversation:
            reply.continues_text = conversation.continue_final
        if not request.exclude_input_in_output:
            reply.preamble = self.encoder.text_of(encoded.ids, reply.skip_special_tokens)
            reply.continues_text = True
        return reply

    def _check_defaults(self) -> None:
        """Refuses, at the start, defaults that would have every request refused."""
        request = Request.from_values(self.validator.defaults)
        check_options_together(request, self.settings)
        self._sampling.engine_options(request)
        requested_guide(request, self.settings)
        self._stops.check(request)
        token_biases(request, self.tokenizer, self.capacity.vocab_size, self.settings)
        self.normalise([replace(request, messages=[{"role": "user", "content": "Hi"}], continue_final_message=None)])


def _accepted_media(checkpoint: Checkpoint) -> AcceptedMedia:
    modality = checkpoint.modality
    if modality is None:
        return AcceptedMedia("", why_no_media(checkpoint.folder))
    return AcceptedMedia(modality.kind, f"{modality.name} takes only text and {modality.kind} parts")


class ReplyPlanner:
    def __init__(self, found: FoundFormat, tokenizer: Tokenizer, settings: Settings) -> None:
        self.found = found
        self._tokenizer = tokenizer
        # A `text_input` may be anything, so its reply is searched for reasoning only where the operator says so.
        self.reads_plain_prompts = settings.reasoning_parser != "auto"
        written = found.format
        without_calls = replace(written, calls=(), tokens=())
        self._with_tools = written.as_json()
        self._without_tools = self._as_json(without_calls)
        self._only_reasoning = self._as_json(replace(without_calls, answer_open=(), answer_close=()))

    def prompt_end(self, conversation: Conversation | None, ids: Ids) -> PromptEnd:
        if conversation is None and not self.reads_plain_prompts:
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
            if plan.form in written.calls and not plan.opening:
                # Only here does the model itself write the token that could end its turn.
                guided = replace(guided, turn_end=written.turn_end)
            if self.found.before_calls.strip():
                guided = replace(guided, answer_close=written.answer_close)
        return self._as_json(guided)

    def _add_tool_facts(self, reply: ReplyPlan, request: Request, conversation: Conversation, plan: GuidePlan) -> None:
        functions = [tool["function"] for tool in conversation.tools]
        reply.tool_names = [function["name"] for function in functions]
        reply.parallel_tool_calls = request.parallel_tool_calls
        # No call fits this schema, so none of a tool outside `allowed_tools` is returned.
        reply.strict_schemas = plan.strict_schemas | {name: {"not": {}} for name in conversation.barred_tools}
        calls = [call for message in conversation.messages for call in message.get("tool_calls", ())]
        reply.used_call_ids = [call["id"] for call in calls if "id" in call]
        forms = self.found.format.calls
        if any(form.syntax != "json" for form in forms):
            nested = any(form.nests for form in forms)
            reply.argument_types = {
                function["name"]: argument_types(function.get("parameters") or {}, nested) for function in functions
            }
        if self.found.name_in_id:
            reply.call_id = ID_WITH_NAME
            reply.first_call = len(calls)

    def _as_json(self, written: ReplyFormat) -> str:
        return written.with_tokens(self._tokenizer.control).as_json()
