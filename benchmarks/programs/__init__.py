"""Training programs as users write them. Each is a function from a seed to a `Program`."""

from benchmarks.programs import generative, images, pretrained, sequences, tables

# The recipe's choices were made on these.
DEVELOPMENT = [
    tables.cancer,
    tables.diabetes,
    tables.small_inputs,
    tables.concrete,
    tables.house_prices,
    tables.churn,
    tables.flights,
    tables.penguins,
    tables.cells,
    tables.jobs,
    tables.meats,
    tables.pima,
    tables.loans,
    tables.films,
    tables.citations,
    sequences.electricity,
    sequences.airline,
    sequences.nottingham,
    sequences.short_reviews,
    sequences.long_reviews,
    sequences.quotations,
    images.digits,
    images.clothes_dense,
    images.clothes_convolutional,
    generative.autoencoder,
    generative.gan,
    pretrained.small_backbone,
    pretrained.text_near,
    pretrained.images_far,
]

# No choice was made on these.
HELD_OUT = [
    tables.credit,
    tables.titanic,
    tables.sacramento,
    tables.wages,
    tables.glass,
    tables.diamonds,
    tables.lectures,
    sequences.weather,
    sequences.spoken_digits,
    images.few_digits,
    generative.vae,
    generative.denoiser,
    pretrained.text_far,
    pretrained.images_near,
]

PROGRAMS = {program.__name__: program for program in DEVELOPMENT + HELD_OUT}


def backend_of(name):
    """The one on which a program takes least time. The GAN's train_step is TensorFlow's."""
    if name in ("gan", "denoiser", "clothes_convolutional"):
        return "tensorflow"
    return "torch" if name.startswith(("text_", "images_")) else "jax"
