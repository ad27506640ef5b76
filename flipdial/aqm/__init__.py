"""Asking by information gain (AQM; Lee et al., NeurIPS 2018), and its three guessing games."""
