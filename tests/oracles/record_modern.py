"""Records modern.npz.

Needs torch, optax, timm, madgrad, prodigyopt, schedulefree and pytorch-optimizer.

python -m tests.oracles.record_modern
"""

import importlib
import importlib.metadata
import importlib.util
import sys
import types

import jax.numpy as jnp
import madgrad
import numpy as np
import optax
import prodigyopt
import pytorch_optimizer
import schedulefree
import torch

from tests.oracles import problem
from tests.oracles.problem import falling, value_at

PACKAGES = ("torch", "optax", "timm", "madgrad", "prodigyopt", "schedulefree", "pytorch-optimizer")


def timm(module):
    """One of timm's optimizer files, without the package's own import, which needs torchvision."""
    root = importlib.metadata.distribution("timm").locate_file("timm")
    for name, path in (("timm", root), ("timm.optim", root / "optim")):
        sys.modules.setdefault(name, types.ModuleType(name)).__path__ = [str(path)]
    return importlib.import_module(f"timm.optim.{module}")


def with_torch(cls, rate, evaluates=False, **arguments):
    """Yields the weights after each step.

    With `evaluates`, they are a schedule-free optimizer's evaluation weights.
    """
    weights = [torch.nn.Parameter(torch.tensor(weight)) for weight in problem.initial_weights()]
    optimizer = cls(weights, lr=value_at(rate, 0), **arguments)
    for step in range(problem.STEPS):
        getattr(optimizer, "train", lambda: None)()
        optimizer.param_groups[0]["lr"] = value_at(rate, step)
        for weight, gradient in zip(
            weights, problem.gradients(step, [w.detach().numpy() for w in weights]), strict=True
        ):
            weight.grad = torch.tensor(gradient)
        optimizer.step()
        if evaluates:
            optimizer.eval()
        yield problem.flat(weight.detach().numpy() for weight in weights)


def with_optax(make, rate, shapes=None, **arguments):
    """Yields the weights after each step. optax sees them in `shapes`."""
    transform = make(lambda step: value_at(rate, step), **arguments)
    shapes = shapes or list(problem.SHAPES.values())

    def for_optax(arrays):
        return [jnp.reshape(array, shape) for array, shape in zip(arrays, shapes, strict=True)]

    weights = for_optax(problem.initial_weights())
    state = transform.init(weights)
    for step in range(problem.STEPS):
        plain = [
            np.reshape(np.asarray(w), shape)
            for w, shape in zip(weights, problem.SHAPES.values(), strict=True)
        ]
        updates, state = transform.update(for_optax(problem.gradients(step, plain)), state, weights)
        weights = optax.apply_updates(weights, updates)
        yield problem.flat(weights)


