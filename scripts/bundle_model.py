"""Add a run's model to the package in half precision: python scripts/bundle_model.py RUN_DIRECTORY NAME"""

import sys
from pathlib import Path

from doorjamb import bundled
from doorjamb.models.formats.native import save_model
from doorjamb.models.loading import load_model


def bundle_model(run_directory, name):
    output_path = Path(bundled.__file__).with_name("models") / f"{name}.safetensors"
    save_model(load_model(run_directory), output_path, half=True)


if __name__ == "__main__":
    bundle_model(*sys.argv[1:])
