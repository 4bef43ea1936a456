"""Adversarial perturbations. Each maps a `PerturbationBatch`, a criterion and the settings to perturbed images."""
