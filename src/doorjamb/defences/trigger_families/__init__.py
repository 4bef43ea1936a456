"""Families of triggers. Each samples random triggers and proposes candidates for a suspect."""
