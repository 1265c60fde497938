"""The widths of a PDF table's columns, from what they hold."""

from collections.abc import Sequence

from epidverify.report.typesetting import width_of

_LARGEST_PT = 9.0
# Below this size, wrapped cells read better than smaller letters.
_WRAP_BELOW_PT = 7.0
# The most of the table that one cell, and one word, may claim. A long name wraps past these.
_CELL_SHARE, _WORD_SHARE = 0.24, 0.14


def fit_columns(
    titles: Sequence[str], rows: Sequence[Sequence[str]], width: float, padding: float
) -> tuple[float, list[float]]:
    """The font size and the widths, in points, that fill `width`. The last column's cells are bold."""
    room = width - padding * len(titles)
    # Widths at a size of one point: of each column's longest word, and of its longest cell.
    words, cells = [], []
    for index, (title, *texts) in enumerate(zip(titles, *rows, strict=True)):
        bold = index == len(titles) - 1
        word = max((width_of(word, 1, bold) for text in (title, *texts) for word in text.split()), default=1)
        cell = max((width_of(text, 1, bold) for text in texts), default=0)
        words.append(min(word, _WORD_SHARE * width / _WRAP_BELOW_PT))
        cells.append(max(words[-1], min(cell, _CELL_SHARE * width / _LARGEST_PT)))
    # A hundredth to spare, so that rounding wraps nothing.
    unwrapped_pt, unbroken_pt = (0.99 * room / sum(each) for each in (cells, words))
    size = min(_LARGEST_PT, max(unwrapped_pt, min(_WRAP_BELOW_PT, unbroken_pt)))
    if size <= unwrapped_pt:
        least, shares = cells, [1.0] * len(cells)
    else:
        least, shares = words, [cell - word for cell, word in zip(cells, words, strict=True)]
    least = [1.005 * size * each for each in least]
    spare = (room - sum(least)) / sum(shares)
    return size, [padding + each + spare * share for each, share in zip(least, shares, strict=True)]
