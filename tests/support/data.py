"""Where test data comes from: a folder of real checkpoints beside the checkout, and the makers' own wheels."""

import json
import os
import subprocess
import sys
import zipfile
from functools import cache
from pathlib import Path

import pytest
import tokenizers
from filelock import FileLock

from tritok import Processor
from tritok.checkpoint.files import locate
from tritok.checkpoint.tokenizer.token_bytes import byte_level_bytes
from tritok.preprocessing.request import rows_of_body
from tritok.settings import Settings

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DOWNLOADS = Path(sys.prefix) / "test-downloads"


def unavailable(reason):
    """Skips the test, except in CI, where nothing may be missing."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def before_download():
    if os.environ.get("TRITOK_QUICK_TESTS"):
        pytest.skip("--quick downloads nothing")


def from_hub(name, weights=False):
    before_download()
    return locate(name, weights=weights)


def served_dtype(folder):
    """The type in which the `transformers` backend loads these weights on this machine."""
    from tritok.engines.hf.backend import choose_dtype

    return choose_dtype(folder, Settings())


def shared(relative):
    path = SHARED / relative
    if not path.exists():
        unavailable(f"needs ../shared/{relative} beside the checkout")
    return path


def checkpoint(name):
    return shared(f"checkpoints/{name}")


def wheel_file(requirement):
    before_download()
    folder = DOWNLOADS / requirement
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not any(folder.glob("*.whl")):
            subprocess.run(
                [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", folder, requirement], check=True
            )
    return next(folder.glob("*.whl"))


def from_wheel(requirement, member):
    """One file out of a wheel on PyPI, without installing it."""
    with zipfile.ZipFile(wheel_file(requirement)) as wheel:
        return wheel.read(member)


def make_folder(path, files=(), base=None):
    """A checkpoint of links to `base`'s files, with `files` on top: bytes, text, JSON, or None to leave one out."""
    files = dict(files)
    path.mkdir(parents=True, exist_ok=True)
    for source in Path(base).iterdir() if base else ():
        if source.name not in files:
            (path / source.name).symlink_to(source.resolve())
    for name, content in files.items():
        if content is not None:
            text = content if isinstance(content, (bytes, str)) else json.dumps(content)
            (path / name).parent.mkdir(exist_ok=True)
            (path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def edited(base, name, **changes):
    """`files` for `make_folder`: one of `base`'s configs with some keys changed."""
    path = Path(base) / name
    return {name: {**(json.loads(path.read_text()) if path.exists() else {}), **changes}}


def make_byte_model(path):
    """A checkpoint that needs no download: each byte is its own token, and chats are ChatML."""
    letters = {byte_level_bytes(letter)[0]: letter for letter in tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letters[byte]: byte for byte in range(256)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    template = (
        "{% if tools %}{{ tools | tojson }} <tool_call>{% endif %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{{ opening }}{{ ending }}{% endif %}"
    )
    config = {"eos_token": "<|im_end|>", "chat_template": template}
    return make_folder(path, {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": config})


@cache
def processor(model, **settings):
    return Processor(Settings(model=str(model), **settings))


def preprocessor(model, **settings):
    return processor(model, **settings).preprocessor


def prepare(model, settings=(), **body):
    """The first prompt of a /generate body."""
    loaded = processor(model, **dict(settings))
    prompt = loaded.preprocessor.prepare(rows_of_body(body))[0]
    loaded.guide_checker.check(prompt)
    return prompt


def ids_of(model, settings=(), **body):
    return prepare(model, settings, **body).ids.tolist()


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}
