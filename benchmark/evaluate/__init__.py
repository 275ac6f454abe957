"""Evaluating stored runs."""
