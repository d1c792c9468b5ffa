"""Prediction from a fitted model, independent of Spark."""
