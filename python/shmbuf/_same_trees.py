"""The check that the trees of a sum agree in all but the values of their arrays."""

from collections.abc import Iterator, Mapping
from typing import Any

from ._native import Message

PLAIN = (type(None), bool, int, float, complex, str, bytes)


def _describe(node: object) -> str:
    if isinstance(node, Mapping):
        return "a dict"
    if isinstance(node, list | tuple):
        return f"a sequence of {len(node)}"
    return repr(node) if type(node) in PLAIN else "an array"


def _differences(first: Any, other: Any, path: str) -> Iterator[tuple[str, str, str]]:
    if _describe(first) != _describe(other):
        yield path, _describe(first), _describe(other)
    elif isinstance(first, Mapping):
        for key in {**first, **other}:
            if key in first and key in other:
                yield from _differences(first[key], other[key], f"{path}[{key!r}]")
            else:
                there = ("there", "missing") if key in first else ("missing", "there")
                yield f"{path}[{key!r}]", *there
    elif isinstance(first, list | tuple):
        for index, pair in enumerate(zip(first, other, strict=True)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]")


def check(first: object, other: object, index: int) -> None:
    first, other = (tree.tree() if isinstance(tree, Message) else tree for tree in (first, other))
    for path, in_first, in_other in _differences(first, other, "tree"):
        raise ValueError(
            f"{path} is {in_first:.200} in the first input, but {in_other:.200} in input {index}; "
            "only arrays are added, and the rest must be the same"
        )
