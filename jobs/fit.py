"""`spark-submit jobs/fit.py ...`, with the arguments of `centroidal fit`."""

import sys

from centroidal.job.cli import main

# Success returns normally: some platforms report any SystemExit as a failure.
if __name__ == "__main__" and (exit_status := main(["fit", *sys.argv[1:]])):
    sys.exit(exit_status)
