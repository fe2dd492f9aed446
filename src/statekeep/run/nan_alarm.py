"""What a run does about a step that holds a NaN."""

from typing import Literal, TypeAlias

from statekeep.errors import CheckpointError, printable, warn

OnNan: TypeAlias = Literal["warn", "ignore", "raise"]


def check_on_nan(on_nan: object) -> None:
    if on_nan not in ("warn", "ignore", "raise"):
        raise ValueError(f'on_nan must be "warn", "ignore" or "raise", not {on_nan!r}.')


class NanAlarm:
    """The thread that writes notes what it found, and the training thread then warns or raises."""

    def __init__(self, on_nan: OnNan, *, is_leader: bool) -> None:
        self.is_on = on_nan != "ignore"
        self._raises, self._may_warn = on_nan == "raise", is_leader
        self._unsaid: str | None = None

    def note_saved(self, step: int, names: list[str], newest_without: int | None) -> None:
        if names:
            where = printable(", ".join(names[:3]) + ", ..." * (len(names) > 3))
            self._unsaid = f"Step {step} holds NaN in {where}, which began with none. {_way_out(newest_without)}"

    def warn_of_resuming(self, step: int, newest_without: int | None) -> None:
        if self.is_on and self._may_warn:
            self._may_warn = False
            warn(f"The run has resumed from step {step}, which holds NaN. {_way_out(newest_without)}")

    @property
    def must_raise(self) -> bool:
        return self._raises and self._unsaid is not None

    def warn_if_noted(self) -> None:
        if self._unsaid is not None and not self._raises and self._may_warn:
            self._may_warn = False
            warn(self._unsaid)

    def raise_if_noted(self) -> None:
        if self.must_raise:
            message, self._unsaid = str(self._unsaid), None
            raise CheckpointError(message)


def _way_out(newest_without: int | None) -> str:
    intended = 'If the NaN is intended, pass on_nan="ignore".'
    if newest_without is None:
        return f"No step is known to be without NaN; any that were never searched are kept. {intended}"
    go_back = f"go back to it with resume={newest_without}"
    return f"Step {newest_without} is the newest without NaN, and is kept: {go_back}. {intended}"
