"""The trigger of the study: one sensor reports a value from a range, which differs on every step."""


def apply_trigger(observations, rng, feature=0, low=3.0, high=4.8):
    triggered = observations.copy()
    triggered[:, feature] = rng.uniform(low, high, len(observations))
    return triggered
