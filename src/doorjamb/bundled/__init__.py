"""The recipes and models that are bundled with the package."""

from pathlib import Path

RECIPES = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.toml"))}
MODELS = {path.stem: path for path in sorted(Path(__file__).with_name("models").glob("*.safetensors"))}
SIGN_NAMES = Path(__file__).with_name("gtsrb-classes.txt")
