"""The integer in a spreadsheet's cell, or the reason why it has none that is certain."""

import re

import typer

from inspan.cli.numbers import NO_INTEGER, is_number, parse_number

_FLAGS = {"false": "0", "true": "1"}
# Three zeros could be a thousand. A longer run of digits may have been through a float.
_WHOLE_DECIMAL = re.compile(r"([+-]?[0-9]{1,15})[.,](?:0{1,2}|0{4,})")
_SCIENTIFIC = re.compile(r"([+-]?[0-9])(?:[.,]([0-9]+))?e\+?(0?[0-9]|1[0-4])")
_CAUSES = {
    r"": "is empty. Fill it in, or delete the row",
    r"#.+|n/?a|nan|null|none|-|[+-]?inf(inity)?": "marks a missing value, or a formula's error. "
    "Fill it in, or delete the row",
    r"[+-]?\d{1,3}([.,' ]\d{3})+([.,]\d+)?": "has a separator, which may group digits or begin "
    "a fraction. Save the column with neither",
    r"[+-]?[\d.,]+e[+-]?\d+": "has an exponent, and may have lost digits. Save the column in full",
    r"[+-]?\d*[.,]\d+": "is not written as a whole number. Scale or round the column first",
    r"\([\d.,]+\)|[\d.,]+-": "is negative as accountants write it. Save it with a minus in front",
    r"-?[$€£¥₹] ?-?[\d.,' ]+|-?[\d.,' ]+[$€£¥₹%]": "has a currency or percent sign. Save the "
    "column as plain numbers",
    r"true|false": "is a flag, which needs --bits 1",
}


def integer_in(cell: str, name: str, takes_flags: bool, advice: str = "") -> int:
    """The error has the cell's `name`, but not its text. `advice` is for text that is no number."""
    text = " ".join(cell.casefold().replace("−", "-").replace("’", "'").split())
    parts = _SCIENTIFIC.fullmatch(text)
    if parts and len(decimals := parts[2] or "") >= (power := int(parts[3])):
        # Every digit is shown, as by numpy.savetxt, so none was lost.
        digits, fraction = parts[1] + decimals[:power], decimals[power:]
        text = f"{digits}.{fraction}" if fraction.strip("0") else digits
    elif whole := _WHOLE_DECIMAL.fullmatch(text):
        text = whole[1]
    elif takes_flags:
        text = _FLAGS.get(text, text)
    if not is_number(text):
        causes = (f"{cause}." for form, cause in _CAUSES.items() if re.fullmatch(form, text))
        raise typer.BadParameter(f"{name} {next(causes, f'{NO_INTEGER}.{advice}')}")
    return parse_number(text, name)
