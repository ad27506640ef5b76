"""The one training loop, and what runs inside a Ray worker."""
