"""Renders results as HTML pages, tables and terminal output. No function here modifies a result."""
