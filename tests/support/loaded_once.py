"""A real vocabulary takes seconds to load. A test process does that once, and servers do it for themselves."""

from functools import cache, lru_cache

from tests.support.data import SHARED
from tritok.checkpoint.files import Folder
from tritok.checkpoint.tokenizer import fast
from tritok.checkpoint.tokenizer.fast import from_json, from_ranks
from tritok.checkpoint.tokenizer.load import load_tokenizer


def install(patch):
    patch.setattr("tritok.checkpoint.model.load_tokenizer", _load_tokenizer)
    patch.setattr(fast, "from_json", lru_cache(8)(from_json))
    patch.setattr(fast, "from_ranks", lambda ranks, split: _from_ranks(tuple(ranks.items()), split))


def _load_tokenizer(folder, trust_remote_code=False):
    """A folder that a test has made is read afresh. Each caller gets an object of its own."""
    if trust_remote_code or folder.path.parent != SHARED / "checkpoints":
        return load_tokenizer(folder, trust_remote_code)
    loaded = _unedited(folder.path)
    # `copy.copy` would leave the reference tokenizer out.
    own = object.__new__(type(loaded))
    vars(own).update(vars(loaded))
    return own


@cache
def _unedited(path):
    tokenizer = load_tokenizer(Folder(path))
    # It is made on first use, so each copy would make its own.
    assert tokenizer.detokenizer
    return tokenizer


@lru_cache(3)
def _from_ranks(pairs, split):
    return from_ranks(dict(pairs), split)
