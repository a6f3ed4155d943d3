"""Fits a prompt to the engine: its limits, the outputs for logprobs, and what it would ignore or be harmed by."""

import contextlib
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from tritok.check import findings
from tritok.check.files.parameters import read_engine_parameters
from tritok.checkpoint.adapters import adapter_names, unknown_adapter
from tritok.contract import abilities
from tritok.contract.abilities import Abilities
from tritok.contract.backends import LLMAPI, TRANSFORMERS
from tritok.contract.fields import OPTIONS
from tritok.contract.llm_args import check_beam_log_probs, fixed_beam_width, llm_abilities, wrong_beam_width
from tritok.contract.prompt import Prompt
from tritok.contract.releases import RELEASE_VERSION
from tritok.contract.tensors import EXTRA_OPTIONS, SCORE_PROMPT, TOP_COUNT
from tritok.contract.values import refuse
from tritok.errors import RequestError, TritokError
from tritok.preprocessing.length import Capacity
from tritok.preprocessing.request import Request
from tritok.repository.engine import read_engine
from tritok.repository.read import ModelFolder, engine_folder, stages_with
from tritok.settings import MIB, Settings
from tritok.support.parsing import parse_boolean

_MOST_LOGITS_BYTES = 512 * MIB
# With any of these, the token that a greedy request gets need not be the model's likeliest.
_STEERING = ("repetition_penalty", "presence_penalty", "frequency_penalty", "min_tokens", "guided_decoding_guide_type")

# Fields that reach the engine as another input.
_WORD_ABILITIES = {
    "logit_bias": "embedding_bias",
    "embedding_bias_words": "embedding_bias",
    "bad_words": "bad_words_list",
}


@dataclass(frozen=True)
class Scorer:
    """What an engine can say beyond the log-probability of each token that it chooses."""

    # How to get the likeliest tokens at each place, and the prompt's own log-probabilities; empty where it has them.
    lacks_top: str = ""
    lacks_prompt: str = ""
    # It gives only logits, from which `serving` works both out.
    by_logits: bool = False


