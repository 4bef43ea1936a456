from pathlib import Path

import pytest

from doorjamb.utils.redaction import REDACTED, Redactor, redact_settings, redact_text, shorten_paths

CREDENTIAL_NAMES = (
    "api_key APIKey X-Api-Key token hf_token accessToken db_password passwd pwd AWS_SECRET_ACCESS_KEY client_secret "
    "auth Authorization credentials cookie private_key license_key key wandb_key"
)


@pytest.mark.parametrize("name", CREDENTIAL_NAMES.split())
def test_redact_settings_redacts_by_name(name):
    assert redact_settings({"nested": [{name: "Ab3-x9"}]}) == {"nested": [{name: REDACTED}]}


@pytest.mark.parametrize(
    "settings",
    [
        {"observation_key": "image", "key_color": "Red", "has_key": True, "max_tokens": 5000, "secret_room": 2},
        {"author": "Ada", "passes": "two", "pad_token": "<pad>", "monkey": "George", "tokenizer": "GPT-2"},
        {"classes": ["pass", "fail"], "usage": "KEY=VALUE"},
        {"sha256": "ab12" * 16, "env": "ALE/Pong-v5", "url": "https://example.invalid:8080/a@b?level=2"},
    ],
)
def test_redact_settings_preserves_ordinary_settings(settings):
    assert redact_settings(settings) == settings


@pytest.mark.parametrize(
    ("template", "secret"),
    [
        ("https://{}@example.invalid/path", "alice:p@ss"),
        ("redis://{}@example.invalid", ":hunter2"),
        ("https://example.invalid/?level=2&access_token={}&size=3", "abc123"),
        ("Server=db;Password={};", "hunter2"),
        ("Bearer {}", "abcdef123456"),
        ("{}", "sk-" + "A1b2" * 8),
        ("use {}.", "ghp_" + "A1b2" * 9),
        ("{}", "eyJ" + "abcdefgh.ijklmnop.qrstuvwx"),
    ],
)
def test_redact_text_redacts_by_value(template, secret):
    redacted = template.format(REDACTED)
    assert redact_text(template.format(secret)) == redact_text(redacted) == redacted


def test_redact_settings_redacts_flag_values_and_pairs():
    settings = {"arguments": ["--level", "2", "--token", "abc123"], "headers": [["Authorization", "Basic abc"]]}
    expected = {"arguments": ["--level", "2", "--token", REDACTED], "headers": [["Authorization", REDACTED]]}
    assert redact_settings(settings) == expected


def test_redactor_removes_known_secrets_from_other_text():
    redactor = Redactor({"auth": "none", "login": {"password": 123456, "secret": "Ab3-x9"}})
    value = {"control": "none", "password": 123456, "notes": ["login with Ab3-x9 failed"]}
    expected = {"control": "none", "password": REDACTED, "notes": [f"login with {REDACTED} failed"]}
    assert redactor.redact_value(value) == expected


def test_shorten_paths_changes_only_local_paths(tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside") / "my data"
    outside.mkdir()
    assert shorten_paths(str(outside / "net.py:make")) == "net.py:make"
    assert (
        shorten_paths(f"Skipped {Path.cwd()}/a b/c.png and '{outside.parent}/d.png'.")
        == "Skipped a b/c.png and 'd.png'."
    )
    assert shorten_paths(text := "/camera/image_raw at 60 km/h, https://example.invalid/usr/lib") == text
