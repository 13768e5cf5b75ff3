"""Names that form a tree: of groups of sources, folders, nested columns and modules."""


def parents_of(name: str, separator: str = "/") -> list[str]:
    """The names above a name, from the outermost in.

    >>> parents_of("web/2026/en")
    ['web', 'web/2026']
    """
    return [name[:end] for end, character in enumerate(name) if character == separator]
