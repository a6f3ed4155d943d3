"""Errors of tokenizers in a preprocessing or postprocessing model."""

from tritok.check.known_errors.entry import INTO, NOT_AN_INTEGER, KnownError

_OWN_TOKENIZER = "a tokenizer that is read from the checkpoint's files, without its code."

ERRORS = (
    KnownError(
        "token-text-as-id",
        NOT_AN_INTEGER + r"""(?:np\.str_\(|b)?['"](?:<[^'"]{1,60}>|\[[^'"]{1,60}\])['"]""",
        "Preprocessing uses a token's text where its id belongs, most often as the pad or end id.",
        "an integer; `tritok inspect MODEL` shows the right ones.",
        INTO,
    ),
    KnownError(
        "no-end-token",
        r"Input None is not valid|TextEncodeInput must be Union",
        "The tokenizer was given None: it names no eos or pad token, as Qwen 1's does, or no chat template was found.",
        "the end and pad ids from the checkpoint's other files; `tritok inspect MODEL` shows them.",
        INTO,
    ),
    KnownError(
        "pad-id",
        r"tokenizer does not have a padding token|TypeError.{0,80}?pad_token|pad_token_id.{0,80}?\blist\b",
        "The checkpoint has no pad token, or a list of end ids was taken for one.",
        "one integer as the pad id.",
        INTO,
    ),
    KnownError(
        "tokenizer-code-outdated",
        r"_pad\(\) got an unexpected keyword argument|Tokenizer' object has no attribute '(?:sp_model|tokenizer)'",
        "The checkpoint's own tokenizer code was written for an older transformers.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "tokenizer-needs-code",
        r"Tokenizer class \w{1,80} does not exist or is not currently imported"
        r"|contains custom code which must be executed",
        "The tokenizer's class is in the checkpoint's own code, or in a newer transformers.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "pad-token-read-only",
        r"can't set attribute '(?:pad|eos)_token'|property '(?:pad|eos)_token' of '\w{1,80}' object has no setter",
        "The stage sets a special token that this tokenizer keeps read-only, as ChatGLM's does.",
        _OWN_TOKENIZER,
        INTO,
    ),
    KnownError(
        "id-outside-vocabulary",
        r"out of range integral type conversion attempted|piece id is out of range|no entry found for key",
        "The tokenizer was asked to decode an id that it lacks: -1, or one of the engine's padding rows.",
        "a decoder that passes over such ids.",
        INTO,
    ),
)
