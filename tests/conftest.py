import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support import loaded_once
from tests.support.data import SMOLLM, from_hub, from_wheel, make_byte_model, make_folder, processor
from tests.support.server import Served
from tritok.support.memory import resident_bytes, trim_heap

# Tests run side by side, and torch's threads spin while they wait for a core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# With torch and many vocabularies loaded, each full collection is slow.
gc.set_threshold(100_000)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def vocabularies_load_once():
    with pytest.MonkeyPatch.context() as patch:
        loaded_once.install(patch)
        yield


@pytest.fixture(scope="session")
def collected_at():
    return {"bytes": resident_bytes()}


@pytest.fixture(autouse=True)
def vocabularies_are_freed(collected_at):
    """Only a full collection frees a tokenizer. Without this, each worker would come to hold ten gigabytes."""
    yield
    if resident_bytes() > collected_at["bytes"] + 2**30:
        processor.cache_clear()
        gc.collect()
        trim_heap()
        collected_at["bytes"] = resident_bytes()


@pytest.fixture(scope="session")
def smollm():
    return from_hub(SMOLLM, weights=True)


@pytest.fixture(scope="session")
def byte_model(tmp_path_factory):
    return make_byte_model(tmp_path_factory.mktemp("byte_model"))


def qwen1(path, chat_format):
    generation = {"chat_format": chat_format, "eos_token_id": 151643, "pad_token_id": 151643}
    files = {
        "qwen.tiktoken": from_wheel("dashscope==2.0.2", "dashscope/resources/qwen.tiktoken"),
        "config.json": {"model_type": "qwen", "vocab_size": 151936, "max_position_embeddings": 8192},
        "generation_config.json": generation | {"do_sample": True, "top_k": 0, "top_p": 0.8},
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_qwen.QWenTokenizer", None]}},
    }
    return make_folder(path, files)


@pytest.fixture(scope="session")
def qwen_chat(tmp_path_factory):
    """Qwen-7B-Chat's tokenizer: a byte-level vocabulary."""
    return qwen1(tmp_path_factory.mktemp("qwen_chat"), "chatml")


@pytest.fixture(scope="session")
def qwen_base(tmp_path_factory):
    return qwen1(tmp_path_factory.mktemp("qwen_base"), "raw")


@pytest.fixture(scope="session")
def mistral(tmp_path_factory):
    """Mistral 7B's `tokenizer.model` and nothing else: a SentencePiece vocabulary."""
    model = from_wheel("mistral-common==1.13.1", "mistral_common/data/tokenizer.model.v1")
    return make_folder(tmp_path_factory.mktemp("mistral"), {"tokenizer.model": model})


@pytest.fixture(scope="session")
def echo(qwen_chat):
    """A server that replies with the prompt."""
    with Served(qwen_chat, "--backend", "echo") as server:
        yield server


@pytest.fixture(scope="session")
def smollm_server():
    """The default deployment."""
    with Served() as server:
        yield server
