"""What `tfa.recipe` chooses. `registry/recipes.py` makes the optimizer from that.

`survey.py` describes a model as a list of parts, and `trained.py` tells which of them are trained.
Each version is a function from those parts and a run's length to `Choices`. A released version's
results never change, so a better recipe is a new file, and the shared files may only gain facts.
`staleness.py` chooses again if the model changes before the first step.
"""

from collections.abc import Callable, Sequence

from tfa_optreg.training.recipes import version_1
from tfa_optreg.training.recipes.choices import Choices, Part

VERSIONS: dict[int, Callable[[Sequence[Part], int], Choices]] = {1: version_1.choose}
