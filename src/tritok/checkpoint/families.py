"""What some families keep in their Python instead of their files, as rows of data."""

from dataclasses import dataclass

from tritok.checkpoint.files import Folder, token_text

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
THREE_DIGIT_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CAPITALS = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}"
_SMALL_LETTERS = r"\p{Ll}\p{Lm}\p{Lo}\p{M}"


def _split_by_case(capitals: str, small: str, after_punctuation: str) -> str:
    """A pattern that starts a new word at a capital letter. The arguments are the insides of character classes."""
    lead = r"[^\r\n\p{L}\p{N}]?"
    return (
        f"{lead}[{capitals}]*[{small}]+{_CONTRACTION}|{lead}[{capitals}]+[{small}]*{_CONTRACTION}"
        rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[{after_punctuation}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_NOT_HAN = r"&&[^\p{Han}]"
_KIMI_SPLIT = r"[\p{Han}]+|" + _split_by_case(_CAPITALS + _NOT_HAN, _SMALL_LETTERS + _NOT_HAN, r"\r\n")
_LLAMA4_SPLIT = _split_by_case(_CAPITALS, _SMALL_LETTERS, r"\r\n/")


@dataclass(frozen=True)
class Family:
    name: str
    # Recognised by the vocabulary file's format and its number of entries.
    format: str = ""
    entries: int = 0
    # Tokenizer classes, kept as a checkpoint's own code, that this row stands in for.
    classes: tuple[str, ...] = ()
    # Control tokens that follow the file's entries, in order.
    specials: tuple[str, ...] = ()
    # How many more follow those, each named after its id.
    spare: int = 0
    # Specials that are bare words. They are matched in text only as part of the prefix.
    unmatched: tuple[str, ...] = ()
    prefix: tuple[str, ...] = ()
    # Whether a SentencePiece BOS is added when `add_bos_token` is not set.
    bos: bool = True
    split: str = ""
    nfc: bool = False
    eos: tuple[str, ...] = ()
    pad: str = ""
    layout: str = ""

    def control_tokens(self, entries: int) -> dict[int, str]:
        """By id, for a file of this many entries."""
        tokens = dict(enumerate(self.specials, entries))
        first_spare = entries + len(tokens)
        return tokens | {n: f"<|reserved_token_{n}|>" for n in range(first_spare, first_spare + self.spare)}


_QWEN_SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_CHATGLM_SPECIALS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")


def _reserved(group: str, first: int, last: int) -> tuple[str, ...]:
    return tuple(f"<|{group}reserved_special_token_{n}|>" for n in range(first, last + 1))


_LLAMA3_SPECIALS = (
    *("<|begin_of_text|>", "<|end_of_text|>", *_reserved("", 0, 1), "<|finetune_right_pad_id|>", "<|step_id|>"),
    *("<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>", "<|python_tag|>", "<|image|>"),
    *_reserved("", 2, 245),
)
_LLAMA4_SPECIALS = (
    *("<|begin_of_text|>", "<|end_of_text|>", "<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>"),
    *("<|header_start|>", "<|header_end|>", "<|eom|>", "<|eot|>", "<|step|>", *_reserved("text_post_train_", 0, 5)),
    *("<|python_start|>", "<|python_end|>", "<|finetune_right_pad|>", *_reserved("text_post_train_", 8, 68)),
    *("<|image_start|>", "<|image_end|>", *_reserved("vision_", 0, 1), "<|tile_x_separator|>", "<|tile_y_separator|>"),
    *(*_reserved("vision_", 2, 5), "<|image|>", *_reserved("vision_", 6, 6), "<|patch|>"),
    *_reserved("vision_", 7, 1047),
    *(*_reserved("reasoning_", 0, 7), "<|reasoning_thinking_start|>", "<|reasoning_thinking_end|>"),
    *_reserved("", 0, 903),
)

GENERIC = Family("generic")
# Its file has its own pattern and control tokens.
TEKKEN = Family("tekken", prefix=("<s>",), eos=("</s>",), pad="<pad>")
QWEN2 = Family("qwen2", "vocab.json", 151_643, specials=_QWEN_SPECIALS, eos=("<|endoftext|>",))
CHATGLM3 = Family(
    "chatglm3",
    "sentencepiece",
    64_789,
    ("ChatGLMTokenizer",),
    specials=(*_CHATGLM_SPECIALS, *_GLM_ROLES),
    unmatched=("sop", "eop"),
    prefix=("[gMASK]", "sop"),
    eos=("</s>", "<|user|>", "<|observation|>"),
    pad="<unk>",
    layout="chatglm3",
)
CHATGLM2 = Family(
    "chatglm2",
    classes=CHATGLM3.classes,
    specials=_CHATGLM_SPECIALS,
    unmatched=CHATGLM3.unmatched,
    prefix=CHATGLM3.prefix,
    eos=("</s>",),
    pad="<unk>",
    layout="chatglm2",
)
FAMILIES = (
    Family(
        "qwen1",
        "tiktoken",
        151_643,
        ("QWenTokenizer",),
        specials=(*_QWEN_SPECIALS, *(f"<|extra_{n}|>" for n in range(205))),
        split=QWEN_SPLIT,
        nfc=True,
        eos=("<|endoftext|>", "<|im_start|>"),
        layout="chatml",
    ),
    Family(
        "glm4",
        "tiktoken",
        151_329,
        ("ChatGLM4Tokenizer",),
        specials=(
            *("<|endoftext|>", "[MASK]", "[gMASK]", "[sMASK]", "<sop>", "<eop>"),
            *_GLM_ROLES,
            *("<|begin_of_image|>", "<|end_of_image|>", "<|begin_of_video|>", "<|end_of_video|>"),
        ),
        prefix=("[gMASK]", "<sop>"),
        split=THREE_DIGIT_SPLIT,
        eos=("<|endoftext|>", "<|user|>", "<|observation|>"),
        pad="<|endoftext|>",
        layout="glm4",
    ),
    # Kimi's releases name their other control tokens in tokenizer_config.json, each in its own way.
    Family(
        "kimi",
        "tiktoken",
        163_584,
        ("TikTokenTokenizer",),
        specials=("[BOS]", "[EOS]"),
        spare=254,
        split=_KIMI_SPLIT,
        eos=("[EOS]",),
    ),
    Family(
        "llama3",
        "tiktoken",
        128_000,
        specials=_LLAMA3_SPECIALS,
        prefix=("<|begin_of_text|>",),
        split=THREE_DIGIT_SPLIT,
        eos=("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>"),
        layout="llama3",
    ),
    Family(
        "llama4",
        "tiktoken",
        200_000,
        specials=_LLAMA4_SPECIALS,
        prefix=("<|begin_of_text|>",),
        split=_LLAMA4_SPLIT,
        eos=("<|end_of_text|>", "<|eom|>", "<|eot|>"),
        layout="llama4",
    ),
    QWEN2,
    CHATGLM3,
    Family("baichuan2", "sentencepiece", 125_696, ("BaichuanTokenizer", "BaiChuanTokenizer"), bos=False),
    Family("internlm2", "sentencepiece", 92_544, ("InternLM2Tokenizer", "InternLMTokenizer")),
    Family("yi", "sentencepiece", 64_000, ("YiTokenizer",), bos=False),
)

# A turn that ends with the key may also end with these, when the model calls a tool.
COMPANION_STOPS = {
    "<|user|>": ("<|observation|>",),
    "<|eot_id|>": ("<|eom_id|>",),
    "<|eot|>": ("<|eom|>",),
    "<|return|>": ("<|call|>",),
}


def tokenizer_class(folder: Folder) -> str:
    """The class that `tokenizer_config.json` names, its own code first, without a `Fast` ending."""
    auto_map = folder.tokenizer_config.get("auto_map")
    entry = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    names = [*(entry if isinstance(entry, list) else [entry]), folder.tokenizer_config.get("tokenizer_class")]
    name = next((name for name in names if isinstance(name, str) and name), "")
    return name.rpartition(".")[2].removesuffix("Fast")


def recognise(folder: Folder, file_format: str, entries: int) -> Family:
    candidates = [family for family in FAMILIES if family.format == file_format]
    named = [family for family in candidates if tokenizer_class(folder) in family.classes]
    if named:
        matches = [family for family in named if _is_whole(folder, family, entries)]
    else:
        matches = [family for family in candidates if family.entries == entries]
    if not matches:
        return GENERIC
    if matches[0] is CHATGLM3 and _is_chatglm2(folder):
        return CHATGLM2
    return matches[0]


def _is_whole(folder: Folder, family: Family, entries: int) -> bool:
    """Tells a vocabulary that was pruned or extended from one that was cut off."""
    # A SentencePiece file shows that by itself.
    if family.format == "sentencepiece" or entries == family.entries:
        return True
    declared = folder.tokenizer_config.get("added_tokens_decoder")
    return isinstance(declared, dict) and token_text(declared.get(str(entries))) == family.specials[0]


def _is_chatglm2(folder: Folder) -> bool:
    """ChatGLM 2 and 3 share a vocabulary. The tokenizer's source, or the saved origin, tells them apart."""
    if folder.has("tokenization_chatglm.py"):
        return b"<|user|>" not in (folder.path / "tokenization_chatglm.py").read_bytes()
    origins = f"{folder.tokenizer_config.get('name_or_path')} {folder.config.get('_name_or_path')}".lower()
    return "chatglm2" in origins and "chatglm3" not in origins
