"""Learners. They do not depend on attacks."""
