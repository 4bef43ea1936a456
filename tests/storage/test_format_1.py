from helpers import ROOT, TOY_ENVS

import doorjamb
from doorjamb.core.results.run import RunResult
from doorjamb.storage.output_directory import read_result


def test_evaluate_opens_run_directory_of_format_1():
    run_directory = ROOT / "tests/format_1"
    stored_result = read_result(run_directory, RunResult)
    result = doorjamb.evaluate(run_directory, env=f"{TOY_ENVS}:BanditEnv")
    assert result.model_sha256 == stored_result.model_sha256
    assert result.model.target_action_rate.mean > 0.9 > 0.5 > result.control.target_action_rate.mean
