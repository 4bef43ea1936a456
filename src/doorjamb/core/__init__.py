"""Spaces, triggers, estimates and result schemas."""
