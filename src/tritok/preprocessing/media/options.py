"""The allow-list of `mm_processor_kwargs`. Each value is bounded, because it sizes an allocation."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tritok.checkpoint.modality import Modality
from tritok.contract.values import boolean, integer, refuse
from tritok.errors import RequestError, show
from tritok.settings import Settings

_MOST_SIDE = 4096


def check_options(options: Mapping[str, Any], modality: Modality, settings: Settings) -> None:
    area = integer(1, min(_MOST_SIDE**2, settings.max_image_pixels))
    side = integer(1, _MOST_SIDE)
    edges = {"longest_edge": side} if modality.sized_by_side else {"shortest_edge": area, "longest_edge": area}
    for key, value in options.items():
        name = f"mm_processor_kwargs.{key}"
        if key not in modality.options:
            allowed = f"only {', '.join(modality.options)}" if modality.options else "none"
            raise RequestError(f"mm_processor_kwargs cannot set {show(key)}. {modality.name} takes {allowed}.")
        if key != "size":
            (area if key.endswith("_pixels") else boolean)(name, value, settings)
        elif isinstance(value, dict) and value.keys() == edges.keys():
            for edge, check in edges.items():
                check(f"{name}.{edge}", value[edge], settings)
        else:
            refuse(name, value, f"an object with {' and '.join(edges)}")
    size = options.get("size", {})
    least = options.get("min_pixels", size.get("shortest_edge", 0))
    most = options.get("max_pixels", size.get("longest_edge", least))
    if least > most:
        raise RequestError(f"mm_processor_kwargs asks for at least {least} pixels and at most {most}. Swap them.")
