"""The clustering algorithms, written against `BlockDataset`, in memory or on Spark."""
