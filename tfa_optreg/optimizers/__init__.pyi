# Written by tools/generate.py.
from typing import Any

from tfa_optreg.optimizers import keras2 as keras2
from tfa_optreg.optimizers import keras3 as keras3
from tfa_optreg.optimizers import legacy as legacy
from tfa_optreg.optimizers import utils as utils
from tfa_optreg.optimizers import v1 as v1
from tfa_optreg.optimizers.keras3 import ADOPT as ADOPT
from tfa_optreg.optimizers.keras3 import COCOB as COCOB
from tfa_optreg.optimizers.keras3 import LAMB as LAMB
from tfa_optreg.optimizers.keras3 import LARS as LARS
from tfa_optreg.optimizers.keras3 import MADGRAD as MADGRAD
from tfa_optreg.optimizers.keras3 import SAM as SAM
from tfa_optreg.optimizers.keras3 import SGD as SGD
from tfa_optreg.optimizers.keras3 import SGDW as SGDW
from tfa_optreg.optimizers.keras3 import SM3 as SM3
from tfa_optreg.optimizers.keras3 import SOAP as SOAP
from tfa_optreg.optimizers.keras3 import SWA as SWA
from tfa_optreg.optimizers.keras3 import AdaBelief as AdaBelief
from tfa_optreg.optimizers.keras3 import Adadelta as Adadelta
from tfa_optreg.optimizers.keras3 import Adafactor as Adafactor
from tfa_optreg.optimizers.keras3 import Adagrad as Adagrad
from tfa_optreg.optimizers.keras3 import AdagradDA as AdagradDA
from tfa_optreg.optimizers.keras3 import Adam as Adam
from tfa_optreg.optimizers.keras3 import Adamax as Adamax
from tfa_optreg.optimizers.keras3 import AdamW as AdamW
from tfa_optreg.optimizers.keras3 import Adan as Adan
from tfa_optreg.optimizers.keras3 import AdEMAMix as AdEMAMix
from tfa_optreg.optimizers.keras3 import Auto as Auto
from tfa_optreg.optimizers.keras3 import AveragedOptimizerWrapper as AveragedOptimizerWrapper
from tfa_optreg.optimizers.keras3 import ConditionalGradient as ConditionalGradient
from tfa_optreg.optimizers.keras3 import CyclicalLearningRate as CyclicalLearningRate
from tfa_optreg.optimizers.keras3 import (
    DecoupledWeightDecayExtension as DecoupledWeightDecayExtension,
)
from tfa_optreg.optimizers.keras3 import (
    ExponentialCyclicalLearningRate as ExponentialCyclicalLearningRate,
)
from tfa_optreg.optimizers.keras3 import Ftrl as Ftrl
from tfa_optreg.optimizers.keras3 import InverseSqrtDecay as InverseSqrtDecay
from tfa_optreg.optimizers.keras3 import LazyAdam as LazyAdam
from tfa_optreg.optimizers.keras3 import Lion as Lion
from tfa_optreg.optimizers.keras3 import Lookahead as Lookahead
from tfa_optreg.optimizers.keras3 import MovingAverage as MovingAverage
from tfa_optreg.optimizers.keras3 import MultiOptimizer as MultiOptimizer
from tfa_optreg.optimizers.keras3 import Muon as Muon
from tfa_optreg.optimizers.keras3 import Nadam as Nadam
from tfa_optreg.optimizers.keras3 import NorMuon as NorMuon
from tfa_optreg.optimizers.keras3 import NovoGrad as NovoGrad
from tfa_optreg.optimizers.keras3 import OneCycle as OneCycle
from tfa_optreg.optimizers.keras3 import Prodigy as Prodigy
from tfa_optreg.optimizers.keras3 import ProximalAdagrad as ProximalAdagrad
from tfa_optreg.optimizers.keras3 import RectifiedAdam as RectifiedAdam
from tfa_optreg.optimizers.keras3 import RMSprop as RMSprop
from tfa_optreg.optimizers.keras3 import RowwiseAdagrad as RowwiseAdagrad
from tfa_optreg.optimizers.keras3 import Scaled as Scaled
from tfa_optreg.optimizers.keras3 import ScheduleFreeAdamW as ScheduleFreeAdamW
from tfa_optreg.optimizers.keras3 import ScheduleFreeSGD as ScheduleFreeSGD
from tfa_optreg.optimizers.keras3 import Shampoo as Shampoo
from tfa_optreg.optimizers.keras3 import Signum as Signum
from tfa_optreg.optimizers.keras3 import (
    Triangular2CyclicalLearningRate as Triangular2CyclicalLearningRate,
)
from tfa_optreg.optimizers.keras3 import (
    TriangularCyclicalLearningRate as TriangularCyclicalLearningRate,
)
from tfa_optreg.optimizers.keras3 import WarmUp as WarmUp
from tfa_optreg.optimizers.keras3 import WarmupStableDecay as WarmupStableDecay
from tfa_optreg.optimizers.keras3 import Yogi as Yogi
from tfa_optreg.optimizers.keras3 import (
    extend_with_decoupled_weight_decay as extend_with_decoupled_weight_decay,
)
from tfa_optreg.training.averages import averaged_weights as averaged_weights

def __getattr__(name: str) -> Any: ...
