"""Gradients in, variables updated: everything that all rules and all hosts have in common."""
