"""Triggers that compute their effect instead of blending a fixed pattern, one kind per module."""
