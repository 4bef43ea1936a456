"""Test statistics for candidate triggers."""
