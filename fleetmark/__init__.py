"""The command, the embedded Triton, and what follows a measurement."""


def __getattr__(name: str) -> str:
    # Not at import: `python -m fleetmark` gets here while a user's own `loadgen` can still hide ours.
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from loadgen import __version__

    return __version__
