"""Readers, text, vocabulary, image features, batches and the drawn sample scenes."""
