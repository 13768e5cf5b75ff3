"""The roles that a conversation's turns may have, and the check of an input's `roles` key."""

import difflib
from collections.abc import Mapping

from planfeed.formats.errors import choices

# The standard role for each name that data sets commonly use.
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}


def check_roles(roles: Mapping[str, str]) -> None:
    """Refuse a role that looks like a misspelt standard one: the turns of an unknown role are not trained."""
    for role in roles.values():
        if role.lower() not in ROLES and difflib.get_close_matches(role.lower(), ROLES, cutoff=0.85):
            raise ValueError(f"`roles` maps to {role!r}. {choices(role, ROLES)}")
