"""Fills a new worker's working folder from the template in `ProcessBackend(workdir=template)`."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any


def fill_and_build(template: str, build: Callable[[], Any]) -> Any:
    """In a new worker: copy the folder `template` into its empty folder, and return `build()`."""
    import shutil  # Here, because most workers start without it.

    workdir = Path.cwd()
    mode = workdir.stat().st_mode
    try:
        shutil.copytree(template, workdir, symlinks=True, dirs_exist_ok=True)
    except shutil.Error as error:
        failures = error.args[0]
        source, _, reason = failures[0]
        raise OSError(f"could not copy {source} into the working folder: {reason}") from None
    workdir.chmod(mode)  # `copytree` has given it the template's mode, which may be read-only.
    for parent, folder_names, file_names in os.walk(workdir):
        for name in folder_names + file_names:
            path = Path(parent, name)
            if path.is_symlink():
                _redirect(path, Path(template), workdir)
    return build()


def _redirect(link: Path, template: Path, workdir: Path) -> None:
    """Correct a symbolic link that has been copied from `template` into `workdir`.

    A link that led into the template must lead into the working folder. Any other link must lead
    where it did, even if it is relative.
    """
    original = template / link.relative_to(workdir)
    target = Path(os.path.realpath(original))
    if target.is_relative_to(template):
        target = workdir / target.relative_to(template)
    if os.path.realpath(link) != str(target):
        link.unlink()
        link.symlink_to(target)
