"""How `architectures_table.py` learns a class's tensors as functions of its config."""

# For the default configs that leave a size open, and so do not build.
OPEN_SIZES = {
    "head_dim": 128,
    "num_key_value_heads": 8,
    "vocab_size": 1000,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "vocabulary_map": {},
    "layer_types": ["conv", "full_attention"] * 16,
}
