"""The remedies in messages, worded for the pages: a field of a form in place of a command's option."""

import re
from typing import Any

_WORDINGS = {
    r"give --scale-factor, or list it in .*? and scale_factor": "or give its “Scale factor”",
    r"--inverted or --not-inverted": "“MOSAIQ pixels”",
    r"--unity-centre( COLUMN ROW)?": "“Unity's axis”",
    r"with --setup-beam -?\d+": "under “Setup beams”",
    r"with --body": "under “Body”",
    r"--quality": "“Beam quality”",
    r"--pairings": "“Match by hand”",
    r"--(reference-)?ssd": "“SSD of the doses”",
    r"--(reference-)?depth": "“Depth of the doses”",
    r"--reference-dose": "“Reference dose”",
    r"give --reference-image a folder with the image and its plan": "add its plan as an open field too",
    r"or leave out --reference-image": "or switch off “Correct drift”",
    r"--reference-image": "“Correct drift”",
    r", or give --converter analytic": ", or remove it from the machine's folder",
    r"run `restore-machine` for an earlier version": "restore one under “Earlier models”",
    r"commission each (linac|panel) in a folder of its own": r"give each \1 a short name of its own",
    r"give that plan too": "put that plan under treatment",
    r"or remove it\b(?! from)": "or set it aside",
}
# The parts of a result that are our own sentences.
_SENTENCES = ("text", "next_step", "reason", "reasons", "notes")


def for_pages(message: str) -> str:
    for pattern, words in _WORDINGS.items():
        message = re.sub(pattern, words, message)
    return message


def result_for_pages(value: Any, is_sentence: bool = False) -> Any:
    """The same for each sentence in a result's JSON."""
    if isinstance(value, dict):
        return {key: result_for_pages(part, key in _SENTENCES) for key, part in value.items()}
    if isinstance(value, list):
        return [result_for_pages(part, is_sentence) for part in value]
    return for_pages(value) if is_sentence and isinstance(value, str) else value
