"""The saved format of estimators and models, independent of Spark."""
