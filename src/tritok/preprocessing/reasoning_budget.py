"""Plans `thinking_token_budget`: there the engine is stopped, and goes on from a prompt that closes the block."""

from collections.abc import Callable

from tritok.checkpoint.reply_format import FoundFormat
from tritok.checkpoint.tokenizer.base import Tokenizer
from tritok.contract.prompt import Prompt
from tritok.errors import RequestError
from tritok.formats.spec import filled
from tritok.preprocessing.guides.plan import GuidePlan, PromptEnd
from tritok.preprocessing.request import Request

FIELD = "thinking_token_budget"
# What these ask of the engine covers one of its requests, and cannot be joined over two.
CONFLICTS = (
    "return_log_probs",
    "return_context_logits",
    "return_generation_logits",
    "return_perf_metrics",
    "return_kv_cache_reuse_stats",
)
# Room in the second prompt for the block's opening marker, and for the tokens that finish a character.
_SPARE_TOKENS = 32


class BudgetPlanner:
    def __init__(
        self, found: FoundFormat, tokenizer: Tokenizer, max_input: int | None, reads_plain_prompts: bool
    ) -> None:
        """`max_input` is the engine's longest prompt, where it takes less than its window."""
        self._found, self._tokenizer, self._max_input = found, tokenizer, max_input
        self._reads_plain_prompts = reads_plain_prompts

    def add_budget(
        self,
        request: Request,
        prompt: Prompt,
        plan: GuidePlan,
        plan_at: Callable[[PromptEnd], GuidePlan],
    ) -> None:
        """Adds the budget to a finished prompt, unless no reply can reach it. Raises `RequestError`.

        `plan` is the request's guide, and `plan_at` plans that for a prompt with another end.
        """
        budget, reply, written = request.thinking_token_budget, prompt.reply, self._found.format
        if not 0 <= budget < reply.max_tokens or not written.reasoning_close:
            return
        if request.messages is None and not self._reads_plain_prompts and not plan.holds_reply:
            raise _refusal(
                f"{FIELD} cannot be applied, since the reply to {request.prompt_field} is not searched for reasoning. "
                "Send messages, or serve with --reasoning-parser."
            )
        if not reply.reasoning_start:
            return
        _check_conflicts(request, prompt)

        closer = filled(written.reasoning_close[0])
        # With tools the model may still choose a call. Only if it reasons again is it led into its answer.
        first = later = closer + self._found.before_answer
        if reply.tool_names:
            first = closer
        if plan.waits:
            after = plan_at(PromptEnd(starts_turn=True, tail=closer))
            first = later = closer + after.prefill
            prompt.guide_after_reasoning = after.guide.engine_options()
        reply.reasoning_closers = [self._tokenizer.encode_fragment(text) for text in (first, later)]
        reply.reasoning_budget = self._fitted(budget, prompt)

    def _fitted(self, budget: int, prompt: Prompt) -> int:
        """The reasoning becomes part of a prompt, so it ends early where the engine would not take that."""
        reply = prompt.reply
        if self._max_input is None:
            return budget
        room = self._max_input - reply.num_input_tokens - len(reply.reasoning_closers[-1]) - _SPARE_TOKENS
        if room < 0:
            raise _refusal(
                f"{FIELD} needs room for the reasoning in a second prompt, and this one has {reply.num_input_tokens} "
                f"of the engine's {self._max_input} tokens. Shorten the prompt, or leave the budget out."
            )
        return min(budget, room)


def _check_conflicts(request: Request, prompt: Prompt) -> None:
    conflicts = {name: request.options.get(name) for name in CONFLICTS}
    conflicts |= {"beam_width": request.beam_width > 1, "decoder_text_input": prompt.decoder_ids}
    for name, is_given in conflicts.items():
        if is_given:
            message = f"{FIELD} cannot be used with {name}, since it splits the engine's request in two."
            raise _refusal(f"{message} Leave one of them out.", name)


def _refusal(message: str, *others: str) -> RequestError:
    return RequestError(message, "unsupported", fields=[FIELD, *others])