def cases():
    rate = falling(0.05)
    betas, ours = (
        {"betas": (0.8, 0.95), "eps": 1e-3},
        {"learning_rate": rate, "beta_1": 0.8, "beta_2": 0.95, "epsilon": 1e-3},
    )
    b12 = {"b1": 0.8, "b2": 0.95, "eps": 1e-3}
    decay = {"weight_decay": 0.1}

    yield (
        "NovoGrad",
        {**ours, **decay, "variant": "paper"},
        with_optax(optax.novograd, rate, **b12, **decay),
    )
    both = {**decay, "grad_averaging": True, "amsgrad": True}
    yield (
        "NovoGrad",
        {**ours, **both, "variant": "paper"},
        with_torch(timm("nvnovograd").NvNovoGrad, rate, **betas, **both),
    )
    yield (
        "Signum",
        {"learning_rate": rate, "momentum": 0.7},
        with_torch(pytorch_optimizer.SignSGD, rate, momentum=0.7),
    )

    lars = timm("lars").Lars
    yield "LARS", {}, with_torch(lars, 1.0, momentum=0.9, always_adapt=True)
    for both in (
        {**decay, "momentum": 0.8, "nesterov": True, "trust_coeff": 0.5},
        {"momentum": 0.7, "dampening": 0.3, "trust_coeff": 0.03, "trust_clip": True},
    ):
        yield (
            "LARS",
            {**both, "learning_rate": rate, "epsilon": 0.1},
            with_torch(lars, rate, eps=0.1, always_adapt=True, **both),
        )

    adan = timm("adan").Adan
    yield "Adan", {}, with_torch(adan, 1e-3)
    for no_prox, cautious in ((False, False), (True, True)):
        both = {**decay, "no_prox": no_prox}
        reference = with_torch(
            adan, rate, betas=(0.8, 0.95, 0.9), eps=1e-3, caution=cautious, **both
        )
        yield "Adan", {**ours, **both, "beta_3": 0.9, "cautious": cautious}, reference

    yield "ADOPT", {}, with_optax(optax.contrib.adopt, 1e-3)
    both = {"nesterov": True, "use_clipping": False}
    yield "ADOPT", {**ours, **both}, with_optax(optax.contrib.adopt, rate, **b12, **both)
    yield (
        "ADOPT",
        {**ours, "cautious": True},
        with_torch(timm("adopt").Adopt, rate, **betas, clip_exp=0.25, caution=True),
    )

    yield "AdEMAMix", {}, with_optax(optax.contrib.ademamix, 1e-3)

    def warming_beta_3(count):
        low, high = (np.log(0.5) / np.log(beta) - 1 for beta in (0.8, 0.99))
        return 0.5 ** (1 / (low + (high - low) * jnp.minimum(count / 16, 1) + 1))

    reference = with_optax(
        optax.contrib.ademamix,
        rate,
        **b12,
        **decay,
        b3=warming_beta_3,
        alpha=optax.linear_schedule(0, 3, 10),
    )
    yield (
        "AdEMAMix",
        {
            **ours,
            **decay,
            "beta_3": 0.99,
            "alpha": 3,
            "alpha_warmup_steps": 10,
            "beta_3_warmup_steps": 16,
        },
        reference,
    )

    yield "MADGRAD", {}, with_torch(madgrad.MADGRAD, 1e-2)
    for both in ({**decay, "momentum": 0.0}, {**decay, "momentum": 0.7, "decouple_decay": True}):
        yield (
            "MADGRAD",
            {**both, "learning_rate": rate, "epsilon": 1e-3},
            with_torch(madgrad.MADGRAD, rate, eps=1e-3, **both),
        )

    yield "Prodigy", {"d0": 1e-3}, with_torch(prodigyopt.Prodigy, 1.0, d0=1e-3)
    for both in (
        {**decay, "d0": 1e-2, "use_bias_correction": True, "d_coef": 2.0, "growth_rate": 1.05},
        {**decay, "d0": 1e-2, "decouple": False, "safeguard_warmup": True, "d_coef": 3.0},
    ):
        reference = with_torch(prodigyopt.Prodigy, falling(2.0), **betas, beta3=0.9, **both)
        yield "Prodigy", {**ours, **both, "learning_rate": falling(2.0), "beta_3": 0.9}, reference

    both = {**decay, "warmup_steps": 5, "r": 0.5, "weight_lr_power": 1.5}
    for evaluates in (False, True):
        adamw, sgd, mode = (
            schedulefree.AdamWScheduleFree,
            schedulefree.SGDScheduleFree,
            {"evaluates": evaluates},
        )
        yield "ScheduleFreeAdamW", mode, with_torch(adamw, 0.0025, **mode)
        yield (
            "ScheduleFreeAdamW",
            {**ours, **both, **mode},
            with_torch(adamw, rate, **betas, **both, **mode),
        )
        yield "ScheduleFreeSGD", mode, with_torch(sgd, 1.0, **mode)
        yield (
            "ScheduleFreeSGD",
            {**both, **mode, "learning_rate": rate, "momentum": 0.7},
            with_torch(sgd, rate, momentum=0.7, **both, **mode),
        )

    # optax gives Muon's step to matrices alone, so it sees the kernel flattened and the embedding
    # as a vector.
    yield "Muon", {}, with_optax(optax.contrib.muon, 1e-3, [(4, 3), (3,), (6, 4), (12,)])
    both = {
        **decay,
        "nesterov": False,
        "ns_steps": 3,
        "ns_coeffs": (3.0, -4.0, 2.0),
        "consistent_rms": 0.2,
        "adam_weight_decay": 0.3,
    }
    reference = with_optax(
        optax.contrib.muon,
        rate,
        [(12,), (3,), (6, 4), (6, 2)],
        beta=0.8,
        eps=1e-3,
        adam_b1=0.7,
        adam_b2=0.9,
        **both,
    )
    named = {
        "learning_rate": rate,
        "momentum": 0.8,
        "epsilon": 1e-3,
        "adam_beta_1": 0.7,
        "adam_beta_2": 0.9,
    }
    yield (
        "Muon",
        {**both, **named, "exclude_layers": "dense", "exclude_embeddings": False},
        reference,
    )

    # A longer axis would start with a covariance of low rank, whose eigenvectors are not unique.
    both = {"max_precondition_dim": 4}
    yield "SOAP", both, with_torch(pytorch_optimizer.SOAP, 3e-3, **both)
    both |= {**decay, "shampoo_beta": 0.7, "precondition_frequency": 3, "correct_bias": False}
    yield "SOAP", {**ours, **both}, with_torch(pytorch_optimizer.SOAP, rate, **betas, **both)

    # timm adds epsilon after correcting for bias and Keras before, so it is tiny here.
    reference = with_torch(
        timm("adamw").AdamWLegacy, rate, betas=(0.8, 0.95), eps=1e-9, caution=True, **decay
    )
    yield "Adam", {**ours, **decay, "epsilon": 1e-9, "cautious": True}, reference
    reference = with_torch(
        timm("lamb").Lamb, rate, **betas, **decay, caution=True, max_grad_norm=None
    )
    yield "LAMB", {**ours, **decay, "cautious": True}, reference


def main():
    recorded = []
    for name, arguments, path in cases():
        case = {
            "class": name,
            "arguments": {key: value for key, value in arguments.items() if key != "evaluates"},
        }
        recorded.append(({**case, "evaluates": arguments.get("evaluates", False)}, list(path)))
    problem.save(
        "modern",
        ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES),
        recorded,
    )


if __name__ == "__main__":
    main()
