# Written by tools/generate.py.
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypeAlias, TypedDict

from tf_keras.optimizers import Optimizer as _Base
from tf_keras.optimizers.schedules import LearningRateSchedule as _Schedule
from typing_extensions import Unpack

from tfa_optreg.registry.decoupled_decay import (
    DecoupledWeightDecayExtension as DecoupledWeightDecayExtension,
)
from tfa_optreg.registry.decoupled_decay import (
    extend_with_decoupled_weight_decay as extend_with_decoupled_weight_decay,
)

_Varying: TypeAlias = float | Callable[..., Any] | Any

class _Options(TypedDict, total=False):
    lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None
    overrides: Mapping[Any, Any] | Sequence[Any] | None
    transforms: Any
    lazy_update: bool
    clipvalue: float | None
    clipnorm: float | None
    global_clipnorm: float | None
    decay: float
    skip_nonfinite: bool
    skip_spikes: bool
    max_consecutive_skips: int | None
    state_dtype: Any
    shard_state: bool | Literal["auto"]
    stochastic_rounding: bool
    seed: int
    jit_compile: bool | Literal["native"]
    gradient_accumulation_steps: int | None
    use_ema: bool
    ema_momentum: float
    ema_overwrite_frequency: int | None

class ADOPT(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.9999,
        epsilon: float = 1e-06,
        nesterov: bool = False,
        use_clipping: bool = True,
        name: str = "ADOPT",
        *,
        cautious: bool = False,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class AdEMAMix(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        beta_3: _Varying = 0.9999,
        alpha: _Varying = 5.0,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        alpha_warmup_steps: int = 0,
        beta_3_warmup_steps: int = 0,
        name: str = "AdEMAMix",
        *,
        cautious: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class AdaBelief(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-14,
        weight_decay: _Varying = 0.0,
        amsgrad: bool = False,
        rectify: bool = True,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "AdaBelief",
        *,
        cautious: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Adadelta(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        rho: _Varying = 0.95,
        epsilon: float = 1e-07,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Adadelta",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class Adafactor(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 0.001,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Adafactor",
        *,
        scale_parameter: bool = True,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class Adagrad(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-07,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Adagrad",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = True,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class AdagradDA(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        initial_gradient_squared_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        name: str = "AdagradDA",
        *,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Adam(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        amsgrad: bool = False,
        name: str = "Adam",
        *,
        cautious: bool = False,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class AdamW(_Base):
    def __init__(
        self,
        weight_decay: _Varying = 0.0001,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        amsgrad: bool = False,
        name: str = "AdamW",
        *,
        cautious: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Adamax(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Adamax",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class Adan(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.98,
        beta_2: _Varying = 0.92,
        beta_3: _Varying = 0.99,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        no_prox: bool = False,
        name: str = "Adan",
        *,
        cautious: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Auto(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.003,
        name: str = "Auto",
        *,
        input_axes: Mapping[Any, Any] | Sequence[Any] | None = None,
        output_splits: Mapping[Any, Any] | Sequence[Any] | None = None,
        steps: int | None = None,
        epochs: int | None = None,
        pretrained: Any = None,
        adversarial: bool | None = None,
        rate_factor: float = 1.0,
        weight_decay: _Varying = 0.04,
        period: int | None = None,
        exclude_layers: Any = None,
        beta_1: _Varying = 0.92,
        beta_2: _Varying = 0.99,
        epsilon: float = 1e-08,
        targets: float = 32.0,
        weights_per_target: float = 0.0,
        holding_back: float = 1.0,
        relative_rate: float = 1.0,
        input_size: float = 1.0,
        longest_gradient: float = 1.0,
        is_head: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class AveragedOptimizerWrapper(_Base):
    def __init__(
        self,
        optimizer: Any,
        name: str = "AveragedOptimizerWrapper",
        *,
        learning_rate: Any = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...
    def average_op(self, var: Any, average_var: Any, local_apply_state: Any) -> Any: ...
    def assign_average_vars(self, var_list: Any) -> Any: ...

class COCOB(_Base):
    def __init__(
        self,
        alpha: float = 100,
        use_locking: bool = False,
        name: str = "COCOB",
        *,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class ConditionalGradient(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.05,
        lambda_: _Varying = 0.01,
        epsilon: float = 1e-07,
        ord: str = "fro",
        name: str = "ConditionalGradient",
        *,
        input_axes: Mapping[Any, Any] | Sequence[Any] | None = None,
        output_splits: Mapping[Any, Any] | Sequence[Any] | None = None,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class CyclicalLearningRate(_Schedule):
    def __init__(
        self,
        initial_learning_rate: Any,
        maximal_learning_rate: Any,
        step_size: Any,
        scale_fn: Any,
        scale_mode: str = "cycle",
        name: str = "CyclicalLearningRate",
    ) -> None: ...

class ExponentialCyclicalLearningRate(_Schedule):
    def __init__(
        self,
        initial_learning_rate: Any,
        maximal_learning_rate: Any,
        step_size: Any,
        scale_mode: str = "iterations",
        gamma: float = 1.0,
        name: str = "ExponentialCyclicalLearningRate",
    ) -> None: ...

class Ftrl(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Ftrl",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = True,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class InverseSqrtDecay(_Schedule):
    def __init__(self, peak: Any, warmup_steps: Any, name: str = "InverseSqrtDecay") -> None: ...

KerasLegacyOptimizer: Any

class LAMB(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-06,
        weight_decay: _Varying = 0.0,
        exclude_from_weight_decay: Any = None,
        exclude_from_layer_adaptation: Any = None,
        name: str = "LAMB",
        *,
        cautious: bool = False,
        **options: Unpack[_Options],
    ) -> None: ...

class LARS(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 1.0,
        momentum: _Varying = 0.9,
        dampening: _Varying = 0.0,
        weight_decay: _Varying = 0.0,
        nesterov: bool = False,
        trust_coeff: float = 0.001,
        epsilon: float = 1e-08,
        trust_clip: bool = False,
        exclude_from_layer_adaptation: Any = None,
        name: str = "LARS",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class LazyAdam(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        amsgrad: bool = False,
        name: str = "LazyAdam",
        *,
        cautious: bool = False,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Lion(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.99,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Lion",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class Lookahead(_Base):
    def __init__(
        self,
        optimizer: Any = "RectifiedAdam",
        sync_period: int = 6,
        slow_step_size: _Varying = 0.5,
        name: str = "Lookahead",
        *,
        learning_rate: Any = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...

class MADGRAD(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.01,
        momentum: _Varying = 0.9,
        weight_decay: _Varying = 0.0,
        epsilon: float = 1e-06,
        decouple_decay: bool = False,
        name: str = "MADGRAD",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class MovingAverage(AveragedOptimizerWrapper):
    def __init__(
        self,
        optimizer: Any,
        average_decay: _Varying = 0.99,
        num_updates: _Varying | None = None,
        start_step: int = 0,
        dynamic_decay: bool = False,
        name: str = "MovingAverage",
        *,
        learning_rate: Any = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...
    def shadow_copy(self, model_weights: Any) -> Any: ...
    def swap_weights(self) -> Any: ...

class MultiOptimizer(_Base):
    def __init__(
        self,
        optimizers_and_layers: Any = None,
        optimizer_specs: Any = None,
        name: str = "MultiOptimizer",
        *,
        default: Any = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...

class Muon(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        momentum: _Varying = 0.95,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coeffs: Any = (3.4445, -4.775, 2.0315),
        consistent_rms: float | None = None,
        adam_beta_1: _Varying = 0.9,
        adam_beta_2: _Varying = 0.999,
        adam_weight_decay: _Varying = 0.0,
        exclude_layers: Any = None,
        exclude_embeddings: bool = True,
        name: str = "Muon",
        *,
        input_axes: Mapping[Any, Any] | Sequence[Any] | None = None,
        output_splits: Mapping[Any, Any] | Sequence[Any] | None = None,
        ns_dtype: Any = None,
        period: int = 1,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Nadam(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "Nadam",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class NorMuon(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        momentum: _Varying = 0.95,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coeffs: Any = (3.4445, -4.775, 2.0315),
        consistent_rms: float | None = None,
        adam_beta_1: _Varying = 0.9,
        adam_beta_2: _Varying = 0.999,
        adam_weight_decay: _Varying = 0.0,
        exclude_layers: Any = None,
        exclude_embeddings: bool = True,
        name: str = "NorMuon",
        *,
        input_axes: Mapping[Any, Any] | Sequence[Any] | None = None,
        output_splits: Mapping[Any, Any] | Sequence[Any] | None = None,
        ns_dtype: Any = None,
        period: int = 1,
        beta_2: _Varying = 0.95,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class NovoGrad(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        weight_decay: _Varying = 0.0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        name: str = "NovoGrad",
        *,
        variant: str = "addons",
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class OneCycle(_Schedule):
    def __init__(
        self,
        peak: Any,
        total_steps: Any,
        pct_start: float = 0.3,
        div_factor: float = 25.0,
        final_div_factor: float = 10000.0,
        name: str = "OneCycle",
    ) -> None: ...

class Prodigy(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 1.0,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        beta_3: _Varying | None = None,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-06,
        d_coef: float = 1.0,
        growth_rate: float | None = None,
        name: str = "Prodigy",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class ProximalAdagrad(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        name: str = "ProximalAdagrad",
        *,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class RMSprop(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        rho: _Varying = 0.9,
        momentum: _Varying = 0.0,
        epsilon: float = 1e-07,
        centered: bool = False,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "RMSprop",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class RectifiedAdam(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-07,
        weight_decay: _Varying = 0.0,
        amsgrad: bool = False,
        sma_threshold: float = 5.0,
        total_steps: int = 0,
        warmup_proportion: float = 0.1,
        min_lr: float = 0.0,
        name: str = "RectifiedAdam",
        *,
        cautious: bool = False,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class RowwiseAdagrad(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-07,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "RowwiseAdagrad",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = True,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class SAM(_Base):
    def __init__(
        self,
        optimizer: Any,
        rho: _Varying = 0.05,
        adaptive: bool = False,
        name: str = "SAM",
        *,
        learning_rate: Any = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...
    def perturbed(self, gradients: Any, model: Any) -> Any: ...

class SGD(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.01,
        momentum: _Varying = 0.0,
        nesterov: bool = False,
        weight_decay: _Varying | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str = "SGD",
        *,
        exclude_from_weight_decay: Any = None,
        lr_multipliers: Mapping[Any, Any] | Sequence[Any] | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        transforms: Any = None,
        lazy_update: bool = False,
        decay: float = 0.0,
        skip_nonfinite: bool = False,
        skip_spikes: bool = False,
        max_consecutive_skips: int | None = None,
        state_dtype: Any = None,
        shard_state: bool | Literal["auto"] = False,
        stochastic_rounding: bool = True,
        seed: int = 0,
        jit_compile: bool | Literal["native"] = True,
    ) -> None: ...

class SGDW(_Base):
    def __init__(
        self,
        weight_decay: _Varying = 0.0001,
        learning_rate: _Varying = 0.001,
        momentum: _Varying = 0.0,
        nesterov: bool = False,
        name: str = "SGDW",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class SM3(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.1,
        momentum: _Varying = 0.9,
        epsilon: float = 1e-08,
        name: str = "SM3",
        *,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class SOAP(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.003,
        beta_1: _Varying = 0.95,
        beta_2: _Varying = 0.95,
        shampoo_beta: _Varying | None = None,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.01,
        precondition_frequency: int = 10,
        max_precondition_dim: int = 10000,
        precondition_1d: bool = False,
        correct_bias: bool = True,
        name: str = "SOAP",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class SWA(AveragedOptimizerWrapper):
    def __init__(
        self,
        optimizer: Any,
        start_averaging: int = 0,
        average_period: int = 10,
        name: str = "SWA",
        *,
        learning_rate: Any = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        overrides: Mapping[Any, Any] | Sequence[Any] | None = None,
        shard_state: bool | Literal["auto"] | None = None,
    ) -> None: ...

class Scaled(_Schedule):
    def __init__(self, schedule: _Varying, factor: Any, name: str = "Scaled") -> None: ...

class ScheduleFreeAdamW(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.0025,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        name: str = "ScheduleFreeAdamW",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class ScheduleFreeSGD(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 1.0,
        momentum: _Varying = 0.9,
        weight_decay: _Varying = 0.0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        name: str = "ScheduleFreeSGD",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Shampoo(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.001,
        beta_1: _Varying = 0.9,
        beta_2: _Varying = 0.999,
        shampoo_beta: _Varying | None = None,
        epsilon: float = 1e-08,
        weight_decay: _Varying = 0.0,
        precondition_frequency: int = 10,
        start_preconditioning_step: int | None = None,
        max_precondition_dim: int = 4096,
        precondition_1d: bool = False,
        grafting: str = "adam",
        matrix_epsilon: float = 1e-06,
        inverse_root: float | None = None,
        name: str = "Shampoo",
        *,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Signum(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.01,
        momentum: _Varying = 0.9,
        name: str = "Signum",
        *,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

class Triangular2CyclicalLearningRate(_Schedule):
    def __init__(
        self,
        initial_learning_rate: Any,
        maximal_learning_rate: Any,
        step_size: Any,
        scale_mode: str = "cycle",
        name: str = "Triangular2CyclicalLearningRate",
    ) -> None: ...

class TriangularCyclicalLearningRate(_Schedule):
    def __init__(
        self,
        initial_learning_rate: Any,
        maximal_learning_rate: Any,
        step_size: Any,
        scale_mode: str = "cycle",
        name: str = "TriangularCyclicalLearningRate",
    ) -> None: ...

class WarmUp(_Schedule):
    def __init__(
        self, schedule: _Varying, warmup_steps: Any, initial: float = 0.0, name: str = "WarmUp"
    ) -> None: ...

class WarmupStableDecay(_Schedule):
    def __init__(
        self,
        peak: Any,
        warmup_steps: Any,
        stable_steps: Any,
        decay_steps: Any,
        initial: float = 0.0,
        final: float = 0.0,
        decay_shape: str = "linear",
        name: str = "WarmupStableDecay",
    ) -> None: ...

class Yogi(_Base):
    def __init__(
        self,
        learning_rate: _Varying = 0.01,
        beta1: _Varying = 0.9,
        beta2: _Varying = 0.999,
        epsilon: float = 0.001,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        initial_accumulator_value: float = 1e-06,
        activation: str = "sign",
        name: str = "Yogi",
        *,
        cautious: bool = False,
        weight_decay: _Varying | None = None,
        exclude_from_weight_decay: Any = None,
        **options: Unpack[_Options],
    ) -> None: ...

def __getattr__(name: str) -> Any: ...
