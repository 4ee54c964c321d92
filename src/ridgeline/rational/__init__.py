"""Rational models of frequency responses: fitting, passivity and circuits."""
