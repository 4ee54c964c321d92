"""The surrogate protocol, errors, arrays and devices, model files and progress callbacks."""
