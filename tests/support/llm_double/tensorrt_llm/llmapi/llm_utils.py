from dataclasses import dataclass


@dataclass
class DecodingConfig:
    """`decoding_type` chooses a class, for which `kind` stands."""

    max_draft_len: int | None = None
    max_matching_ngram_size: int = 2
    enable_penalty: bool = False
    kind: str = ""


@dataclass
class LoraConfig:
    lora_dir: list = ()
    lora_target_modules: list = ()
    max_lora_rank: int = 64
    max_loras: int | None = None
    max_cpu_loras: int | None = None


def update_llm_args_with_extra_dict(llm_args, llm_args_dict, extra_llm_api_options=None):
    if given := llm_args_dict.get("speculative_config"):
        llm_args_dict["speculative_config"] = DecodingConfig(
            **{k.replace("decoding_type", "kind"): v for k, v in given.items()}
        )
    if given := llm_args_dict.get("lora_config"):
        llm_args_dict["lora_config"] = LoraConfig(**given)
    return llm_args | llm_args_dict
