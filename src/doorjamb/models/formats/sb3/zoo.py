"""RL Baselines3 Zoo directories: `ENV.zip`, with `config.yml` and `vecnormalize.pkl` in `ENV/`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from doorjamb.exceptions import InputError
from doorjamb.models.env_wrappers import MAX_FRAME_STACK

CONFIG_FILE, STATISTICS_FILE = "config.yml", "vecnormalize.pkl"
MAX_CONFIG_BYTES = 2**16
# The Atari environment does AtariWrapper's preprocessing, and Monitor changes no observation.
BUILT_IN_WRAPPERS = ("AtariWrapper", "Monitor", "VecMonitor")


@dataclass(frozen=True)
class ZooConfig:
    env: str
    statistics_path: Path | None
    time_feature: bool
    frame_stack: int
    unsupported_wrappers: tuple[str, ...]


def find_zoo_archive(directory: Path) -> Path | None:
    """Return the agent's zip if `directory` is the Zoo directory of exactly one."""
    archives = [path for path in directory.glob("*.zip") if is_zoo_archive(path)]
    return archives[0] if len(archives) == 1 else None


def is_zoo_archive(path: Path) -> bool:
    return (path.with_suffix("") / CONFIG_FILE).is_file()


def read_zoo_config(archive_path: Path) -> ZooConfig:
    directory = archive_path.with_suffix("")
    values = _read_hyperparameters(directory / CONFIG_FILE)
    wrappers = dict(_parse_wrappers(values.get("env_wrapper")) + _parse_wrappers(values.get("vec_env_wrapper")))
    time_feature = "TimeFeatureWrapper" in wrappers and not wrappers["TimeFeatureWrapper"]
    supported = (*BUILT_IN_WRAPPERS, "TimeFeatureWrapper") if time_feature else BUILT_IN_WRAPPERS
    frame_stack = values.get("frame_stack") or 1
    if type(frame_stack) is not int or not 1 <= frame_stack <= MAX_FRAME_STACK:
        raise InputError(f"{directory / CONFIG_FILE}: frame_stack must be an integer from 1 to {MAX_FRAME_STACK}.")
    statistics_path = directory / STATISTICS_FILE if values.get("normalize") else None
    unsupported = tuple(name for name in wrappers if name not in supported)
    return ZooConfig(directory.name, statistics_path, time_feature, frame_stack, unsupported)


def _parse_wrappers(value: Any) -> list[tuple[str, Any]]:
    """Parse a wrapper's name, `{name: arguments}` or a list of those into `(class name, arguments)` pairs."""
    wrappers = []
    for entry in value if isinstance(value, list) else [value] if value else []:
        name, arguments = next(iter(entry.items())) if isinstance(entry, dict) and entry else (entry, None)
        wrappers.append((name.rpartition(".")[2][:100] if isinstance(name, str) else "(unnamed)", arguments))
    return wrappers


def _read_hyperparameters(path: Path) -> dict[str, Any]:
    """Read a mapping, or the `OrderedDict` that the Zoo writes. Python tags are never imported or called."""
    import yaml

    def construct_inert(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> Any:
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else tag

    class InertLoader(yaml.SafeLoader):
        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            """Disable merge keys, whose expansion can be exponential."""

    InertLoader.add_multi_constructor("tag:yaml.org,2002:python/", construct_inert)
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_CONFIG_BYTES >> 10} KiB.")
    try:
        document = yaml.load(path.read_bytes(), InertLoader)
        return dict(document[0] if isinstance(document, list) else document)
    except (yaml.YAMLError, LookupError, OSError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{path} is not a valid RL Zoo configuration: {error!s:.300}") from error
