"""The objects behind our optimizers: how a rule, a wrapper and groups each take a step."""
