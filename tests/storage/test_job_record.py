import hashlib
import json
from pathlib import Path

import pytest
from helpers import write_files

from doorjamb.config.loading import resolve_recipe
from doorjamb.core.results.run import RunResult
from doorjamb.storage.job_record import JobRecord
from doorjamb.storage.output_directory import OutputDirectory


def create_record(**task):
    return JobRecord.from_recipe("run", resolve_recipe({"task": task}), {"task": ""}, {})


@pytest.mark.parametrize("task", [{"env": "CartPole-v1"}, {"kwargs": {"api_key": "KEY-ONE"}}])
def test_default_directory_of_version_0_4_is_found(task):
    identity = {"verb": "run", "settings": {"task": task}, "inputs": {"task": ""}}
    expected = Path(f"runs/old-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]}")
    expected.mkdir(parents=True)
    assert OutputDirectory(RunResult, "old", resolve_recipe({"task": task}), {"task": ""}, None).path == expected


def test_unredacted_record_of_version_0_4_matches(tmp_path_factory):
    record = create_record(kwargs={"token": "KEY-ONE", "level": str(tmp_path_factory.mktemp("levels") / "1.txt")})
    assert not record.find_differences(record) and not record.find_differences(record.create_redacted_copy())


def test_shortened_paths_in_kwargs_remain_distinct(tmp_path_factory):
    first, second = (create_record(kwargs={"level": str(tmp_path_factory.mktemp(name) / "1.txt")}) for name in "ab")
    stored = first.create_redacted_copy()
    assert stored.settings["task"]["kwargs"] == {"level": "1.txt"}
    assert second.find_differences(stored) == ["task.kwargs.level"]


def test_code_is_identified_by_content_not_location():
    write_files(".", {"a/env.py": "import level", "a/level.py": "SIZE = 1"})
    write_files(".", {"b/env.py": "import level", "b/level.py": "SIZE = 1"})
    stored = create_record(env="a/env.py:make_env").create_redacted_copy()
    assert not create_record(env="b/env.py:make_env").find_differences(stored)
    write_files(".", {"b/level.py": "SIZE = 2"})
    assert create_record(env="b/env.py:make_env").find_differences(stored) == ["content of task.env file"]
