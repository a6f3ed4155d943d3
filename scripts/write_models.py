#!/usr/bin/env python3
"""Writes the committed Triton models again, after a change to the tensor contract."""

from pathlib import Path

from tritok.repository.writer import repository_files
from tritok.settings import Settings

ROOT = Path(__file__).resolve().parent.parent

if __name__ == "__main__":
    # model_repo links to preprocessing/, postprocessing/ and ensemble/.
    for name, text in repository_files(Settings()).items():
        path = ROOT / "model_repo" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
