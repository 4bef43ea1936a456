"""For each kind of model, the searches of the default audit (KIND.py) and their null scores (KIND.json)."""
