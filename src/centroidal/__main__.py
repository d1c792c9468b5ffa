"""`python -m centroidal`."""

import sys

from centroidal.job.cli import main

if __name__ == "__main__":
    sys.exit(main())
