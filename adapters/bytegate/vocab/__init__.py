"""The table of each token id's exact bytes and kind."""
