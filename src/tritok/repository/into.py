"""`tritok init --into`: puts our two stages in the place of those in NVIDIA's repository."""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from tritok.check.files.ensemble import check_agreement
from tritok.check.files.repository import check_wiring
from tritok.errors import TritokError
from tritok.repository.read import ModelFolder, read_models


@dataclass(frozen=True)
class Replacement:
    old: ModelFolder
    # Each new file's path in the model's folder, and its text.
    files: Mapping[str, str]


def replace_stages(repository: Path, replacements: list[Replacement], backup: Path | None) -> Path:
    """Returns the folder that now holds the old stages. On any error, the repository is as it was."""
    backup = _choose_backup(repository, backup)
    try:
        with tempfile.TemporaryDirectory(prefix="tritok-") as scratch:
            trial = Path(scratch)
            _write_trial(repository, replacements, trial)
            _refuse_misfits(repository, trial)
            _swap(repository, [replacement.old.name for replacement in replacements], trial, backup)
    except OSError as error:
        raise TritokError(
            f"Cannot replace the stages in {repository}: {error}. Nothing was changed. "
            f"Both it and {backup} must be writable; --backup DIR chooses another place for the old stages."
        ) from None
    return backup


def _choose_backup(repository: Path, given: Path | None) -> Path:
    whole = repository.resolve()
    if given is None:
        later = (f"{whole.name}.before-tritok-{number}" for number in itertools.count(2))
        places = (whole.parent / name for name in itertools.chain([f"{whole.name}.before-tritok"], later))
        return next(place for place in places if not place.exists())
    if given.resolve().is_relative_to(whole):
        raise TritokError(
            f"--backup {given} is in the repository, where Triton would load it. Choose a folder outside."
        )
    if given.exists() and (not given.is_dir() or any(given.iterdir())):
        raise TritokError(f"--backup {given} is not an empty folder. Choose a new one.")
    return given


def _write_trial(repository: Path, replacements: list[Replacement], trial: Path) -> None:
    """The repository as it will be, with links for the models that stay."""
    for replacement in replacements:
        for name, text in replacement.files.items():
            path = trial / replacement.old.name / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    for path in repository.iterdir():
        if not (trial / path.name).exists():
            (trial / path.name).symlink_to(path.absolute())


def _refuse_misfits(repository: Path, trial: Path) -> None:
    """Only those that the new stages would bring. The others are reported once they are in."""
    new = sorted(_misfits(trial, shown_as=repository) - _misfits(repository, shown_as=repository))
    if new:
        raise TritokError(
            f"tritok's stages do not fit this repository, so nothing was changed. With them, {new[0]} "
            "Take NVIDIA's text ensemble of 0.7 or later, or write a whole repository with `tritok init MODEL -o DIR`."
        )


def _misfits(repository: Path, shown_as: Path) -> set[str]:
    models, _ = read_models(repository)
    ensembles = [model for model in models.values() if model.steps()]
    findings = [finding for model in ensembles for finding in check_wiring(model, models)]
    findings += [finding for model in ensembles for finding in check_agreement(model, models)]
    return {finding.found.replace(f"{repository}/", f"{shown_as}/") for finding in findings}


def _swap(repository: Path, names: list[str], trial: Path, backup: Path) -> None:
    """Nothing leaves the repository until its copy is whole, and the swap itself only renames."""
    is_new = not backup.exists()
    backup.mkdir(parents=True, exist_ok=True)
    renamed: list[tuple[Path, Path]] = []
    try:
        for name in names:
            shutil.copytree(repository / name, backup / name, symlinks=True)
        # In the repository, since a rename cannot leave a mounted volume.
        holding = Path(tempfile.mkdtemp(prefix=".tritok-", dir=repository))
        try:
            for name in names:
                shutil.copytree(trial / name, holding / "new" / name)
            (holding / "old").mkdir()
            for name in names:
                for source, target in (
                    (repository / name, holding / "old" / name),
                    (holding / "new" / name, repository / name),
                ):
                    source.rename(target)
                    renamed.append((source, target))
        except BaseException:
            for source, target in reversed(renamed):
                target.rename(source)
            renamed.clear()
            raise
        finally:
            # If even the way back failed, the copy in `backup` stays.
            shutil.rmtree(holding, ignore_errors=True)
    except BaseException:
        if not renamed:
            for name in names:
                shutil.rmtree(backup / name, ignore_errors=True)
            if is_new:
                backup.rmdir()
        raise
