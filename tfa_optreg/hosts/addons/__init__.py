"""What programs and files written for TensorFlow Addons need."""
