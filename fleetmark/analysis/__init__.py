"""Saved and imported results: loading, tables and comparison."""
