"""Reads the folder that `trtllm-build` writes."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritok.checkpoint.files import read_json
from tritok.contract.releases import Version
from tritok.errors import TritokError
from tritok.support.parsing import as_path

_MOST_RANKS = 4096


@dataclass(frozen=True)
class Engine:
    path: Path
    # None in the layout before 0.8, which does not record it.
    version: Version | None
    dtype: str
    logits_dtype: str
    vocab_size: int
    rank_files: tuple[str, ...]
    max_batch_size: int
    max_beam_width: int
    max_input_len: int
    max_seq_len: int
    max_num_tokens: int
    prompt_table_rows: int
    packed_input: bool
    attention_plugin: bool
    paged_kv_cache: bool
    context_fmha: bool
    paged_context_fmha: bool
    # For the decoder of an encoder-decoder model, the encoder's longest input; else 0.
    max_encoder_input_len: int
    # The modules that an adapter may change; none where it was built without LoRA.
    lora_modules: tuple[str, ...] = ()
    max_lora_rank: int = 0
    gathers_context_logits: bool = False
    gathers_generation_logits: bool = False
    # Such as Qwen2ForCausalLM; empty if it is not recorded.
    architecture: str = ""

    @property
    def ranks(self) -> int:
        return len(self.rank_files)

    def prompt_limit(self, chunked_context: bool = False) -> int:
        """The runtime's own rule. `max_input_len` seldom matters."""
        if self.max_encoder_input_len:
            return self.max_encoder_input_len
        longest = self.max_seq_len - 1
        if chunked_context and self.paged_context_fmha:
            return longest
        if self.context_fmha and self.packed_input:
            return min(longest, self.max_num_tokens or longest)
        return min(longest, self.max_input_len or longest)

    def tensorrt_of(self, name: str) -> tuple[int, ...]:
        """The TensorRT that wrote a rank file. The header is undocumented, so anything odd gives ()."""
        try:
            with (self.path / name).open("rb") as stream:
                header = stream.read(27)
        except OSError:
            return ()
        plausible = len(header) == 27 and header[:4] in (b"ftrt", b"ptrt") and 8 <= header[24] <= 20
        return tuple(header[24:]) if plausible else ()


def read_engine(path: Path) -> Engine:
    """Raises `TritokError` for a folder that is no engine."""
    path = as_path(path).absolute()
    if not path.is_dir():
        raise TritokError(f"{path} is a file, not an engine's folder." if path.exists() else f"{path} does not exist.")
    if not (path / "config.json").exists():
        if (path / "decoder/config.json").exists():
            return read_engine(path / "decoder")
        below = next((found.parent for found in path.glob("*/rank0.engine")), None)
        raise TritokError(f"{path} is no engine: it has no config.json." + f" There is one in {below}." * bool(below))
    config = read_json(path / "config.json")
    legacy = _part(config, "builder_config")
    build = _part(config, "build_config") or legacy
    model = _part(config, "pretrained_config") or legacy
    if not build:
        kind = "a converted checkpoint, not yet built" if "mapping" in config else "a checkpoint or something else"
        raise TritokError(f"{path} is no engine: its config.json has no build_config, so it is {kind}.")
    if legacy.get("model_name") == "multiModal":
        raise TritokError(f"{path} is a vision encoder's engine, not the language model's.")
    plugins = _part(build, "plugin_config") or _part(config, "plugin_config")
    max_input_len = _number(build, "max_input_len")
    max_seq_len = _number(build, "max_seq_len")
    if not max_seq_len and _number(build, "max_output_len"):
        max_seq_len = max_input_len + _number(build, "max_output_len")
    paged = [bool(plugins["paged_kv_cache"])] if plugins.get("paged_kv_cache") is not None else []
    if build.get("kv_cache_type") is not None:
        paged.append(str(build["kv_cache_type"]).lower().endswith("paged"))
    engine = Engine(
        path=path,
        version=Version.parse(config.get("version")),
        dtype=str(model.get("dtype") or model.get("precision")),
        logits_dtype=str(model.get("logits_dtype") or "float32"),
        vocab_size=_number(model, "vocab_size"),
        rank_files=_legacy_rank_files(legacy) if build is legacy else _rank_files(_part(model, "mapping")),
        max_batch_size=_number(build, "max_batch_size"),
        max_beam_width=_number(build, "max_beam_width") or 1,
        max_input_len=max_input_len,
        max_seq_len=max_seq_len or _number(model, "max_position_embeddings"),
        max_num_tokens=_number(build, "max_num_tokens"),
        prompt_table_rows=_number(build, "max_prompt_embedding_table_size"),
        packed_input=bool(plugins.get("remove_input_padding")),
        attention_plugin=bool(plugins.get("gpt_attention_plugin")),
        paged_kv_cache=bool(paged) and all(paged),
        context_fmha=bool(plugins.get("context_fmha") or plugins.get("context_fmha_type")),
        paged_context_fmha=bool(plugins.get("use_paged_context_fmha")),
        max_encoder_input_len=_number(build, "max_encoder_input_len") * (model.get("architecture") == "DecoderModel"),
        lora_modules=_lora_modules(_part(build, "lora_config"), plugins),
        max_lora_rank=_number(_part(build, "lora_config"), "max_lora_rank"),
        gathers_context_logits=bool(build.get("gather_context_logits")),
        gathers_generation_logits=bool(build.get("gather_generation_logits")),
        architecture=str(model.get("architecture") or ""),
    )
    for name in ("vocab_size", "max_batch_size", "max_seq_len"):
        if not getattr(engine, name):
            raise TritokError(f"{path / 'config.json'} is no engine's: it has no positive {name}.")
    return engine


def _part(config: dict[str, Any], key: str) -> dict[str, Any]:
    value = config.get(key)
    return value if isinstance(value, dict) else {}


def _number(config: dict[str, Any], key: str) -> int:
    value = config.get(key)
    return value if type(value) is int and 0 < value < 2**31 else 0


def _lora_modules(lora: dict[str, Any], plugins: dict[str, Any]) -> tuple[str, ...]:
    modules = lora.get("lora_target_modules")
    if not plugins.get("lora_plugin") or not isinstance(modules, list):
        return ()
    return tuple(map(str, modules))


def _rank_files(mapping: dict[str, Any]) -> tuple[str, ...]:
    tensor, pipeline, context = (_number(mapping, f"{kind}_size") or 1 for kind in ("tp", "pp", "cp"))
    ranks = max(_number(mapping, "world_size"), tensor * pipeline * context)
    return tuple(f"rank{rank}.engine" for rank in range(min(ranks, _MOST_RANKS)))


def _legacy_rank_files(builder: dict[str, Any]) -> tuple[str, ...]:
    tensor, pipeline = (_number(builder, f"{kind}_parallel") or 1 for kind in ("tensor", "pipeline"))
    stem = f"{builder.get('name')}_{builder.get('precision')}_tp{tensor}" + f"_pp{pipeline}" * (pipeline > 1)
    return tuple(f"{stem}_rank{rank}.engine" for rank in range(min(tensor * pipeline, _MOST_RANKS)))
