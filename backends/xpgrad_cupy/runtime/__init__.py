"""Running compiled programs, uploads and exchanges."""
