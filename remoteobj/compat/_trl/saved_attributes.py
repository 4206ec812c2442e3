"""Answers reads of an env's attributes after its worker is lost.

Reward functions read attributes of the env, also when its rollout has failed. They then get the
copies that `attribute_copies` made after the last completed call.
"""

from typing import Any

from remoteobj import SerializationError
from remoteobj.compat._trl.attribute_copies import (
    COMPUTED,
    AttributeCopies,
    MethodPlaceholder,
    NoCopy,
    is_dunder,
)


class SavedAttributes:
    """The attributes of one rollout. They never come from an earlier rollout."""

    def __init__(self) -> None:
        # The copies from after the last completed call, or the reason why there are none.
        self.copies: AttributeCopies | NoCopy = NoCopy("the rollout's reset did not complete")
        # The attributes that the user has set since the rollout failed. They hide the copies.
        self.set_after_failure: dict[str, Any] = {}

    def names(self) -> list[str]:
        if isinstance(self.copies, NoCopy):
            return list(self.set_after_failure)
        return [*self.copies.by_name, *self.set_after_failure]

    def is_computed(self, name: str) -> bool:
        """Whether the attribute is known to be a property, or a similar descriptor."""
        if isinstance(self.copies, NoCopy):
            return False
        # Not `is`, because the copies have been through a pickle.
        return self.copies.by_name.get(name) == COMPUTED

    def read(self, name: str) -> Any:
        """Return the saved value of an attribute, or a `MethodPlaceholder` for a method.

        Raises:
            AttributeError: The env had no such attribute.
            RuntimeError: The env may have had the attribute, but there is no copy of it.
        """
        if name in self.set_after_failure:
            return self.set_after_failure[name]
        if is_dunder(name):
            raise AttributeError(name)
        if isinstance(self.copies, NoCopy):
            raise _no_copy_error(name, self.copies.reason)

        attribute = self.copies.by_name.get(name)
        if attribute is None:
            if not self.copies.has_getattr:
                raise AttributeError(f"the env had no attribute {name!r} when its rollout failed")
            attribute = COMPUTED
        if isinstance(attribute, MethodPlaceholder):
            return attribute
        try:
            return attribute.load()
        except SerializationError as error:
            raise _no_copy_error(name, str(error)) from error.__cause__


def _no_copy_error(name: str, reason: str) -> Exception:
    # Not an AttributeError, which `getattr(env, name, default)` would turn into a score.
    return RuntimeError(
        f"env.{name} of a failed rollout was not kept, because {reason}; "
        "test env.failed before you read it"
    )
