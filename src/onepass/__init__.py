"""onepass."""
