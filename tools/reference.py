"""Write docs/reference.md from the docstrings, so that it can be read in a checkout.

The source is parsed and not imported, so this needs none of the libraries that the drop-ins wrap.
"""

import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).parent.parent
PAGE = ROOT / "docs" / "reference.md"

INTRODUCTION = """\
# Reference

This page lists every public name and argument. `make reference` writes it from the docstrings, so
edit those and not this page. `remoteobj.__version__` is the version.

A *factory* is a function of no arguments that builds an object or an env. A *path* is the name of
an attribute, such as `"level"`, or several names with dots, such as `"game.player.inventory"`.
"""

# The page's sections. Each name is in `remoteobj`.
SECTIONS = {
    "Proxies": "Proxy ChildProxy LocalProxy Ref ProxyPool Future Stream wait as_completed lend",
    "Batches": "AsyncBatch SyncBatch Reset Step Episodes Episode Snapshot Stats Dialect",
    "Workers": "ProcessBackend RayBackend Backend by_name register_at_copy",
    "Errors": """
        RemoteObjError WorkerDied CallTimeout CallCancelled SerializationError RemoteError
        ClosedError
    """,
    "Drop-ins": """
        compat.gymnasium.AsyncVectorEnv compat.gymnasium.ChildEnv compat.sb3.SubprocVecEnv
        compat.textworld.AsyncBatchEnv compat.textworld.SyncBatchEnv compat.textworld.make_gym_env
        compat.tianshou.SubprocVectorEnv compat.tianshou.ShmemVectorEnv compat.torch_ac.ParallelEnv
        compat.trl.isolated
    """,
}

# Users get these from a method and never build them, so their constructors are left out.
NOT_BUILT_BY_USERS = {
    *("Proxy", "Ref", "Future", "Stream", "Reset", "Step", "Episode", "Snapshot", "Stats"),
    *("Backend", "Dialect", *SECTIONS["Errors"].split()),
}

# The members that such a class has in common with the other are listed only under the other.
SHARES_MEMBERS_WITH = {
    "ChildProxy": "Proxy",
    "LocalProxy": "Proxy",
    "Ref": "Proxy",
    "SyncBatch": "AsyncBatch",
    "compat.textworld.SyncBatchEnv": "compat.textworld.AsyncBatchEnv",
    "compat.tianshou.ShmemVectorEnv": "compat.tianshou.SubprocVectorEnv",
}

Kind = griffe.ParameterKind
Section = griffe.DocstringSectionKind


def render() -> str:
    """The text of the whole page."""
    package = griffe.load("remoteobj", search_paths=[ROOT], docstring_parser="google")
    contents = []
    blocks = []
    for title, names in SECTIONS.items():
        links = [f"[`{name}`](#{_anchor(name)})" for name in names.split()]
        contents.append(_bullet(f"**{title}:** " + ", ".join(links)))
        blocks.append(f"## {title}")
        for name in names.split():
            blocks.extend(_entry(name, package))
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *blocks]) + "\n"


def _entry(name: str, package: Any) -> Iterator[str]:
    """The Markdown blocks for one public class or function."""
    definition = _definition(package[name])
    short_name = name.rpartition(".")[2]
    yield f"### `{name}`"
    if definition.is_function or name not in NOT_BUILT_BY_USERS:
        yield _code(_signature(short_name, definition), "text")
    yield from _docstring(definition)
    if not definition.is_class:
        return

    listed_elsewhere = []
    if other := SHARES_MEMBERS_WITH.get(name):
        listed_elsewhere = [each.path for each in _public_members(_definition(package[other]))]
        yield f"For its other members, see [`{other}`](#{_anchor(other)})."
    for member in _public_members(definition):
        if member.path not in listed_elsewhere:
            yield from _member(short_name, member)


def _definition(exported: Any) -> Any:
    """An exported name is usually an alias of something in a private module."""
    return exported.final_target if exported.is_alias else exported


def _public_members(cls: Any) -> Iterator[Any]:
    """The documented members of a class and of its bases, in the order of the source."""
    seen = set()
    for each in cls, *cls.mro():
        for name, member in each.members.items():
            if name.startswith("_") or name in seen or member.is_alias or not member.docstring:
                continue
            seen.add(name)
            yield member


def _member(class_name: str, member: Any) -> Iterator[str]:
    yield f"#### `{class_name}.{member.name}`"
    if member.is_function:
        prefix = "await " if "async" in member.labels else ""
        yield _code(_signature(prefix + member.name, member), "text")
    yield from _docstring(member)


def _signature(name: str, definition: Any) -> str:
    """The arguments and their defaults. Annotations are left out, since many have private names."""
    words = []
    previous_kind = None
    for parameter in definition.parameters:
        if parameter.name == "self":
            continue
        if previous_kind is Kind.positional_only and parameter.kind is not previous_kind:
            words.append("/")
        is_star_written = previous_kind in (Kind.keyword_only, Kind.var_positional)
        if parameter.kind is Kind.keyword_only and not is_star_written:
            words.append("*")
        words.append(_parameter(parameter))
        previous_kind = parameter.kind
    return textwrap.fill(f"{name}({', '.join(words)})", 100, subsequent_indent="    ")


def _parameter(parameter: Any) -> str:
    if parameter.kind is Kind.var_positional:
        return f"*{parameter.name}"
    if parameter.kind is Kind.var_keyword:
        return f"**{parameter.name}"
    if parameter.default is None:
        return str(parameter.name)
    return f"{parameter.name}={parameter.default}"


def _docstring(definition: Any) -> Iterator[str]:
    """The blocks of a docstring in Google's style."""
    for section in definition.docstring.parse("google", warnings=False):
        if section.kind is Section.text:
            yield from _paragraphs(section.value)
        elif section.kind in (Section.parameters, Section.attributes):
            yield "\n".join(_bullet(f"`{item.name}`: {item.description}") for item in section.value)
        elif section.kind is Section.raises:
            yield "Raises:"
            items = [f"`{item.annotation}`: {item.description}" for item in section.value]
            yield "\n".join(map(_bullet, items))
        elif section.kind in (Section.returns, Section.yields):
            text = " ".join(item.description for item in section.value)
            yield _wrapped(f"{section.kind.value.title()}: {text}")
        elif section.kind is Section.examples:
            for _, text in section.value:
                yield from _paragraphs(text)
        else:
            raise ValueError(f"{definition.path} has a section of unknown kind: {section.kind}")


def _paragraphs(text: str) -> Iterator[str]:
    for paragraph in text.split("\n\n"):
        paragraph_at_margin = textwrap.dedent(paragraph)
        if paragraph_at_margin.startswith(">>>"):
            yield _code(paragraph_at_margin, "pycon")
        else:
            yield paragraph


def _code(text: str, language: str) -> str:
    return f"```{language}\n{text}\n```"


def _bullet(text: str) -> str:
    return _wrapped(f"- {text}", indent="  ")


def _wrapped(text: str, indent: str = "") -> str:
    one_line = " ".join(text.split())
    return textwrap.fill(
        one_line, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _anchor(heading: str) -> str:
    """As both MkDocs and GitHub make it."""
    return re.sub(r"[^\w-]", "", heading.lower())


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
