"""Devices, threads, memory, files and user code."""
