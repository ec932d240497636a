"""What `"auto"` and `tfa.recipe` choose.

`survey.py` describes a model as a list of parts, and `trained.py` tells which of them are trained.
Each version is a function from those parts and the run to its choices. A released version's results
never change, so a better recipe is a new file, and the shared files may only gain facts.

For version 2, `fits.py` reads the run, and `planner.py` gives the choices to an Auto. For version
1, `registry/recipes.py` makes a Muon or an Adam, and `staleness.py` replaces that if need be.
"""
