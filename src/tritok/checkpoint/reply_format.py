"""Finds out how a checkpoint's model writes its replies. A format counts only if it reads the template's own turns."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tritok.checkpoint.model import Checkpoint
from tritok.checkpoint.template.message_keys import after_call, tokens_in_turn, with_other_reasoning_tags
from tritok.checkpoint.template.probe import TemplateProbe, probe_forms
from tritok.checkpoint.template.sample_turns import before_user_turn, dropped_up_to, prompt_with_tools, write_samples
from tritok.errors import TritokError
from tritok.formats.derive import after_reasoning, derive_calls, derive_reasoning, with_answer_markers, with_blocks
from tritok.formats.described import described_calls, described_wrapper, paired_reasoning_tokens
from tritok.formats.files import from_response_template, read_format
from tritok.formats.samples import ANSWER, THOUGHT, Comparer, Fit, Samples, fit_of_calls, reads_answers
from tritok.formats.spec import CALL_FORMATS, REASONING_FORMATS, CallForm, Known, ReplyFormat, filled
from tritok.settings import Settings

log = logging.getLogger(__name__)

_THINKING_TAG = re.compile(r"</((?:\w+:)?(?:think|thinking|thought|reasoning))>")
_ABOUT_CALLS = re.compile("tool|call|func", re.IGNORECASE)
_ABOUT_RESULTS = re.compile("response|result|output", re.IGNORECASE)
_METADATA_LAYOUTS = ("glm4", "chatglm3")
_ROUND_TRIP = "reading back the template's own turns"


@dataclass(frozen=True)
class FoundFormat:
    """`format.calls` starts with the form that guides write."""

    format: ReplyFormat
    samples: Samples
    # A known format's name, "derived" or "custom"; empty where calls stay text. Then what showed it.
    call_format: str = ""
    source: str = ""
    # What the model writes after its reasoning, if it has any, and before the answer's words.
    before_answer: str = ""
    # What it writes between the answer's words and its stop token.
    after_answer: str = ""
    # What it writes after its reasoning, and before the first marker of its calls.
    before_calls: str = ""
    # What it writes to open its reasoning, and what the template writes in place of reasoning where there is none.
    before_reasoning: str = ""
    no_reasoning: str = ""
    has_parallel_calls: bool = True
    # The control tokens that the model writes inside a turn, whatever the flags say of reading them.
    own_tokens: frozenset[str] = frozenset()
    # Whether the template shows tools to the model, while nothing reads its calls.
    has_unread_calls: bool = False
    # Whether a call's id must have the tool's name in it.
    name_in_id: bool = False


def find_format(checkpoint: Checkpoint, settings: Settings, known: Mapping[str, Known] = CALL_FORMATS) -> FoundFormat:
    found = _Finder(checkpoint, settings, known).find()
    if found.has_unread_calls:
        log.warning(
            "warning: The chat template takes tools, but no format reads its calls back, so they stay in the reply's "
            "text. Describe the format in a file, and pass it with --reply-format. `tritok inspect` shows a sample."
        )
    if found.format.unexplained:
        log.warning(
            "warning: The chat template writes %s in an assistant's turn, but no reply format explains that. Such "
            "tokens stay in the reply's text, and tritok_unexplained_tokens_total counts them. If they mark "
            "reasoning or calls, describe them in a file, and pass it with --reply-format.",
            ", ".join(found.format.unexplained),
        )
    return found


class _Finder:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, known: Mapping[str, Known]) -> None:
        self._checkpoint, self._settings, self._known = checkpoint, settings, known
        self._control = checkpoint.tokenizer.control
        self._compare = Comparer(self._control)
        self._stops = list(filter(None, (checkpoint.tokenizer.decode([stop]) for stop in checkpoint.stop_ids)))
        self._text, self._takes_tools, self._name_in_id = "", False, False
        self._samples = self._without_tools = Samples()
        # Whether a call's name is the first line of its turn.
        self._metadata_calls = checkpoint.layout in _METADATA_LAYOUTS
        self._framing: set[str] = set(self._stops)
        self._probe: TemplateProbe | None = None
        template = checkpoint.template
        if template:
            forms = probe_forms(template, True)
            self._probe = TemplateProbe(template, forms.shows_tools, probe_forms(template, forms.shows_tools))
            self._text = template.text() + template.text(tools=True)
            self._takes_tools, self._name_in_id = forms.shows_tools, forms.name_in_id
            self._metadata_calls = forms.metadata_calls
            self._framing.update(self._control.findall(before_user_turn(template)))
            self._without_tools = write_samples(template, False, self._stops, self._compare)
            self._samples = write_samples(template, True, self._stops, self._compare)
            if not self._samples.turns:
                self._samples = self._without_tools

    def find(self) -> FoundFormat:
        settings, turns = self._settings, self._samples.turns
        frame = self._frame(self._samples).joined(self._frame(self._without_tools))
        if self._probe and frame.reasoning_open:
            frame = with_other_reasoning_tags(frame, self._probe, self._text)
        written, name, source = self._calls(frame, self._own_format(frame))
        written = self._with_placement(with_blocks(written, self._samples, self._compare))
        own_tokens = set(written.with_tokens(self._control).tokens)
        written = written.joined(ReplyFormat(unexplained=self._unexplained(own_tokens)))
        if not name:
            written = replace(written, calls=(), turn_end=(), tokens=self._tokens_of_calls())
            own_tokens.update(written.tokens)
        answer = turns.get("answer", "")
        no_reasoning = answer.removesuffix(after_reasoning(answer, written))
        before_answer = self._before_answer(written)
        before_calls = self._before_calls(written)
        after_answer = answer.partition(ANSWER)[2].rstrip()
        if after_answer.strip() not in written.answer_close:
            after_answer = ""
        if settings.reasoning_parser == "none":
            written = written.without_reasoning()
        return FoundFormat(
            format=written.with_tokens(self._control),
            samples=self._samples,
            call_format=name,
            source=source,
            before_answer=before_answer,
            after_answer=after_answer,
            before_calls=before_calls,
            before_reasoning=self._before_reasoning(written),
            no_reasoning=no_reasoning,
            has_parallel_calls="two_calls" in turns or "call" not in turns,
            own_tokens=frozenset(own_tokens - self._framing),
            has_unread_calls=not name and self._takes_tools and settings.tool_parser != "none",
            name_in_id=self._name_in_id,
        )

    def _with_placement(self, written: ReplyFormat) -> ReplyFormat:
        """Adds what says where else in a reply its markers count."""
        added = self._checkpoint.tokenizer.added
        firsts = [self._control.match(text.strip()) for text in (*written.reasoning_open, *written.reasoning_close)]
        special = dict.fromkeys(token[0] for token in firsts if token and token[0] in added and added[token[0]].special)
        more = ReplyFormat(special=tuple(special), turn_end=self._samples.turn_end)
        if self._probe and written.reasoning_open and not (written.answer_open or written.answer_wrapper):
            more = replace(more, answer_wrapper=described_wrapper(self._text, after_call(self._probe)))
        return written.joined(more)

    def _unexplained(self, explained: set[str]) -> tuple[str, ...]:
        """The control tokens that the template writes in an assistant's turn, and that are not `explained`."""
        if not self._probe:
            return ()
        known = explained | self._framing | set(self._control.findall(self._samples.header))
        turns = [*self._samples.turns.values(), *self._without_tools.turns.values(), self._samples.any_call]
        tokens = set(self._control.findall("\n".join(turns))) - known
        return tuple(sorted(tokens | tokens_in_turn(self._probe, self._text, self._control, known | tokens)))

    def _frame(self, samples: Samples) -> ReplyFormat:
        """The markers of reasoning and of the answer."""
        by_signs = self._reasoning_by_signs()
        for reasoning in (derive_reasoning(samples, self._compare), by_signs, ReplyFormat()):
            if self._settings.reasoning_parser in REASONING_FORMATS:
                reasoning = reasoning.joined(REASONING_FORMATS[self._settings.reasoning_parser])
            frame = with_answer_markers(reasoning or by_signs, samples)
            if reads_answers(frame.with_tokens(self._control), samples):
                return frame
        return REASONING_FORMATS.get(self._settings.reasoning_parser, by_signs)

    def _reasoning_by_signs(self) -> ReplyFormat:
        """Many templates drop reasoning from every turn. They still name its markers, to do that or to open it."""
        for written in REASONING_FORMATS.values():
            if any(marker.strip() in self._text for marker in written.markers()):
                return written
        tag = _THINKING_TAG.search(self._text)
        if tag:
            return ReplyFormat(reasoning_open=(f"<{tag[1]}>",), reasoning_close=(tag[0],))
        paired = paired_reasoning_tokens(self._control.findall(self._text))
        if paired:
            return paired
        closer = ""
        if self._checkpoint.template:
            closer = dropped_up_to(self._checkpoint.template)
        # The prompt opens the reasoning, or else the model does, with the closer's counterpart.
        opener = self._without_tools.prompt_ending.strip() or closer.replace("/", "", 1)
        if closer and closer not in opener:
            return ReplyFormat(reasoning_open=(opener,), reasoning_close=(closer,))
        return ReplyFormat()

    def _own_format(self, frame: ReplyFormat) -> tuple[ReplyFormat, str] | None:
        """The user's format or else the checkpoint's, and which it is."""
        if self._settings.reply_format:
            written = self._without_stops(read_format(self._settings.reply_format))
            if written.calls and self._settings.tool_parser not in ("auto", "none"):
                raise TritokError("--reply-format and --tool-parser both give a format of calls. Leave one out.")
            if written.calls and self._fit(_over(written, frame)) is Fit.WRONG:
                log.warning(
                    "warning: --reply-format does not read back the calls that the chat template writes. "
                    "It is used as given. `tritok inspect` shows a sample to compare it with."
                )
            return written, "--reply-format"
        template = self._checkpoint.folder.tokenizer_config.get("response_template")
        if not template:
            return None
        try:
            written = self._without_stops(from_response_template(template))
            whole = _over(written, frame).with_tokens(self._control)
            if not reads_answers(whole, self._samples) or (written.calls and self._fit(whole) is Fit.WRONG):
                raise ValueError("it does not read back the turns that the chat template writes.")
        except ValueError as error:
            log.warning(
                "warning: response_template in tokenizer_config.json is not used: %s "
                "The format is taken from the chat template. --reply-format FILE overrides that.",
                error,
            )
            return None
        return written, "response_template in tokenizer_config.json"

    def _without_stops(self, written: ReplyFormat) -> ReplyFormat:
        """A stop token never reaches the parser, so no marker can wait for one."""

        def cut(marker: str) -> str:
            for stop in self._stops:
                marker = marker.partition(stop)[0]
            return marker

        forms = [replace(form, close=cut(form.close), section_close=cut(form.section_close)) for form in written.calls]
        closers = [cut(marker) for marker in written.answer_close]
        return replace(written, calls=tuple(forms), answer_close=tuple(text for text in closers if text.strip()))

    def _calls(self, frame: ReplyFormat, own: tuple[ReplyFormat, str] | None) -> tuple[ReplyFormat, str, str]:
        """The whole format, and `FoundFormat`'s `call_format` and `source`."""
        flag = self._settings.tool_parser
        if own:
            frame = _over(own[0], frame)
        if flag in CALL_FORMATS:
            return self._with_known(frame, CALL_FORMATS[flag]), flag, "--tool-parser"
        if own and frame.calls:
            written, name, source = frame, "custom", own[1]
        elif self._metadata_calls:
            written, name, source = frame.joined(CALL_FORMATS["glm4"].format), "glm4", "the chat layout"
        elif "call" in self._samples.turns:
            written, name, source = *self._by_round_trip(frame), _ROUND_TRIP
        else:
            written, name, source = *self._by_signs(frame), "its markers, since the template writes no calls"
        if flag == "none" or not name:
            return written, "", ""
        return written, name, source

    def _by_round_trip(self, frame: ReplyFormat) -> tuple[ReplyFormat, str]:
        derived, fit = frame, Fit.WRONG
        for guess in derive_calls(frame, self._samples, self._compare):
            candidate = frame.joined(guess)
            candidate_fit = self._fit(candidate)
            if candidate_fit > fit:
                derived, fit = candidate, candidate_fit
            if fit is Fit.EXACTLY:
                break
        # The template's own spelling stays first, and a known format adds the others that its models use.
        for name, known in self._known.items():
            # The parser takes other separators too, so reading the calls back does not show that this one is used.
            form = known.format.calls[0]
            if form.is_bare and form.separator.strip() not in self._samples.turns.get("two_calls", form.separator):
                continue
            if self._fit(frame.joined(known.format)) >= max(fit, Fit.PARTLY):
                return self._with_prompted(derived.joined(known.format)), name
        if fit is Fit.WRONG:
            return frame, ""
        return self._with_prompted(derived), "derived"

    def _with_prompted(self, written: ReplyFormat) -> ReplyFormat:
        """A template may write bare calls in history, and yet tell the model to put a marker before its own."""
        if written.calls[0].is_bare:
            for known in self._known.values():
                if not known.format.calls[0].is_bare and _has_signs(known, self._text):
                    return known.format.joined(written)
        return written

    def _by_signs(self, frame: ReplyFormat) -> tuple[ReplyFormat, str]:
        name = self._known_by_signs(self._text)
        if not name and self._takes_tools and self._checkpoint.template:
            described = described_calls(prompt_with_tools(self._checkpoint.template))
            if described:
                return frame.joined(described), "derived"
            name = self._known_by_signs(" ".join(self._checkpoint.tokenizer.added))
        if not name:
            return frame, ""
        return frame.joined(self._known[name].format), name

    def _known_by_signs(self, text: str) -> str:
        return next((name for name, known in self._known.items() if _has_signs(known, text)), "")

    def _with_known(self, frame: ReplyFormat, known: Known) -> ReplyFormat:
        """The form that reads the template's calls goes first."""
        forms = sorted(known.format.calls, key=lambda form: -self._fit(replace(frame, calls=(form,))))
        return frame.joined(replace(known.format, calls=tuple(forms)))

    def _fit(self, written: ReplyFormat) -> Fit:
        return fit_of_calls(written.with_tokens(self._control), self._samples)

    def _tokens_of_calls(self) -> tuple[str, ...]:
        """The special tokens that must stay in the text, for a client to read the calls itself."""
        tokens = set(self._control.findall(self._samples.any_call))
        for text in self._checkpoint.tokenizer.added:
            if _ABOUT_CALLS.search(text) and not _ABOUT_RESULTS.search(text) and self._control.fullmatch(text):
                tokens.add(text)
        return tuple(sorted(tokens.difference(self._stops)))

    def _before_reasoning(self, written: ReplyFormat) -> str:
        before = self._samples.turns.get("thought_answer", "").partition(THOUGHT)[0].rstrip()
        if written.opens_reasoning(before) or not written.reasoning_open:
            return before
        return filled(written.reasoning_open[0])

    def _before_answer(self, written: ReplyFormat) -> str:
        before = after_reasoning(self._samples.turns.get("answer", ""), written).rpartition(ANSWER)[0]
        if any(opener.strip() and opener.strip() in before for opener in written.answer_open):
            return before
        return ""

    def _before_calls(self, written: ReplyFormat) -> str:
        if not written.calls:
            return ""
        form: CallForm = written.calls[0]
        turn = after_reasoning(self._samples.turns.get("call", ""), written)
        before, found, _ = turn.partition(filled(form.opening).strip() or "\0")
        return before if found and before.strip() else ""


def _has_signs(known: Known, text: str) -> bool:
    return bool(known.signs) and all(sign in text for sign in known.signs)


def _over(own: ReplyFormat, frame: ReplyFormat) -> ReplyFormat:
    """A format that someone wrote, with the template's markers for what it leaves unsaid."""
    if own.reasoning_open:
        # The template's closer has the white space that a prompt must write, so it goes first if it is the same one.
        closers = [closer.strip() for closer in own.reasoning_close]
        same = tuple(closer for closer in frame.reasoning_close if closer.strip() in closers)
        frame = replace(frame, reasoning_open=(), reasoning_close=same)
    return frame.joined(own)
