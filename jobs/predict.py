"""`spark-submit jobs/predict.py ...`, with the arguments of `centroidal predict`."""

import sys

from centroidal.job.cli import main

if __name__ == "__main__":
    sys.exit(main(["predict", *sys.argv[1:]]))
