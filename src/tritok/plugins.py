"""Loads the user's plugins, and runs them so that one that fails takes only its own request with it."""

import contextlib
import hashlib
import importlib
import inspect
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from tritok.errors import EngineError, RequestError, TritokError, one_line
from tritok.support.parsing import add_pythonpath, as_path

log = logging.getLogger(__name__)

# Each function that a plugin may define, and the arguments that it is called with.
_HOOKS = {"edit_request": ("request",), "reply_filter": ()}
# What a reply filter sees, unless its plugin's `FILTERS` names fewer.
_REPLY_PARTS = ("answer", "reasoning", "calls")


class PluginError(EngineError):
    """A plugin failed on one request."""


@dataclass(frozen=True)
class Plugin:
    # Its file's name or its module's. Clients see it in errors, so it is never a path.
    name: str
    module: ModuleType
    # Of its file, when it was loaded. Two processes run the same plugin if this is the same.
    digest: str

    def defines(self, hook: str) -> bool:
        return hasattr(self.module, hook)

    def filters(self, part: str) -> bool:
        return self.defines("reply_filter") and part in getattr(self.module, "FILTERS", _REPLY_PARTS)

    def edit_request(self, request: dict[str, Any]) -> dict[str, Any]:
        with self.running("edit_request"):
            edited = self.module.edit_request(request)
        if not isinstance(edited, dict):
            raise self.fault(f"edit_request returned {type(edited).__name__}, but must return the request")
        return edited

    def fault(self, what: str) -> PluginError:
        return PluginError(f"The plugin {self.name} failed: {what}.")

    @contextlib.contextmanager
    def running(self, what: str) -> Iterator[None]:
        """The client learns only the type of an exception, whose text may hold what the plugin is there to hide."""
        try:
            yield
        except (RequestError, KeyboardInterrupt):
            raise
        except BaseException as error:  # `sys.exit()` would end the event loop that every stream needs.
            log.error("The plugin %s failed in %s.", self.name, what, exc_info=error)
            raise self.fault(f"{what} raised {type(error).__name__}. The server's log has the details") from error


class ReplyFilter:
    """Passes texts of one part of a reply through each plugin's filter in turn. Each text gets new filters."""

    def __init__(self, plugins: Iterable[Plugin], part: str) -> None:
        self.plugins = [plugin for plugin in plugins if plugin.filters(part)]
        # The filters of the text that has begun.
        self._stages: list[tuple[Plugin, Any]] = []

    def begin(self) -> None:
        """Begins a text, which is then filtered even if it stays empty. Otherwise its first characters begin it."""
        if self._stages:
            return
        for plugin in self.plugins:
            with plugin.running("reply_filter"):
                self._stages.append((plugin, plugin.module.reply_filter()))

    def feed(self, text: str) -> str:
        if not text or not self.plugins:
            return text
        self.begin()
        for plugin, stage in self._stages:
            if text:
                text = _text_from(plugin, stage, "feed", text)
        return text

    def finish(self, text: str = "") -> str:
        """Ends a text with `text`. What one filter held back still passes through those after it."""
        if text:
            self.begin()
        stages, self._stages = self._stages, []
        for plugin, stage in stages:
            if text:
                text = _text_from(plugin, stage, "feed", text)
            text += _text_from(plugin, stage, "finish")
        return text


def _text_from(plugin: Plugin, stage: Any, method: str, *arguments: str) -> str:
    with plugin.running(f"its filter's {method}"):
        text = getattr(stage, method)(*arguments)
    if not isinstance(text, str):
        raise plugin.fault(f"its filter's {method} returned {type(text).__name__}, but must return a string")
    return text


def load_plugins(names: Sequence[str]) -> list[Plugin]:
    """Each name is a file or a module. Raises `TritokError` for one that cannot be used."""
    return [_load(name) for name in names]


def pin_plugin(name: str) -> str:
    """The name by which a process with another working directory finds the same plugin."""
    if _is_path(name):
        return str(as_path(name).absolute())
    # `python -m tritok` imports from the working directory, and Triton does not.
    if Path(f"{name}.py").is_file():
        return str(Path(f"{name}.py").absolute())
    return name


def _is_path(name: str) -> bool:
    return name.endswith(".py") or not all(part.isidentifier() for part in name.split("."))


def _load(name: str) -> Plugin:
    try:
        if _is_path(name):
            shown, module = as_path(name).name, _run_file(as_path(name))
        else:
            add_pythonpath()
            shown, module = name, importlib.import_module(name)
        plugin = Plugin(shown, module, _digest(module))
    except (Exception, SystemExit) as error:
        raise TritokError(
            f"The plugin {name} cannot be loaded ({type(error).__name__}: {one_line(str(error), 300)}). "
            "Correct it, or give --plugin a Python file or a module that exists wherever the model is served."
        ) from error
    _check_hooks(name, plugin)
    if plugin.defines("reply_filter"):
        _check_filters(name, getattr(module, "FILTERS", _REPLY_PARTS))
    return plugin


def _run_file(path: Path) -> ModuleType:
    """The module's name is made up, so that a plugin called `json.py` replaces nothing."""
    module = ModuleType(f"tritok_plugin_{hashlib.sha256(bytes(path)).hexdigest()[:12]}")
    module.__file__ = str(path)
    # Dataclasses and pickle look a class's module up here.
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    return module


def _digest(module: ModuleType) -> str:
    # A module that was imported from an archive has no file of its own.
    with contextlib.suppress(OSError, TypeError):
        return hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).hexdigest()
    return ""


def _check_hooks(name: str, plugin: Plugin) -> None:
    defined = [hook for hook in _HOOKS if plugin.defines(hook)]
    if not defined:
        raise TritokError(f"The plugin {name} defines neither edit_request nor reply_filter. Define one of them.")
    for hook in defined:
        function, arguments = getattr(plugin.module, hook), _HOOKS[hook]
        try:
            inspect.signature(function).bind(*arguments)
            fits = not inspect.iscoroutinefunction(function)
        except (TypeError, ValueError):
            fits = False
        if not fits:
            raise TritokError(f"In the plugin {name}, {hook} must be a plain `def {hook}({', '.join(arguments)})`.")


def _check_filters(name: str, parts: object) -> None:
    if isinstance(parts, (tuple, list, set, frozenset)) and parts and all(part in _REPLY_PARTS for part in parts):
        return
    raise TritokError(
        f"In the plugin {name}, FILTERS is {one_line(repr(parts), 100)}, but must be a tuple of one or more of "
        f'{", ".join(_REPLY_PARTS)}, such as ("answer",). Leave it out to filter them all.'
    )
