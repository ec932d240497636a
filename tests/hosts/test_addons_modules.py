import importlib
import importlib.util

import pytest

import tfa_optreg as tfa
from tests import support
from tfa_optreg.hosts.addons import modules

HAS_ADDONS = importlib.util.find_spec("tensorflow_addons") is not None


@pytest.mark.parametrize("path", modules.SUBMODULES)
def test_a_submodule_has_its_classes(path):
    module, parent = (
        importlib.import_module(f"tfa_optreg.{path}"),
        getattr(tfa, path.partition(".")[0]),
    )
    assert getattr(parent, path.partition(".")[2]) is module
    for name in modules.SUBMODULES[path]:
        assert getattr(module, name) is getattr(parent, name)


def test_what_is_not_ported_names_its_replacement():
    with pytest.raises(ImportError, match=r"GroupNormalization\(groups=-1\)"):
        from tfa_optreg.layers import InstanceNormalization  # noqa: F401
    with pytest.raises(ImportError, match="TqdmCallback"):
        _ = tfa.callbacks.TQDMProgressBar
    assert not hasattr(tfa.metrics, "Unknown") and not hasattr(tfa, "unknown")
    page = (support.ROOT / "docs/migrating.md").read_text(encoding="utf-8")
    assert [name for name in modules.REPLACEMENTS if f"`{name}`" not in page] == []


@pytest.mark.skipif(not HAS_ADDONS, reason="needs the real Addons")
def test_the_table_has_every_module_and_a_real_addons_is_left_alone():
    assert tfa.stand_in_for_addons() is False
    folder = support.Path(importlib.util.find_spec("tensorflow_addons").origin).with_name(
        "optimizers"
    )
    assert {f"optimizers.{file.stem}" for file in folder.glob("[!_]*.py")} - set(
        modules.SUBMODULES
    ) == {"optimizers.utils"}


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.skipif(HAS_ADDONS, reason="needs an environment without Addons")
def test_standing_in():
    support.run_python("""
        import tfa_optreg
        assert tfa_optreg.stand_in_for_addons() and tfa_optreg.stand_in_for_addons()
        import tensorflow_addons as tfa, tensorflow_addons.optimizers.lamb as lamb
        from tensorflow_addons.callbacks import AverageModelCheckpoint
        from tensorflow_addons.optimizers import LazyAdam, weight_decay_optimizers
        from tensorflow_addons.optimizers.utils import fit_bn
        ours = tfa_optreg.optimizers
        assert (tfa.optimizers.LAMB, lamb.LAMB, weight_decay_optimizers.SGDW) == (
            ours.LAMB, ours.LAMB, ours.SGDW
        )
        try:
            tfa.metrics.RSquare
        except ImportError as error:
            assert "R2Score" in str(error)
        else:
            raise SystemExit("no error")
    """)
