load("@rules_python//python:defs.bzl", "py_library", "py_test")

py_library(
    name = "tfa_optreg",
    srcs = glob(["tfa_optreg/**/*.py"]),
    data = ["tfa_optreg/py.typed"] + glob(["tfa_optreg/**/*.pyi"]),
    imports = ["."],
    visibility = ["//visibility:public"],
)

[
    py_test(
        name = name + "_test",
        size = "large",
        srcs = glob(["tests/**/*.py"]),
        args = paths,
        data = glob([
            "*.md",
            "*.py",
            "docs/*",
            "examples/**/*.json",
            "examples/**/*.py",
            "tests/**/*.json",
            "tests/**/*.npz",
            "tests/**/*.zip",
            "tools/*.py",
        ]) + [
            "LICENSE",
            "pyproject.toml",
            "setup.cfg",
        ],
        legacy_create_init = False,
        main = "tests/__main__.py",
        deps = [":tfa_optreg"],
    )
    for name, paths in {
        "architecture": ["tests/test_architecture.py"],
        "contract": ["tests/test_contract.py"],
        "hosts": ["tests/hosts"],
        "manual": ["tests/test_manual.py"],
        "project": ["tests/test_project.py"],
        "registry": ["tests/registry"],
        "rules": ["tests/rules"],
        "saving": ["tests/saving"],
        "settings": ["tests/settings"],
        "step": ["tests/step"],
        "training": ["tests/training"],
        "zoo": ["tests/zoo"],
    }.items()
]
