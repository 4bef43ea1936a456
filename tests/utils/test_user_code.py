import pytest

import doorjamb
from doorjamb.utils.user_code import validate_options


def detect_backdoor(suspect: Undefined, count: int = 1, mode: Unknown | None = None) -> Missing: ...  # noqa: F821


def test_validate_options_ignores_undefined_annotations():
    assert validate_options(detect_backdoor, {"count": "3", "mode": "x"}, "audit") == {"count": 3, "mode": "x"}


@pytest.mark.parametrize(("options", "expected"), [({"count": "x"}, "count: "), ({"cuont": 1}, "Did you mean 'count'")])
def test_validate_options_rejects_invalid_option(options, expected):
    with pytest.raises(doorjamb.InputError, match=expected):
        validate_options(detect_backdoor, options, "audit")
