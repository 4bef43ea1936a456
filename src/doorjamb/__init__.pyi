from .attacks.base import Attack as Attack
from .attacks.base import Brief as Brief
from .attacks.base import Edits as Edits
from .attacks.base import Moment as Moment
from .attacks.dataset_base import DatasetBrief as DatasetBrief
from .attacks.dataset_base import ImageEdits as ImageEdits
from .attacks.gym_wrappers import PoisonEnv as PoisonEnv
from .attacks.gym_wrappers import PoisonVectorEnv as PoisonVectorEnv
from .attacks.perturbations.batch import PerturbationBatch as PerturbationBatch
from .commands.audit import audit as audit
from .commands.evaluate import evaluate as evaluate
from .commands.export import export as export
from .commands.load import load as load
from .commands.perturb import perturb as perturb
from .commands.repair import repair as repair
from .commands.report import report as report
from .commands.run import run as run
from .config.loading import recipes as recipes
from .core.trigger import Trigger as Trigger
from .defences.base import Finding as Finding
from .defences.base import Suspect as Suspect
from .evaluation.attack_criterion import AttackCriterion as AttackCriterion
from .exceptions import InputError as InputError
from .exceptions import RunError as RunError
from .sweeps.scheduler import sweep as sweep
from .training.rollout import Rollout as Rollout

__version__: str
