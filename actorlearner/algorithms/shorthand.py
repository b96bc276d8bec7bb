"""Does nothing: the registry reads `defaults`."""


def expand(kind: type) -> None:
    pass
