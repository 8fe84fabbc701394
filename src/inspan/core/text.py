"""Detecting the encoding of a text file."""

import codecs


def encoding_of(content: bytes) -> str:
    """UTF-8, unless a byte order mark says UTF-16. Either codec drops the mark."""
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "utf-16" if is_wide else "utf-8-sig"
