"""Trains on scikit-learn's digits with an optimizer chosen by name, saves, loads and resumes.

python examples/digits.py [--optimizer Novograd] [--usr_dir examples/my_optimizers]
"""

import argparse
import tempfile

import keras
from sklearn.datasets import load_digits
from sklearn.utils import shuffle

import tfa_optreg


def data():
    """(images, labels) for training and for testing. 360 images are held out."""
    images, labels = load_digits(return_X_y=True)
    images, labels = shuffle(images, labels, random_state=0)
    images = (images / 16).astype("float32")
    return (images[:-360], labels[:-360]), (images[-360:], labels[-360:])


def build_model(optimizer):
    layers = [
        keras.layers.Dense(128, "relu"),
        keras.layers.Dense(64, "relu"),
        keras.layers.Dense(10),
    ]
    model = keras.Sequential([keras.Input((64,)), *layers])
    model.compile(
        optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", default="Novograd")
    parser.add_argument("--usr_dir", help="a package folder that registers optimizers of your own")
    arguments = parser.parse_args()
    if arguments.usr_dir:
        tfa_optreg.import_usr_dir(arguments.usr_dir)

    keras.utils.set_random_seed(0)
    train, test = data()
    model = build_model(arguments.optimizer)
    model.fit(*train, epochs=10, verbose=2)
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/digits.keras")
        model = keras.models.load_model(f"{folder}/digits.keras")
    step = int(model.optimizer.iterations.numpy())
    print(f"Loaded {type(model.optimizer).__name__} at step {step}. Resuming.")
    model.fit(*train, initial_epoch=10, epochs=20, verbose=2)
    _, accuracy = model.evaluate(*test, verbose=0)
    print(f"Held-out accuracy: {accuracy:.3f}")


if __name__ == "__main__":
    main()
