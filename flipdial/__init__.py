"""Generative visual dialogue: models that answer questions about an image and ask their own."""
