"""Carries log records and warnings from workers to the handlers and filters of their caller."""
