"""The one error that users are meant to see, and the exit statuses."""

from collections.abc import Iterable
from difflib import get_close_matches

EXIT_VALID = 0
EXIT_INVALID = 1
EXIT_NOTHING_DONE = 2
EXIT_INTERRUPTED = 130


class FleetmarkError(Exception):
    """Nothing could be done. The message gives the value, what was expected and the fix."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the nearest choice, or "" when none is near."""
    spelled = {choice.casefold(): choice for choice in choices}
    nearest = get_close_matches(word.casefold(), spelled, n=1)
    return f" Did you mean {spelled[nearest[0]]}?" if nearest else ""
