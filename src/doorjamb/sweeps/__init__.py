"""Grids of runs, executed locally or on Ray."""
