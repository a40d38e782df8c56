"""The one exception that Python has no fitting class for."""


class BudgetError(MemoryError, ValueError):
    """The work does not fit the budget, or the free memory. `needed_bytes` is the least that would do."""

    def __init__(self, message: str, needed_bytes: int) -> None:
        super().__init__(message, needed_bytes)
        self.needed_bytes = needed_bytes

    def __str__(self) -> str:
        return str(self.args[0])
