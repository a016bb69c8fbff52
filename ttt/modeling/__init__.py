"""The patched MLP, its cache state, loading and saving: all that depends on transformers' internals."""
