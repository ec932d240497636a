# Marks the root for Bazel without Bzlmod.
