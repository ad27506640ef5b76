"""The page where people try a saved model, and its HTTP API."""
