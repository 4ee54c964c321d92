"""The launcher behind `launcher=local`. Hydra takes launchers only from this namespace package."""
