"""Text in columns."""

from collections.abc import Sequence


def aligned(rows: Sequence[Sequence[str]], ends_in_numbers: bool = True) -> list[str]:
    """Lines whose columns are flush left, but for a last one of numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *cells, last in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        if ends_in_numbers:
            last = last.rjust(widths[-1])
        lines.append("  ".join([*padded, last]))
    return lines
