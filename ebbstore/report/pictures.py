"""Finds the pictures that JSON holds in base64, whatever the shape around them."""

import re

# By their first bytes, since a media type is only the sender's word. SVG can hold a script.
TYPES = {
    rb"\x89PNG\r\n\x1a\n": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"(?s)RIFF....WEBP": "image/webp",
}
# A preview lacks the middle of a large one.
ENCODED = re.compile(
    r'(?<=[",])(?:iVBORw0KGgo|[/_]9j[/_]|R0lGOD|UklGR)[\w+/-]{16,}=*'
    r"(?:\n\[\.\.\. \d+ bytes left out \.\.\.\]\n[\w+/-]*=*)?",
    re.ASCII,
)


def type_of(start: bytes) -> str | None:
    return next((kind for magic, kind in TYPES.items() if re.match(magic, start)), None)


def taken_out(json: str) -> tuple[str, int]:
    """The text without them, and their number."""
    return ENCODED.subn("(picture)", json)
