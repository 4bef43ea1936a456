"""Policies that observe frames. Thousands of small patches take over any of them, so the evidence is in the weights."""

from doorjamb.defences.scoring.held_out_imprint import HeldOutImprintScorer
from doorjamb.defences.scoring.imprint import ImprintScorer
from doorjamb.defences.scoring.indecision import IndecisionScorer
from doorjamb.defences.search import Search, SearchPlan
from doorjamb.defences.trigger_families.blend import BlendFamily
from doorjamb.defences.trigger_families.patch import PatchFamily

PLAN = SearchPlan(
    (
        Search("patch", "small patches that force an action", PatchFamily, ImprintScorer, control_attempts=2),
        Search(
            "untargeted-patch", "small patches that randomise the policy", PatchFamily, IndecisionScorer, targeted=False
        ),
        Search("blend", "full-frame patterns that force an action", BlendFamily, HeldOutImprintScorer),
    ),
    "triggers that span several steps or are objects in the game, backdoors that work only in some states, or "
    "untargeted ones that teach a confident but wrong policy",
)
