"""`python -m ftd`."""

import sys

from ftd.cli import main

sys.exit(main())
