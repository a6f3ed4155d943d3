"""Learns what a `trtllm-serve` runs, and whether that fits the checkpoint. The server publishes only two names."""

import asyncio
import logging
from dataclasses import dataclass
from pathlib import PurePath

from tritok.check.files.family import check_adapters
from tritok.checkpoint.adapters import read_adapters
from tritok.checkpoint.model import Checkpoint
from tritok.contract import abilities
from tritok.contract.abilities import Abilities
from tritok.contract.releases import Version
from tritok.engines.remote.client import Client, Json
from tritok.errors import EngineError, NotReadyError, RequestError, TritokError, show
from tritok.settings import Settings

log = logging.getLogger(__name__)

# Before it, the server's default sampler is greedy, whatever a request says.
_OLDEST = (1, 1)
# From here, a request that the executor refuses no longer ends its loop.
_SURVIVES_REFUSALS = (1, 2, 4)
# Vocabularies that are alike on English differ on digits, code and other scripts.
_SAMPLE = (
    "Tides of 1234567890 metres: 潮汐是海水的周期性涨落。 Приливы и отливы, 밀물と引き潮, ज्वार-भाटा, المد والجزر.\n"
    "def tide(port):\n        return {'Tromsø': 3.14159}[port]"
)
# No model starts a reply with this by chance.
_GUIDED_TEXT = "7q3z"
_TRIAL_SECONDS = 60.0


class MisfitError(TritokError):
    """The server answers, and tritok must not use it."""


@dataclass
class Engine:
    version: Version
    # The name that it serves its model under. Empty for a router that does not say.
    model: str
    # None until the first request with a guide.
    heeds_guides: bool | None = None

    @property
    def can(self) -> Abilities:
        return Abilities(abilities.REMOTE, self.version.stage)


async def examine(client: Client, settings: Settings, checkpoint: Checkpoint, is_waived: bool) -> Engine:
    """Raises `NotReadyError`, or `MisfitError`. With `is_waived`, a model that does not fit is only a warning."""
    engine = Engine(await _version(client), await _model_name(client))
    adapters = read_adapters(settings.lora).values()
    faults = [str(finding) for finding in check_adapters(checkpoint.folder, adapters, engine.version)]
    if fault := await _misfit(client, engine, settings, checkpoint):
        faults.append(
            f"The engine serves {engine.model or 'a model'}, which does not fit the checkpoint {settings.model}: "
            f"{fault}. Give tritok the checkpoint that trtllm-serve has loaded."
        )
    if faults and not is_waived:
        raise MisfitError(f"{' '.join(faults)} To go on regardless, pass --skip-version-check.")
    for fault in faults:
        log.warning("overridden: %s", fault)
    if adapters and engine.version.release < (1, 3):
        log.warning("warning: This trtllm-serve applies adapters only if it has `cuda_graph_config: null`.")
    return engine


async def heeds_guides(client: Client, engine: Engine, checkpoint: Checkpoint) -> bool:
    """A server that was started without `guided_decoding_backend` accepts a guide, and drops it."""
    guide = {"response_format": {"type": "regex", "regex": _GUIDED_TEXT}, "max_tokens": 2 * len(_GUIDED_TEXT)}
    try:
        reply = await _trial(client, engine, {"prompt": checkpoint.tokenizer.encode("Say:").tolist(), **guide})
    except RequestError:
        return False
    ids = [token for token in reply["choices"][0]["token_ids"] if token not in checkpoint.stop_ids]
    return checkpoint.tokenizer.decode(ids, skip_special=True).strip() == _GUIDED_TEXT


async def _version(client: Client) -> Version:
    answer = None
    try:
        await client.get("/health")
        answer = await client.get("/version")
    except EngineError as error:
        if isinstance(error, NotReadyError):
            raise
    version = Version.parse(answer.get("version")) if isinstance(answer, dict) else None
    if not version:
        raise MisfitError("The server at --engine-url has no /health and /version. Give the address of trtllm-serve.")
    if version.release < _OLDEST:
        raise MisfitError(f"The engine's version is {version}. The remote backend needs trtllm-serve 1.1 or later.")
    return version


async def _model_name(client: Client) -> str:
    try:
        answer = await client.get("/v1/models")
    except EngineError:
        return ""
    match answer:
        case {"data": [{"id": str(name)}, *_]}:
            return name
    return ""


async def _misfit(client: Client, engine: Engine, settings: Settings, checkpoint: Checkpoint) -> str:
    """How the server's vocabulary differs from the checkpoint's. The names decide only where it has no tokenizer."""
    tokenizer = checkpoint.tokenizer
    own, theirs = len(tokenizer.encode(_SAMPLE)), await _count_tokens(client, engine)
    name = PurePath(engine.model).name.lower()
    is_named_otherwise = name not in settings.model.lower()
    if theirs is None and is_named_otherwise:
        return "the names differ, and the engine has no tokenizer to compare"
    # A tokenizer may put one more space before a text.
    if theirs is not None and abs(theirs - own) > 1:
        return f"its tokenizer makes {theirs} tokens of a text, and the checkpoint's makes {own}"
    if engine.version.stage >= _SURVIVES_REFUSALS:
        # An added token may be a placeholder for media.
        added = {token.id for token in tokenizer.added.values()}
        last = next(n for n in reversed(range(min(tokenizer.size, checkpoint.vocab_size))) if n not in added)
        try:
            await _trial(client, engine, {"prompt": [last, last]})
        except (EngineError, RequestError) as error:
            if "out of range" not in str(error).lower():
                raise NotReadyError(f"The engine cannot generate. {error}") from None
            return f"its vocabulary has no id {last}"
    if is_named_otherwise:
        log.warning("warning: The engine calls its model %s. Only its vocabulary is known to fit.", show(engine.model))
    return ""


async def _count_tokens(client: Client, engine: Engine) -> int | None:
    try:
        reply = await _trial(client, engine, {"prompt": _SAMPLE, "add_special_tokens": False})
    except (EngineError, RequestError) as error:
        if isinstance(error, NotReadyError):
            raise
        return None
    count: int | None = (reply.get("usage") or {}).get("prompt_tokens")
    return count


async def _trial(client: Client, engine: Engine, fields: Json) -> Json:
    body = {"model": engine.model, "max_tokens": 1, "top_k": 1, "detokenize": False} | fields
    try:
        return await asyncio.wait_for(client.complete(body), _TRIAL_SECONDS)
    except asyncio.TimeoutError:
        raise NotReadyError(f"The engine did not answer a short request in {_TRIAL_SECONDS:g} s.") from None
