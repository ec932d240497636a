"""Makes optimizers from configs, as Keras saves them and as people write them.

A config names a class in either of two forms, and so does each optimizer or schedule inside it:

    {"name": "novograd", "weight_decay": "1e-2"}
    {"class_name": "NovoGrad", "config": {"weight_decay": 0.01}}

Names are only looked up. Nothing is evaluated or imported.
"""
