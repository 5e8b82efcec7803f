"""Adapters on quantised layers."""
