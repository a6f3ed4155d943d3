"""The backend in front of a running `trtllm-serve`. Only its modules import aiohttp."""

import contextlib
from urllib.parse import urlsplit

from tritok.errors import TritokError

_EXAMPLE = "the address of a running trtllm-serve, such as http://gpu-host:8000"


def engine_address(text: str) -> str:
    """--engine-url as the URL under which /health is. Raises `TritokError`."""
    if not text:
        raise TritokError(f"The remote backend needs --engine-url, {_EXAMPLE}.")
    if "@" in text:
        raise TritokError("--engine-url has a user name, which every client could read in the config. Leave it out.")
    with contextlib.suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        is_plain = not url.query and not url.fragment and not any(map(str.isspace, text))
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and is_plain:
            return url.geturl().rstrip("/").removesuffix("/v1/completions").removesuffix("/v1")
    raise TritokError(f"--engine-url is {text!r}. Give {_EXAMPLE}.")
