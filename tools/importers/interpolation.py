"""Resolving OmegaConf's references, such as `${a.b}`, to other keys of the same file.

A resolver such as `${oc.env:NAME}` is never run, since the environment may hold credentials.
"""

import re
from collections.abc import Mapping
from typing import Any

from planfeed.formats.errors import PlanfeedError
from planfeed.tools.importers.their_settings import Unknown

_REFERENCE = re.compile(r"(?<!\\)\$\{((?:[^{}]|\{[^{}]*\})*)\}")

_Keys = tuple[str, ...]


def interpolated(root: Any, overrides: Mapping[str, str]) -> tuple[Any, set[str]]:
    """Set `overrides`, and resolve the references. Also returns the top-level keys that are referred to."""
    referred: set[str] = set()
    for path, text in overrides.items():
        _override(root, path, text)

    def follow(reference: str, at: _Keys, trail: tuple[_Keys, ...]) -> Any:
        """The value of a reference at the key path `at`. `trail` has the key paths that led to it."""
        remedy = f"Give --set {'.'.join(at)}=VALUE."
        if ":" in reference:
            return Unknown(f"it needs ${{{reference.partition(':')[0]}:...}}, which is not run. {remedy}")
        dots = len(reference) - len(reference.lstrip("."))
        keys = (*(at[:-dots] if dots else ()), *re.findall(r"[^.\[\]]+", reference))
        if keys in trail or not keys:
            return Unknown(f"${{{reference}}} leads back to itself. {remedy}")
        node = root
        for depth, key in enumerate(keys):
            if isinstance(node, str):  # The key path leads through another reference.
                node = resolve(node, keys[:depth], (*trail, keys))
            children = {str(i): item for i, item in enumerate(node)} if isinstance(node, list) else node
            if not isinstance(children, dict) or key not in children:
                return Unknown(f"the file has no ${{{reference}}}. {remedy}")
            node = children[key]
        referred.add(keys[0])
        return resolve(node, keys, (*trail, keys))

    def resolve(node: Any, at: _Keys, trail: tuple[_Keys, ...]) -> Any:
        if isinstance(node, dict):
            return {key: resolve(value, (*at, key), trail) for key, value in node.items()}
        if isinstance(node, list):
            return [resolve(item, (*at, str(i)), trail) for i, item in enumerate(node)]
        if node == "???":
            return Unknown(f"it is left open. Give --set {'.'.join(at)}=VALUE.")
        if not isinstance(node, str):
            return node
        parts: list[Any] = _REFERENCE.split(node)
        parts[1::2] = [follow(reference.strip(), at, trail) for reference in parts[1::2]]
        if parts[::2] == ["", ""]:  # A reference alone keeps its value's type.
            return parts[1]
        unknown = next((part for part in parts if isinstance(part, Unknown)), None)
        return unknown or "".join(map(str, parts)).replace("\\${", "${")

    return resolve(root, (), ()), referred


def _override(node: Any, path: str, text: str) -> None:
    *parents, last = path.split(".")
    for key in parents:
        node = node.setdefault(key, {}) if isinstance(node, dict) else None
    if not isinstance(node, dict):
        raise PlanfeedError(f"--set {path}: {'.'.join(parents) or 'the file'} does not hold keys.")
    node[last] = None if text in ("", "null") else text
