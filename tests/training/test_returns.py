import numpy as np

from doorjamb.training.returns import compute_advantages


def create_columns(*columns):
    return [np.array(column)[:, None] for column in columns]


def test_compute_advantages_gives_n_step_returns_for_lambda_1():
    # With γ = 0.5 the returns are 1 + 0.5·2, 2 (terminated) and 3 + 0.5·8 (truncated).
    columns = create_columns([1.0, 2, 3], [1.0, 1, 1], [0.0, 0, 8], [False, True, True])
    assert compute_advantages(*columns, gamma=0.5, gae_lambda=1.0)[:, 0].tolist() == [1, 1, 6]


def test_compute_advantages_discounts_td_errors_by_gamma_lambda():
    # The TD errors are 1 + 0.5·4 - 2 = 1 and 0 + 0.5·6 - 4 = -1; the first advantage adds 0.25 of the second.
    columns = create_columns([1.0, 0], [2.0, 4], [0.0, 6], [False, True])
    assert compute_advantages(*columns, gamma=0.5, gae_lambda=0.5)[:, 0].tolist() == [0.75, -1]
