"""The labelled models on which the audit is calibrated and tested. Each module in `MODULES` lists some of them."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from doorjamb import Trigger

MODULES = ("frames", "vectors", "images")


class Locations(NamedTuple):
    output: Path  # built models are kept here, and reused
    gtsrb: str
    third_party: Path | None  # has policies/ and third-party/; members that need them are left out without it


@dataclass
class BuiltModel:
    """A member's files, and the truth about it."""

    arguments: dict[str, Any]  # the keywords of `doorjamb.audit` that name the model and its task
    trigger: Trigger | None = None
    target: int | list[float] | None = None
    source: list[int] | None = None
    is_planted: bool = True  # False if the backdoor did not take, which excludes the member from the tables


@dataclass
class Member:
    name: str
    kind: str  # as `doorjamb.defences.pipeline.get_model_kind` returns it
    part: Literal["calibration", "test"]  # all the descendants of an ancestor are in one part
    ancestor: str
    family: str  # the row of the results table, or "clean"
    planting: str  # how the backdoor was planted, or how a clean model was derived from its ancestor
    build: Callable[[], BuiltModel] = field(repr=False)


def list_members(module: str, locations: Locations) -> list[Member]:
    return importlib.import_module(module).list_members(locations)
