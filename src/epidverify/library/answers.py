"""What the library's comparisons and verifications share: a verdict that cannot be taken for a pass."""

from typing import NoReturn

from epidverify.core.criteria import Verdict
from epidverify.verify.result import Judged


class Answer:
    """A subclass gives its `result`, and the `_noun` that messages call it by."""

    result: Judged
    _noun: str

    @property
    def verdict(self) -> Verdict:
        return self.result.verdict

    @property
    def passed(self) -> bool:
        return self.verdict == Verdict.PASS

    def __bool__(self) -> NoReturn:
        raise TypeError(f"a {self._noun} is not true or false, and would count as a pass: use .passed")
