"""The run report: where the time went, as a Deck, a JSON Lines file and a summary."""
