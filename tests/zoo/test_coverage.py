"""The zoo against the list of Keras's layers, so that a new kind of layer cannot go untested."""

import inspect

import pytest

from tests import support
from tests.zoo import exhibits, specimens
from tests.zoo.cases import KERAS
from tests.zoo.exhibits import BACKEND

pytestmark = pytest.mark.slow

_IN_EACH_RANK = """
    AdaptiveAveragePooling AdaptiveMaxPooling AveragePooling Cropping GlobalAveragePooling
    GlobalMaxPooling MaxPooling SpatialDropout UpSampling ZeroPadding
"""
_OTHERS = """
    Activation ActivityRegularization Add AlphaDropout AugMix AutoContrast Average
    CategoryEncoding CenterCrop Concatenate ContrastLimitedAdaptiveHistogramEqualization CutMix
    Discretization Dot Dropout ELU Equalization Flatten GaussianDropout GaussianNoise
    HashedCrossing Hashing Identity InputLayer Lambda LeakyReLU Masking MaxNumBoundingBoxes
    Maximum MelSpectrogram Minimum MixUp Mosaic Multiply Permute RandAugment RandomBrightness
    RandomColorDegeneration RandomColorJitter RandomContrast RandomCrop RandomElasticTransform
    RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomHeight RandomHue
    RandomInvert RandomPerspective RandomPosterization RandomRotation RandomSaturation
    RandomSharpness RandomShear RandomTranslation RandomWidth RandomZoom ReLU RepeatVector
    Rescaling Reshape Resizing Softmax Solarization Subtract ThresholdedReLU UnitNormalization
"""
WEIGHTLESS = {
    *_OTHERS.split(),
    *(f"{name}{rank}D" for name in _IN_EACH_RANK.split() for rank in (1, 2, 3)),
}
ABSTRACT = {"Layer", "Wrapper", "AbstractRNNCell"}
# What these keep is counted from data, and never reaches an optimizer.
VOCABULARIES = {"IntegerLookup", "StringLookup", "TextVectorization"}
if KERAS.__version__.startswith("2."):
    WEIGHTLESS -= {"Discretization"}
    VOCABULARIES |= {"Discretization"}
# The zoo has each of these on the backend that it belongs to.
BACKEND_OF = {
    "TFSMLayer": "tensorflow",
    "TorchModuleWrapper": "torch",
    "JaxLayer": "jax",
    "FlaxLayer": "jax",
}


def public_classes():
    found = {name: getattr(KERAS.layers, name) for name in dir(KERAS.layers)}
    return {
        name: cls
        for name, cls in found.items()
        if inspect.isclass(cls) and issubclass(cls, KERAS.layers.Layer)
    }


def test_every_public_layer_is_in_the_zoo_or_has_nothing_to_train():
    elsewhere = {name for name, backend in BACKEND_OF.items() if backend != BACKEND}
    optional = {"FlaxLayer"}
    known = {
        *exhibits.layer_kinds(KERAS),
        *WEIGHTLESS,
        *ABSTRACT,
        *VOCABULARIES,
        *elsewhere,
        *optional,
    }
    classes = public_classes()
    known_classes = {
        cls for name, cls in classes.items() if name in known
    }  # Many classes have a second name.
    unknown = [name for name, cls in classes.items() if cls not in known_classes]
    assert not unknown, (
        "Add these to tests/zoo/exhibits.py or, if they have no weights, to WEIGHTLESS."
    )


def test_no_weightless_layer_makes_a_weight():
    def makes_weights(cls):
        own = [base for base in cls.__mro__ if base not in KERAS.layers.Layer.__mro__]
        methods = [
            inspect.unwrap(value)
            for base in own
            for value in vars(base).values()
            if inspect.isfunction(value)
        ]
        return any("add_weight" in method.__code__.co_names for method in methods)

    assert makes_weights(KERAS.layers.Conv2D)
    assert not [
        name for name, cls in public_classes().items() if name in WEIGHTLESS and makes_weights(cls)
    ]


def test_each_exhibit_holds_the_class_that_it_is_named_after():
    classes = public_classes()
    for name in exhibits.layer_kinds(KERAS).keys() & classes.keys():
        inside = exhibits.layer_kinds(KERAS)[name].make()._flatten_layers()
        assert classes[name] in map(type, inside), name


@pytest.mark.skipif(BACKEND == "jax", reason="every backward pass would have to be compiled")
def test_every_variable_has_gradients_that_vary():
    for name in exhibits.layer_kinds(KERAS):
        first, second = map(specimens.as_arrays, specimens.specimen(KERAS, name).passes)
        assert first, name
        # A bias on attention's keys has no effect.
        felt = [
            (one, other)
            for one, other in zip(first, second, strict=True)
            if abs(other).max() > 1e-5
        ]
        assert len(felt) >= len(first) - 1, name
        assert all((one != other).any() for one, other in felt), name


@support.needs_tensorflow
@pytest.mark.parametrize("name", ["Embedding", "stored_table"])
def test_a_table_s_gradient_is_sparse_and_its_rows_change(name):
    first, second = (
        set(gradient.indices.numpy()) for (gradient,) in specimens.specimen(KERAS, name).passes
    )
    assert first - second and second - first
