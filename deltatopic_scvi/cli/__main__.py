"""`python -m deltatopic_scvi.cli`, for when pip's scripts are not on the path."""

import sys

from . import main

sys.exit(main())
