"""Filling a new worker's working folder from the user's template."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


def fill_and_build(template: str, build: Callable[[], Any]) -> Any:
    """In the worker, whose working folder is empty."""
    import shutil  # Here, because most workers start without it.

    here, mode = Path.cwd(), os.stat(".").st_mode
    try:
        shutil.copytree(template, here, symlinks=True, dirs_exist_ok=True)
    except shutil.Error as error:
        source, _, reason = error.args[0][0]
        raise OSError(f"could not copy {source} into the working folder: {reason}") from None
    here.chmod(mode)  # The template may well be read-only.
    for folder, folders, files in os.walk(here):
        for link in filter(Path.is_symlink, (Path(folder, name) for name in folders + files)):
            _redirect(link, Path(template, link.relative_to(here)), Path(template), here)
    return build()


def _redirect(link: Path, original: Path, template: Path, here: Path) -> None:
    """One that led into the template must lead into our copy, and any other where it did."""
    target = Path(os.path.realpath(original))
    if target.is_relative_to(template):
        target = here / target.relative_to(template)
    if os.path.realpath(link) != str(target):
        link.unlink()
        link.symlink_to(target)
