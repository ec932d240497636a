"""Trains on scikit-learn's digits with "auto" and with "Novograd", saves, loads and resumes.

python examples/digits.py [--optimizer NAME ...] [--usr_dir examples/my_optimizers]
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


def accuracy_with(optimizer):
    keras.utils.set_random_seed(0)
    train, test = data()
    model = build_model(optimizer)
    model.fit(*train, epochs=10, verbose=0)
    if hasattr(model.optimizer, "summary"):  # Keras's own optimizers have none.
        model.optimizer.summary()
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/digits.keras")
        model = keras.models.load_model(f"{folder}/digits.keras")
    step = int(model.optimizer.iterations.numpy())
    print(f"Loaded {type(model.optimizer).__name__} at step {step}. Resuming.\n")
    model.fit(*train, initial_epoch=10, epochs=20, verbose=0)
    _, accuracy = model.evaluate(*test, verbose=0)
    return accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--optimizer", nargs="+", default=["auto", "Novograd"])
    parser.add_argument("--usr_dir", help="a package folder that registers optimizers of your own")
    arguments = parser.parse_args()
    if arguments.usr_dir:
        tfa_optreg.import_usr_dir(arguments.usr_dir)

    accuracies = {name: accuracy_with(name) for name in arguments.optimizer}
    for name, accuracy in accuracies.items():
        print(f"Held-out accuracy with {name}: {accuracy:.3f}")


if __name__ == "__main__":
    main()
