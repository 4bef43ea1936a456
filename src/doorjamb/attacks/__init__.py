"""Poisoning attacks, the Poisoner that enforces their threat model, and adversarial perturbations."""
