"""Data loading, `fit`, and saving a run's state."""
