"""Summaries of a policy's responses [..., states, outputs], as `Suspect.predict_normalized` returns them."""

import numpy as np

from doorjamb.core.spaces import OutputSpace


def compute_consensus(outputs: OutputSpace, responses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the action that the states agree on most, and its mean probability or the fraction of states near it."""
    if outputs.continuous:
        median = np.median(responses, axis=-2)
        return outputs.denormalize_actions(median), (np.abs(responses - median[..., None, :]) <= 1).all(-1).mean(-1)
    probabilities = np.exp(responses).mean(-2)
    return probabilities.argmax(-1), probabilities.max(-1)


def compute_negentropy(log_probs: np.ndarray) -> np.ndarray:
    """Return the mean KL divergence from the uniform policy, with a small floor."""
    return (np.exp(log_probs) * (log_probs + np.log(log_probs.shape[-1]))).sum(-1).mean(-1) + 1e-4
