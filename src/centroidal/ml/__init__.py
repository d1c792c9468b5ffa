"""The pyspark.ml estimators and models."""
