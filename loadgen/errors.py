"""The one error that users are meant to see, and the exit statuses."""

import errno
from collections.abc import Iterable
from difflib import get_close_matches

EXIT_VALID = 0
EXIT_INVALID = 1
EXIT_NOTHING_DONE = 2
EXIT_INTERRUPTED = 130
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)


class FleetmarkError(Exception):
    """Nothing could be done. The message gives the value, what was expected and the fix."""


def cannot_write(what: object, error: OSError, elsewhere: str) -> FleetmarkError:
    """`elsewhere` says how to name another place, as in "choose another --out"."""
    full = error.errno in DISK_FULL
    fix = f"Free some space, or {elsewhere}" if full else elsewhere[0].upper() + elsewhere[1:]
    return FleetmarkError(f"cannot write {what}: {error.strerror or error}. {fix}.")


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    spelled = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), spelled, n=1)
    return f" Did you mean {spelled[nearest[0]]}?" if nearest else ""
