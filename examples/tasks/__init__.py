"""The training tasks of compare.py and small_state.py. Each value makes a `Task`."""

from tasks import images, pretrained, tables, transformers

TASKS = {
    "transformer": transformers.pronouncing,
    "residual": images.residual,
    "recommender": tables.ratings,
    "finetuning": pretrained.finetuning,
    "language": transformers.language_model,
    "table": tables.diamonds,
    "wide": lambda: transformers.pronouncing(width=128),
    "dense": images.dense,
    "lora": lambda: pretrained.finetuning(lora_rank=8),
    "convolutional": images.convolutional,
}