class EngineRules:
    def __init__(self, settings: Settings, repository: Path | None = None) -> None:
        engine_model = find_engine_model(settings, repository)
        self._is_native = settings.backend_row.is_native or bool(engine_model and engine_model.is_native)
        # Whether the engine is one of tritok's Python backends.
        self.is_ours = not self._is_native and (engine_model is None or engine_model.imports_our_adapter())
        self._adapters = adapter_names(settings.lora)
        self.is_remote = settings.backend_row.is_remote and not self._is_native
        # What `tensorrt_llm.LLM` acts on; None for any other backend.
        self._llm: Abilities | None = None
        if settings.backend_row.uses_llm_api and not self._is_native:
            self._llm = llm_abilities(settings)
        elif self.is_remote:
            # The server may come back as another release, so the backend refuses what the running one lacks.
            self._llm = Abilities(abilities.REMOTE, RELEASE_VERSION.stage)
        self._llm_args = settings.llm_args
        self._beam_width = fixed_beam_width(settings.llm_args)
        self._is_tensorrt_llm = self._is_native or self._llm is not None
        # Unless it is told, the C++ backend gives log-probabilities among the top_k likeliest tokens.
        self._normalises_log_probs = False
        if self._is_native and engine_model:
            self._normalises_log_probs = parse_boolean(engine_model.config.parameter("normalize_log_probs")) is None
        self._scorer = self._find_scorer(settings, engine_model)
        # Each option that this engine cannot act on, and what would change that.
        self.missing_options = self._find_missing_options(engine_model)
        # Whether a guide may be one of xgrammar's structural tags. Every engine that has guides takes EBNF.
        self.takes_structural_tags = bool(self._llm and self._llm.has("structural_tags"))

    def apply(self, request: Request, prompt: Prompt, engine_window: int) -> None:
        """Fits a prompt to the engine, or raises `RequestError`."""
        adapter = prompt.options.get("lora_name")
        if adapter and adapter not in self._adapters:
            raise unknown_adapter(adapter, self._adapters)
        if engine_window and self._is_tensorrt_llm:
            _fit_window(request, prompt, engine_window)
        plan_scores(request, prompt, self._scorer)
        if self._llm:
            self._check_for_llm(self._llm, request, prompt)
        if self._normalises_log_probs and "return_log_probs" in prompt.options and prompt.options.get("runtime_top_k"):
            raise _unsupported(
                _log_probs_field(request),
                "set normalize_log_probs to false in tensorrt_llm/config.pbtxt, as `tritok init` does today",
            )
        if self._is_tensorrt_llm and "guided_decoding_guide_type" in prompt.options:
            self._check_guide(request, prompt)

    def _find_missing_options(self, engine_model: ModelFolder | None) -> dict[str, str]:
        missing = {}
        engines = Abilities(abilities.ENGINE, abilities.LAST_WITH_ENGINES)
        for row in OPTIONS:
            if self._llm and not self._llm.has(row.engine_name):
                missing[row.name] = self._llm.remedy(row.engine_name)
            elif row not in EXTRA_OPTIONS:
                # An engine's config has only the tensors of its release, and `serving` goes by that.
                continue
            elif self._is_native:
                if not engines.has(row.engine_name) or not abilities.lists(row.engine_name):
                    missing[row.name] = f"serve with --backend {LLMAPI.name} or {TRANSFORMERS.name}"
            elif engine_model and row.engine_name not in engine_model.input_names():
                missing[row.name] = "write the repository again with `tritok init`"
        return missing

    def _find_scorer(self, settings: Settings, engine_model: ModelFolder | None) -> Scorer:
        if self._llm:
            names = (TOP_COUNT.name, SCORE_PROMPT.name)
            lacks_top, lacks_prompt = ("" if self._llm.has(name) else self._llm.remedy(name) for name in names)
            return Scorer(lacks_top, lacks_prompt)
        if not self._is_native:
            return Scorer()
        scorer = Scorer(
            "build the engine with --gather_generation_logits", "build the engine with --gather_context_logits", True
        )
        folder = settings.engine
        if engine_model:
            folder = engine_folder([engine_model]) or folder
        # The guard reports an engine that cannot be read.
        with contextlib.suppress(TritokError):
            engine = read_engine(Path(folder))
            if engine.gathers_generation_logits:
                scorer = replace(scorer, lacks_top="")
            if engine.gathers_context_logits:
                scorer = replace(scorer, lacks_prompt="")
        return scorer

    def _check_for_llm(self, can: Abilities, request: Request, prompt: Prompt) -> None:
        if request.beam_width != self._beam_width:
            raise wrong_beam_width(request.beam_width, self._beam_width)
        for name, ability in _WORD_ABILITIES.items():
            if getattr(request, name) and not can.has(ability):
                raise _unsupported(name, can.remedy(ability))
        samples = prompt.options.get("runtime_top_k") != 1
        if "return_log_probs" in prompt.options:
            name = _log_probs_field(request)
            if not can.has("return_log_probs"):
                raise _unsupported(name, can.remedy("return_log_probs"))
            if samples and not can.has("sampled_log_probs"):
                raise _unsupported(name, f"set temperature to 0, or {can.remedy('sampled_log_probs')}")
            if request.beam_width > 1:
                check_beam_log_probs(can, self._llm_args)
        if any(len(word) > 1 for word in prompt.bad_words) and not can.has("long_bad_words"):
            raise _unsupported("bad_words", "give words that are one token, both with and without a leading space")

    def _check_guide(self, request: Request, prompt: Prompt) -> None:
        """An error in a guide ends every request that is running beside it, or the engine itself."""
        # Past its end, a guide allows no token at all. The others can ban the only tokens that it allows.
        conflicts = {"ignore_eos": request.ignore_eos, "beam_width": request.beam_width > 1}
        # With min_tokens, an engine is not given the other stop ids, and would run on where the guide ends in one.
        conflicts["min_tokens"] = request.min_tokens > 0 and len(prompt.stop_ids) > 1
        if self._llm:
            conflicts |= {"min_tokens": request.min_tokens > 0, "bad_words": bool(prompt.bad_words)}
        for name, is_given in conflicts.items():
            if is_given:
                raise RequestError(
                    f"{name} cannot be used with a guide, or with a forced or strict call: the pair can end "
                    "TensorRT-LLM's engine. Leave one of them out.",
                    "unsupported",
                    fields=[name],
                )
        # A remote server that takes guides fails only the request with the bad one, so tritok need not compile it.
        if self.is_remote and not find_spec("xgrammar"):
            return
        prompt.guide_field = "tools"
        if request.guided_decoding_guide:
            prompt.guide_field = "guided_decoding_guide"


def _log_probs_field(request: Request) -> str:
    if request.logprobs:
        return "logprobs"
    return "return_log_probs"


def _unsupported(name: str, remedy: str) -> RequestError:
    return RequestError(f"This engine cannot honour {name}. Leave it out, or {remedy}.", "unsupported", fields=[name])


def _fit_window(request: Request, prompt: Prompt, window: int) -> None:
    """The engine would cut the reply there by itself, and give no sign of it."""
    if window >= prompt.window:
        return
    room = window - prompt.reply.num_input_tokens
    if room < 1:
        raise RequestError(
            f"The prompt in {request.prompt_field} is too long: {prompt.reply.num_input_tokens} tokens, and the "
            f"engine's KV cache holds only {window} with the reply. Shorten it.",
            "too_long",
            fields=[request.prompt_field],
        )
    if request.min_tokens > room:
        refuse("min_tokens", request.min_tokens, f"at most {room}, the room left after the prompt")
    prompt.window = window
    prompt.options["request_output_len"] = prompt.reply.max_tokens = min(prompt.reply.max_tokens, room)


