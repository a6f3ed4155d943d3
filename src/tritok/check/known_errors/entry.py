"""One row of the table of known errors, and the sentences that several subjects share."""

import re
from dataclasses import dataclass
from functools import cached_property

INTO = "`tritok init MODEL --into REPOSITORY` cures this."
WHOLE = "Serve tritok's whole repository: `tritok serve MODEL --engine DIR`."
CHECK = "`tritok check --model-repository DIR` names the place."
NOT_AN_INTEGER = r"invalid literal for int\(\) with base \d{1,2}: "


@dataclass(frozen=True)
class KnownError:
    code: str
    # Every repetition has an upper bound, which keeps a search linear.
    pattern: str
    cause: str
    needed: str
    fix: str
    # "warning" for what is logged by a server that goes on working.
    level: str = "error"
    # The codes of errors that bring this one about. Beside one of them, this one's own cause would be wrong.
    follows: tuple[str, ...] = ()

    @cached_property
    def regex(self) -> re.Pattern[str]:
        """A space may be missing, as where a terminal has wrapped the line."""
        return re.compile(self.pattern.replace(" ", " ?"))

    @property
    def advice(self) -> str:
        return f"{self.cause} {self.fix}"
