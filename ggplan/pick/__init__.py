"""`ggplan pick`: every quantization of a model on one rig, and which to take."""
