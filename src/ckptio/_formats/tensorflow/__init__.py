"""TensorFlow's checkpoints: bundles, the variables of SavedModels, and the first, single-file format."""
