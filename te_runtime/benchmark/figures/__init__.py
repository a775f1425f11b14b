"""The kinds of plot. matplotlib is imported only when one is drawn."""
