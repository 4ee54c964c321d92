"""The public surrogates."""
