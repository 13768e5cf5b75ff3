"""The roles that a conversation's messages may have, and the check of the `roles` key."""

import difflib
from collections.abc import Mapping

from planfeed.formats.errors import choices

# Each name that data sets use for a role, and the name that chat templates know it by.
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")} | {
    "human": "user",
    "gpt": "assistant",
    "function_call": "assistant",
    "observation": "tool",
    "function": "tool",
}


def check_roles(roles: Mapping[str, str]) -> None:
    """Refuse a mapping to a misspelled role, which would pass for a new role and never be trained on."""
    for role in roles.values():
        if role.lower() not in ROLES and difflib.get_close_matches(role.lower(), ROLES, cutoff=0.85):
            raise ValueError(f"`roles` maps to {role!r}. {choices(role, ROLES)}")
