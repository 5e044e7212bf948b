"""How `architectures_table.py` learns a class's tensors as functions of its config."""
