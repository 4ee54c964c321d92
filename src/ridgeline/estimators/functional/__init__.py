"""The surrogates for curves and spectra."""
