"""What some families keep in their Python instead of their files, as rows of data."""

from __future__ import annotations

from dataclasses import dataclass

from tritok.checkpoint.files import Folder

QWEN_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
THREE_DIGIT_SPLIT = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")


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


_QWEN_SPECIALS = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_GLM_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|observation|>")
_CHATGLM_SPECIALS = ("[MASK]", "[gMASK]", "[sMASK]", "sop", "eop")

GENERIC = Family("generic")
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
    # A SentencePiece file shows whether it is whole, so there the class also identifies one that was extended.
    named = [f for f in candidates if file_format == "sentencepiece" and tokenizer_class(folder) in f.classes]
    family = next(iter(named or (f for f in candidates if f.entries == entries)), GENERIC)
    return CHATGLM2 if family is CHATGLM3 and _is_chatglm2(folder) else family


def _is_chatglm2(folder: Folder) -> bool:
    """ChatGLM 2 and 3 share a vocabulary. The tokenizer's source, or the saved origin, tells them apart."""
    if folder.has("tokenization_chatglm.py"):
        return b"<|user|>" not in (folder.path / "tokenization_chatglm.py").read_bytes()
    origins = f"{folder.tokenizer_config.get('name_or_path')} {folder.config.get('_name_or_path')}".lower()
    return "chatglm2" in origins and "chatglm3" not in origins
