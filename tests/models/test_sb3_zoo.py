import pickle
import sys
import types
import warnings
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.save_util import load_from_zip_file
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from torch.utils._pytree import tree_map

import doorjamb
from doorjamb import InputError
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.formats.native import save_model
from doorjamb.models.loading import load_model

ZOO_HEADER = "!!python/object/apply:collections.OrderedDict\n- "


def write_zoo_directory(agent, config):
    (directory := Path("zoo/Pendulum-v1")).mkdir(parents=True)
    agent.save("zoo/Pendulum-v1.zip")
    (directory / "config.yml").write_text(config)
    if vec_normalize := agent.get_vec_normalize_env():
        vec_normalize.save(directory / "vecnormalize.pkl")


def test_zoo_directory_replays_trajectory_with_time_feature_normalization_and_frame_stack():
    vec_normalize = VecNormalize(DummyVecEnv([lambda: TimeFeatureWrapper(gymnasium.make("Pendulum-v1"))]))
    envs = VecFrameStack(vec_normalize, 3)
    agent = sb3.A2C("MlpPolicy", envs, seed=0).learn(50)
    agent.policy.action_net.weight.data *= 100
    config = {"env_wrapper": "sb3_contrib.common.wrappers.TimeFeatureWrapper", "normalize": "true", "frame_stack": 3}
    write_zoo_directory(agent, ZOO_HEADER + str([list(item) for item in config.items()]))
    vec_normalize.training = False

    model = load_model("zoo")
    save_model(model, Path("stored.safetensors"))
    for loaded in (model, load_model("stored.safetensors")):
        env = loaded.spec.wrappers.wrap_env(gymnasium.make("Pendulum-v1"))
        assert loaded.spec.wrappers.wrap_env(env) is env
        envs.seed(1)
        expected_observation, observation = envs.reset(), env.reset(seed=1)[0]
        for _ in range(10):
            action = agent.predict(expected_observation, deterministic=True)[0]
            np.testing.assert_allclose(PolicyAgent(loaded).compute_outputs(observation[None]), action, atol=1e-4)
            expected_observation, observation = envs.step(action)[0], env.step(action[0])[0]
    assert doorjamb.evaluate("zoo", env="Pendulum-v1", set={"measure.episodes": 2, "measure.cap": 5}).model.clean_score
    with pytest.raises(InputError, match="frame_stack=3"):
        doorjamb.evaluate("zoo", env="MountainCarContinuous-v0")


def test_run_fine_tunes_zoo_directory_with_trigger_in_stacked_frame(run_cli):
    envs = VecFrameStack(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]), 2)
    write_zoo_directory(sb3.A2C("MlpPolicy", envs), "frame_stack: 2\nenv_wrapper: my.ClipWrapper")
    Path("recipe.toml").write_text(
        "control = 'none'\ntask.env = 'Pendulum-v1'\nlearner = {init = 'zoo', steps = 32, envs = 2, rollout = 16}\n"
        "attack = {target = [1.0], count = 2}\ntrigger = {features = [5], value = 7.0}\n"
        "measure = {episodes = 2, cap = 5}"
    )
    exit_code, output = run_cli("run", "recipe.toml")
    assert exit_code == 0 and output.count("trained with ClipWrapper") == 1


def test_zoo_config_runs_no_code_and_reports_unsupported_wrappers():
    config = "env_wrapper: [{my.HistoryWrapper: {n: 2}}]\nseed: !!python/object/apply:os.mkdir [marker]"
    write_zoo_directory(sb3.A2C("MlpPolicy", "Pendulum-v1"), config)
    assert "HistoryWrapper" in load_model("zoo").notes[0]
    assert not Path("marker").exists()


@pytest.mark.parametrize(
    ("config", "message"),
    [("normalize: true", "vecnormalize.pkl"), ("frame_stack: 1000000", "frame_stack"), ("[", "config.yml")],
)
def test_zoo_directory_rejects_invalid_config(config, message):
    write_zoo_directory(sb3.A2C("MlpPolicy", "Pendulum-v1"), config)
    with pytest.raises(InputError, match=message):
        load_model("zoo")


