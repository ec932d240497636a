"""The callback TrainingReport. `callback.py` fills a `Record`, which the other files read."""
