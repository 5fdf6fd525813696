"""`python -m fleetmark`."""

import sys
from pathlib import Path

# -m puts the working directory first on the path, where a user's `exporters` or `loadgen` would hide ours.
if not sys.flags.safe_path and Path(sys.path[0]) != Path(__file__).parents[1]:
    del sys.path[0]

from fleetmark.cli import main

sys.exit(main())
