"""`tf.train.Checkpoint` and SavedModel.

In eager code an optimizer is saved as one object that holds its list, and it reads any format
itself once a restore has bound the variables. In a v1 graph and a SavedModel, TensorFlow finds,
saves and restores each variable by itself. That is called saving natively here.
"""
