"""One algorithm a file, each a pure function of arrays."""

from tfa_optreg.rules.adabelief import AdaBelief
from tfa_optreg.rules.adadelta import Adadelta
from tfa_optreg.rules.adafactor import Adafactor
from tfa_optreg.rules.adagrad import Adagrad, RowwiseAdagrad
from tfa_optreg.rules.adagrad_da import AdagradDA
from tfa_optreg.rules.adam import Adam, AdamW, LazyAdam
from tfa_optreg.rules.adamax import Adamax
from tfa_optreg.rules.adan import Adan
from tfa_optreg.rules.ademamix import AdEMAMix
from tfa_optreg.rules.adopt import ADOPT
from tfa_optreg.rules.auto import Auto
from tfa_optreg.rules.averages import SWA, AveragedOptimizerWrapper, MovingAverage
from tfa_optreg.rules.base import Rule
from tfa_optreg.rules.cocob import COCOB
from tfa_optreg.rules.conditional_gradient import ConditionalGradient
from tfa_optreg.rules.ftrl import Ftrl
from tfa_optreg.rules.groups import MultiOptimizer
from tfa_optreg.rules.lamb import LAMB
from tfa_optreg.rules.lars import LARS
from tfa_optreg.rules.lion import Lion
from tfa_optreg.rules.lookahead import Lookahead
from tfa_optreg.rules.madgrad import MADGRAD
from tfa_optreg.rules.muon import Muon
from tfa_optreg.rules.nadam import Nadam
from tfa_optreg.rules.normuon import NorMuon
from tfa_optreg.rules.novograd import NovoGrad
from tfa_optreg.rules.prodigy import Prodigy
from tfa_optreg.rules.proximal_adagrad import ProximalAdagrad
from tfa_optreg.rules.rectified_adam import RectifiedAdam
from tfa_optreg.rules.rmsprop import RMSprop
from tfa_optreg.rules.sam import SAM
from tfa_optreg.rules.schedule_free import ScheduleFreeAdamW, ScheduleFreeSGD
from tfa_optreg.rules.sgd import SGD
from tfa_optreg.rules.sgdw import SGDW
from tfa_optreg.rules.shampoo import Shampoo
from tfa_optreg.rules.signum import Signum
from tfa_optreg.rules.sm3 import SM3
from tfa_optreg.rules.soap import SOAP
from tfa_optreg.rules.yogi import Yogi

BUILT_IN: tuple[type[Rule], ...] = (
    AdaBelief,
    Adadelta,
    Adafactor,
    Adagrad,
    AdagradDA,
    Adam,
    Adamax,
    AdamW,
    Adan,
    AdEMAMix,
    ADOPT,
    Auto,
    COCOB,
    ConditionalGradient,
    Ftrl,
    LAMB,
    LARS,
    LazyAdam,
    Lion,
    MADGRAD,
    Muon,
    Nadam,
    NorMuon,
    NovoGrad,
    Prodigy,
    ProximalAdagrad,
    RectifiedAdam,
    RMSprop,
    RowwiseAdagrad,
    ScheduleFreeAdamW,
    ScheduleFreeSGD,
    SGD,
    SGDW,
    Shampoo,
    Signum,
    SM3,
    SOAP,
    Yogi,
)

AROUND_OTHERS: tuple[type[Rule], ...] = (
    AveragedOptimizerWrapper,
    Lookahead,
    MovingAverage,
    MultiOptimizer,
    SAM,
    SWA,
)
