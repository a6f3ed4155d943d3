"""LoRA adapters on a transformers model, through PEFT."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

from tritok.checkpoint.adapters import Adapter, read_adapters
from tritok.errors import CheckpointError, TritokError, one_line


class Adapters:
    """PEFT changes the model in place, so the one adapter that is on applies to whoever runs the model."""

    def __init__(self, model: Any, entries: Iterable[str]) -> None:
        self._peft: Any = None
        # PEFT makes attributes of its names, so they cannot be the user's.
        self.names: dict[str, str] = {}
        for number, adapter in enumerate(read_adapters(entries).values()):
            self.names[adapter.name] = f"adapter{number}"
            self._load(model, adapter)
        self._current = ""
        if self._peft:
            self._peft.base_model.disable_adapter_layers()

    def switch_to(self, name: str) -> None:
        """An empty name is the base model."""
        if name == self._current:
            return
        self._current = name
        if name:
            self._peft.base_model.enable_adapter_layers()
            self._peft.base_model.set_adapter(self.names[name])
        else:
            self._peft.base_model.disable_adapter_layers()

    def _load(self, model: Any, adapter: Adapter) -> None:
        try:
            import peft
        except ImportError:
            raise TritokError(
                "--lora on the transformers backend needs peft. Install tritok's `local` extra."
            ) from None
        if adapter.config.get("bias", "none") != "none":
            raise CheckpointError(
                f"The adapter {adapter.name} has trained the model's own biases, which would change every other reply. "
                "Merge it into the model (PEFT's merge_and_unload), and serve that."
            )
        try:
            with warnings.catch_warnings():
                # PEFT would go on with random weights in their place.
                warnings.filterwarnings("error", "Found missing adapter keys")
                if self._peft is None:
                    self._peft = peft.PeftModel.from_pretrained(model, str(adapter.path), self.names[adapter.name])
                else:
                    self._peft.load_adapter(str(adapter.path), self.names[adapter.name])
        except Exception as error:
            raise CheckpointError(
                f"PEFT cannot put the adapter {adapter.name} on this model: {one_line(str(error), 400)} "
                "Serve it on the model that it was trained on."
            ) from None
