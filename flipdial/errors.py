"""The errors that are shown without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message says what is wrong, where, and what to do."""


class RecordError(UserError):
    """A fault in one record. A reader adds where that record is; `within` narrows it down."""

    def __init__(self, problem: str, within: str = "") -> None:
        super().__init__(problem)
        self.within = within
