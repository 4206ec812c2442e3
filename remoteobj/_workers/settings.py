"""`Settings`: the commands that a new object must get, in order to be like the one it replaces."""

from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Settings(Generic[T]):
    """The last for each path, in the order in which they were last written."""

    by_path: dict[str, T] = field(default_factory=dict)

    def adding(self, path: str, command: T) -> "Settings[T]":
        others = {each: old for each, old in self.by_path.items() if each != path}
        return Settings(others | {path: command})

    def commands(self) -> list[T]:
        return list(self.by_path.values())
