"""A compiled model's loss, and refusing a model whose loss cannot be known."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, Protocol, cast

import numpy as np

from tfa_optreg import hosts, ops
from tfa_optreg.ops import Array
from tfa_optreg.protocols import Model, metric_variables
from tfa_optreg.steppers.snapshots import Snapshot
from tfa_optreg.training import forward
from tfa_optreg.training.lbfgs.samples import Nested, Samples, leaves, mapped, with_own_containers


class CompiledModel(Model, Protocol):
    dtype: str
    loss: Nested
    losses: list[Array]
    run_eagerly: bool

    def __call__(self, inputs: Nested, /, *, training: bool) -> Nested: ...

    def compute_loss(self, *args: Any, **kwargs: Any) -> Array: ...

    def reset_metrics(self) -> None: ...


class ModelLoss:
    """The loss that `evaluate` reports for one batch.

    Attributes:
        compiled_losses: The names, functions and objects that `compile` was given as `loss`.
    """

    def __init__(self, model: Model) -> None:
        self.host = hosts.of_model(model)
        is_compiled = getattr(model, "compiled", getattr(model, "optimizer", None) is not None)
        if not is_compiled:
            raise ValueError("Compile the model first.")
        strategy = getattr(model, "distribute_strategy", None)
        if strategy is not None and strategy.num_replicas_in_sync > 1:
            raise ValueError(
                "fit_lbfgs runs on one device. Copy the weights to a model that is made and "
                "trained outside the strategy's scope."
            )
        self.model = cast(CompiledModel, model)
        self.compiled_losses = leaves(getattr(model, "loss", None))
        self._is_custom = not self.host.is_stock(self.model.compute_loss)
        takes_training = "training" in inspect.signature(self.model.compute_loss).parameters
        self._mode = {"training": False} if takes_training else {}
        self._check_train_step()

    def of(self, batch: Samples) -> Array:
        batch = with_own_containers(batch)
        predictions = self.model(batch.x, training=False)
        if not (self.compiled_losses or self._is_custom or self.model.losses):
            raise ValueError("The model has no loss. Pass one to compile, or use add_loss.")
        return self.model.compute_loss(
            batch.x, batch.y, predictions, batch.sample_weight, **self._mode
        )

    def build(self, samples: Samples) -> None:
        """Makes any missing weights, also of layers that only `compute_loss` calls."""
        if forward.is_built(self.host, self.model):
            return
        layers = self.host.layers(self.model)
        # A stateful RNN takes its number of states from this batch, and then advances them.
        is_stateful = any(getattr(layer, "stateful", False) for layer in layers)
        rows = samples if is_stateful else samples.rows(slice(2))
        known = set(map(id, forward.carried_states(self.host, self.model)))
        state = self.present_state()
        self.of(self.as_tensors(rows, self.model.dtype))
        state.restore()
        for variable in forward.carried_states(self.host, self.model):
            if id(variable) not in known:
                self.host.runtime.fill(variable, 0)

    def present_state(self) -> Snapshot:
        """Of what a pass may write, as a stateful RNN does even in inference."""
        return Snapshot(self.host.runtime, forward.written(self.host, self.model))

    def as_tensors(self, arrays: Nested, float_dtype: str) -> Nested:
        """Floats take the given type, where `fit` would round them to Keras's `floatx`."""
        library = self.host.library
        is_keras3 = hosts.is_keras3(library)
        convert = library.ops.convert_to_tensor if is_keras3 else library.backend.constant

        def as_tensor(array: np.ndarray) -> Array:
            if array.dtype.kind == "f":
                return convert(array.astype(float_dtype), float_dtype)
            return convert(array.copy(), None if is_keras3 else array.dtype)

        return mapped(as_tensor, arrays)

    # Settings

    @property
    def runs_eagerly(self) -> bool:
        # On JAX, Keras compiles only what has jit_compile.
        is_on_jax = self.host.library.backend.backend() == "jax"
        return bool(self.model.run_eagerly or (is_on_jax and not self.model.jit_compile))

    def narrow_layers(self) -> list[Any]:
        """Those that compute in 16 bits."""
        layers: list[Any] = self.host.layers(self.model)
        return [layer for layer in layers if layer.compute_dtype in ("float16", "bfloat16")]

    @contextlib.contextmanager
    def without_mixed_precision(self) -> Iterator[None]:
        """A scope in which Keras 3's mixed layers compute in float32. Keras 2's cannot change."""
        narrow = self.narrow_layers() if hosts.is_keras3(self.host.library) else []
        mixed = [layer for layer in narrow if layer.dtype_policy.name.startswith("mixed_")]
        policies = [layer.dtype_policy for layer in mixed]
        try:
            for layer in mixed:
                layer.dtype_policy = "float32"
            yield
        finally:
            for layer, policy in zip(mixed, policies, strict=True):
                layer.dtype_policy = policy

    # Checks

    def _check_train_step(self) -> None:
        if self.host.is_stock(self.model.train_step):
            return
        raise ValueError(
            f"{type(self.model).__name__} has its own train_step, which fit_lbfgs cannot run, so "
            "its loss is unknown. Pass the loss to minimize as a function, or put it into "
            "compute_loss in place of that train_step."
        )

    def check_stateful_layers(self, samples: Samples, is_one_batch: bool) -> None:
        for state in forward.carried_states(self.host, self.model):
            sequences = ops.shape(state)[0]
            if samples.size != sequences or not is_one_batch:
                raise ValueError(
                    "No gradient passes through the states that a stateful RNN carries from batch "
                    f"to batch, so fit_lbfgs needs exactly one batch of {sequences} samples, and "
                    "batch_size=None. Join each sequence's parts along the time axis. "
                    f"Received {samples.size} samples."
                )

    def check_precision(self) -> None:
        """L-BFGS would stop early on so rough a loss, and it scales no loss."""
        trained = [layer.name for layer in self.narrow_layers() if layer.trainable_weights]
        if trained:
            raise ValueError(
                f"The layer {trained[-1]} computes in 16 bits, which is too rough for L-BFGS. "
                "Copy the weights to a model that is made with the policy float32."
            )

    def check_targets(self, samples: Samples) -> None:
        if self._is_custom:
            return
        if self.compiled_losses and samples.y is None:
            raise ValueError("The model was compiled with a loss, which needs y. Received: y=None")
        if not self.compiled_losses and leaves([samples.y, samples.sample_weight]):
            raise ValueError(
                "The model was compiled without a loss, so y and sample_weight would be ignored."
            )

    def warn_of_lost_precision(self) -> None:
        is_wide = {ops.dtype(each) for each in self.model.trainable_variables} == {"float64"}
        for loss in self.compiled_losses:
            if is_wide and getattr(loss, "dtype", "float64") != "float64":
                warnings.warn(
                    f"The variables are float64, but the loss {loss.name} computes in "
                    f'{loss.dtype}. Call keras.backend.set_floatx("float64") before making it.',
                    stacklevel=3,
                )

    @contextlib.contextmanager
    def keeping_state(self) -> Iterator[None]:
        """A scope at whose end the metrics and the untrained variables are as they were."""
        of_metrics = metric_variables(self.model)
        seeds = forward.seeds(self.host, self.model)
        variables = forward.written(self.host, self.model) + seeds + of_metrics
        values = [self.host.runtime.numpy(variable) for variable in variables]
        try:
            yield
        finally:
            self.model.reset_metrics()  # For those that the first loss has made.
            for variable, value in zip(variables, values, strict=True):
                variable.assign(value)
