"""Fine-tuning a sentence encoder. This needs the extra "finetune"."""

import keras
import numpy as np
from keras import layers

from tasks.task import Task, debian_folder, split

ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"
CATEGORIES = 45
LENGTH = 12


def definitions(count):
    """Shuffled definitions from Princeton's WordNet, and the category of each, such as "animal"."""
    folder = debian_folder("/usr/share/wordnet", "wordnet-base")
    lines = []
    for path in sorted(folder.glob("data.*")):
        lines += path.read_text(encoding="utf-8").splitlines()
    entries = [line for line in lines if " | " in line]
    order = np.random.RandomState(0).permutation(len(entries))
    chosen = [entries[index] for index in order[:count]]
    texts = [entry.split(" | ")[1].split(";")[0].strip() for entry in chosen]
    categories = [int(entry.split()[1]) for entry in chosen]
    return texts, np.array(categories)


def finetuning(lora_rank=None):
    """Tunes all-MiniLM-L6-v2 to tell a definition's category."""
    import keras_hub

    texts, categories = definitions(20_000)
    preprocessor = keras_hub.models.BertTextClassifierPreprocessor.from_preset(
        ENCODER, sequence_length=LENGTH
    )
    tokens = np.array(preprocessor(texts)["token_ids"])

    def build_model():
        encoder = keras_hub.models.BertBackbone.from_preset(ENCODER)
        if lora_rank:
            encoder.enable_lora(lora_rank)
        encoder.pooled_dense.trainable = False  # This model does not use it.
        given = keras.Input((LENGTH,), dtype="int32")
        is_word = keras.ops.not_equal(given, 0)
        inputs = {
            "token_ids": given,
            "segment_ids": keras.ops.zeros_like(given),
            "padding_mask": keras.ops.cast(is_word, "int32"),
        }
        words = encoder(inputs)["sequence_output"]
        mean = layers.GlobalAveragePooling1D()(words, mask=is_word)
        return keras.Model(given, layers.Dense(CATEGORIES)(mean))

    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    parts = split(tokens, categories, 2000)
    return Task(
        build_model,
        loss,
        *parts,
        batch_size=32,
        steps=100,
        is_pretrained=True,
        first_rate=0.008 if lora_rank else 0.00025,
    )