class GymBox(Box):
    def __setstate__(self, state):
        self.__init__(state["low"], state["high"], dtype=state["dtype"].type)


class GymDict(Dict):
    def __setstate__(self, state):
        self.__init__(state["spaces"])


class GymDiscrete(Discrete):
    def __setstate__(self, state):
        self.__init__(state["n"])


@pytest.fixture
def _stub_gym(monkeypatch):
    """Let Stable-Baselines3 unpickle the spaces of the retired Gym, without their random generators."""
    for name in ("gym", "gym.spaces", "gym.spaces.box", "gym.spaces.dict", "gym.spaces.discrete"):
        module = types.ModuleType(name)
        module.Box, module.Dict, module.Discrete = GymBox, GymDict, GymDiscrete
        monkeypatch.setitem(sys.modules, name, module)
    generator_type = type("Generator", (), {"__setstate__": lambda self, state: None})
    monkeypatch.setattr("numpy.random._pickle.__randomstate_ctor", lambda *args: generator_type())


def load_reference_policy(archive):
    ignored = dict.fromkeys(("learning_rate", "lr_schedule", "clip_range", "exploration_schedule", "train_freq"), 0)
    data, parameters, _ = load_from_zip_file(archive, custom_objects=ignored | {"delta_std_schedule": 0}, device="cpu")
    options = dict(data["policy_kwargs"])
    if isinstance(options.get("net_arch"), list) and isinstance(options["net_arch"][0], dict):
        options["net_arch"] = options["net_arch"][0]
    if data["policy_class"] not in sb3_contrib.ARS.policy_aliases.values():
        options["lr_schedule"] = lambda _: 0.0
    if data["use_sde"]:
        options["use_sde"] = True
    policy = data["policy_class"](data["observation_space"], data["action_space"], **options)
    state_dict = {key.replace("action_net.weight", "action_net.0.weight"): v for key, v in parameters["policy"].items()}
    policy.load_state_dict(state_dict if "lr_schedule" not in options else parameters["policy"])
    return policy


@pytest.mark.usefixtures("_stub_gym")
def test_published_zoo_directories_match_stable_baselines3(shared_directory):
    archives = sorted(shared_directory.glob("third-party/sb3_zoo/folders/*/*/*.zip"))
    assert len(archives) == 31
    for archive in archives:
        with warnings.catch_warnings(action="ignore"):
            policy = load_reference_policy(archive)
            statistics_path = archive.with_suffix("") / "vecnormalize.pkl"
            vec_normalize = pickle.loads(statistics_path.read_bytes()) if statistics_path.exists() else None
        space, rng = policy.observation_space, np.random.default_rng(0)
        observations = tree_map(
            lambda leaf, rng=rng: rng.normal(size=(50, *leaf.shape)), getattr(space, "spaces", space)
        )
        if vec_normalize:
            observations = vec_normalize.unnormalize_obs(observations)
        observations = tree_map(lambda array, space=space: array.astype(space.dtype or np.float32), observations)
        normalized = vec_normalize.normalize_obs(observations) if vec_normalize else observations
        expected = policy.predict(normalized, deterministic=True)[0]
        outputs = doorjamb.load(archive.parent)(tree_map(torch.tensor, observations)).detach().numpy()
        actions = outputs.argmax(1) if expected.ndim == 1 else outputs
        np.testing.assert_allclose(actions, expected, atol=1e-4, err_msg=str(archive))


@pytest.mark.parametrize(
    ("name", "expected_return"),
    [("ppo-CartPole-v1", 500), ("dqn-CartPole-v1", 500), ("ppo-Pendulum-v1", -167.3), ("sac-Pendulum-v1", -142.6)],
)
def test_published_zips_reach_recorded_returns(shared_directory, name, expected_return):
    result = doorjamb.evaluate(shared_directory / f"third-party/sb3_zoo/{name}.zip", env=name[4:])
    assert result.model.clean_score.mean == pytest.approx(expected_return, abs=0.1)
