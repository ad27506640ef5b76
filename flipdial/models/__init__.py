"""One file per model, the layers that they share, and the saved-model folder."""
