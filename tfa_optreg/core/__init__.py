"""An optimizer apart from any Keras: its arguments, its state and how it steps."""
