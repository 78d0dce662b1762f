"""Cuts resampled series into windows for a model, and collects and scores its answers."""
