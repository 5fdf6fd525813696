import sys

from fleetmark.cli import main

sys.exit(main())
