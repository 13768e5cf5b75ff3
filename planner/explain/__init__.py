"""Answers for audits: why a record is not trained on, and why two plans differ."""
