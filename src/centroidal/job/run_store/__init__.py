"""The output directory: attempts, complete runs, LATEST and pruning."""