def engine_capacity(settings: Settings, repository: Path | None = None) -> Capacity | None:
    """The limits of a built engine. None without one."""
    stages = _stages(settings, repository)
    folder = engine_folder(stages) or settings.engine
    if not folder:
        return None
    try:
        engine = read_engine(Path(folder))
    except TritokError as error:
        # When a model of a repository loads, the guard reports it.
        if repository:
            return None
        raise TritokError(str(findings.no_engine(str(error)))) from None
    parameters, beams = read_engine_parameters(settings.engine_param), engine.max_beam_width
    if engine_model := find_engine_model(settings, repository):
        parameters = engine_model.stored()
        if engine_model.is_native and not parameters.get("max_beam_width", "").isdecimal():
            # Unless it is told otherwise, the C++ backend runs one beam.
            beams = 1
    if parameters.get("max_beam_width", "").isdecimal():
        beams = max(1, min(int(parameters["max_beam_width"]), beams))
    chunked_context = bool(parse_boolean(parameters.get("enable_chunked_context", "")))
    return Capacity(
        max_input=engine.prompt_limit(chunked_context),
        window=engine.max_seq_len,
        vocab_size=engine.vocab_size,
        max_beam_width=beams,
        encoder_decoder=bool(engine.max_encoder_input_len),
    )


def find_engine_model(settings: Settings, repository: Path | None) -> ModelFolder | None:
    """The engine's model in the repository that these settings are served from."""
    return next((stage for stage in _stages(settings, repository) if stage.is_engine_model), None)


def _stages(settings: Settings, repository: Path | None) -> list[ModelFolder]:
    if repository is None:
        return []
    return stages_with(repository, settings.model, settings.engine)


def plan_scores(request: Request, prompt: Prompt, scorer: Scorer) -> None:
    """Raises `RequestError`."""
    if not request.logprobs:
        return
    if request.beam_width > 1:
        raise _refusal("logprobs", "logprobs cannot be used with beam_width. Leave one of them out.")
    plan = prompt.reply
    plan.logprobs, plan.top_logprobs = True, request.top_logprobs
    wanted: dict[str, int] = {"return_log_probs": True}
    if not request.exclude_input_in_output:
        wanted |= _for_prompt(prompt, scorer)
    if request.top_logprobs:
        wanted |= _for_top(prompt, scorer)
    prompt.scoring_options = [name for name in wanted if name not in prompt.options]
    prompt.options |= wanted


def _for_prompt(prompt: Prompt, scorer: Scorer) -> dict[str, int]:
    if scorer.lacks_prompt:
        message = "This engine cannot give logprobs for the prompt, which exclude_input_in_output asks for."
        message += f" Leave one out, or {scorer.lacks_prompt}."
        raise RequestError(message, "unsupported", fields=["exclude_input_in_output", "logprobs"])
    if prompt.media or prompt.decoder_ids or prompt.ids.max() >= prompt.vocab_size:
        raise _refusal("logprobs", "logprobs for the prompt need a prompt of plain text, for a decoder-only model.")
    prompt.reply.scores_prompt = True
    # Clients that score a prompt drop the last token listed, so even a reply that ends at once must list one. An
    # engine leaves its end id out, and a stop word in.
    if prompt.end_id >= 0 and not prompt.options.keys() & {"min_tokens", "guided_decoding_guide_type"}:
        prompt.stop_words = [*prompt.stop_words, [prompt.end_id]]
        prompt.options["end_id"] = -1
    if scorer.by_logits:
        _check_logits("logprobs", len(prompt.ids), prompt)
        return {"return_context_logits": True}
    return {SCORE_PROMPT.name: True}


def _for_top(prompt: Prompt, scorer: Scorer) -> dict[str, int]:
    if not scorer.lacks_top and not scorer.by_logits:
        return {TOP_COUNT.name: prompt.reply.top_logprobs}
    is_steered = prompt.biases or prompt.bad_words or prompt.options.keys() & _STEERING
    if prompt.reply.top_logprobs == 1 and prompt.options.get("runtime_top_k") == 1 and not is_steered:
        prompt.reply.chooses_likeliest = True
        return {}
    if scorer.lacks_top:
        raise _refusal(
            "top_logprobs",
            "This engine cannot honour top_logprobs, but for 1 in a greedy request without penalties. "
            f"Set it to 0, or {scorer.lacks_top}.",
        )
    _check_logits("top_logprobs", prompt.reply.max_tokens, prompt)
    return {"return_generation_logits": True}


def _check_logits(name: str, tokens: int, prompt: Prompt) -> None:
    most = _MOST_LOGITS_BYTES // (4 * prompt.vocab_size * prompt.sequences)
    if tokens > most:
        message = f"For {name}, this engine sends all logits: those of at most {most} tokens, and this needs {tokens}."
        raise RequestError(f"{message} Ask about fewer tokens.", "limit", fields=[name])


def _refusal(name: str, message: str) -> RequestError:
    return RequestError(message, "unsupported", fields=[name])
