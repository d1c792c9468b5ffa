"""The batch jobs `fit` and `predict`: configuration, planning, run summaries and publishing."""
