"""Stationary and projected kernels, and the prior that combines them."""
