"""The result of one check."""

import textwrap
from dataclasses import dataclass
from typing import Literal

_MARGIN = 22


@dataclass(frozen=True)
class Finding:
    """`warn` is for what epmoe can do without, and `skip` for what does not apply."""

    status: Literal["ok", "warn", "FAIL", "skip"]
    subject: str
    detail: str
    remedy: str = ""

    def text(self) -> str:
        paragraphs = [self.detail, f"To mend: {self.remedy}"] if self.remedy else [self.detail]
        lines = [
            line
            for paragraph in paragraphs
            for line in textwrap.wrap(
                paragraph, 100 - _MARGIN, break_long_words=False, break_on_hyphens=False
            )
        ]
        return f"{self.status:<6}{self.subject}".ljust(_MARGIN) + f"\n{'':{_MARGIN}}".join(lines)


def brief(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
